"""Holds a stack of quantized matrices, one per expert."""

import math
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor

from ..base.errors import InvalidInputError, check_dtype, check_tensor, summary
from .elements import ELEMENTS
from .formats import SCALE_DTYPES, Format
from .schemes import check_runnable

PARTS = ("data", "scales", "zero_points", "global_scales")
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e8m0fnu)
VALUES_AT_ONCE = 1 << 22
VALUES_AT_ONCE_ON_CPU = 1 << 19  # Larger temporaries miss the cache, and leave holes in the heap.

Restore = Callable[["QuantizedTensor"], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Layout:
    """Says that data and scales are in a backend's own order, and what they stand for. Gate and up share theirs."""

    backend: str
    projection: str  # "gate", "up" or "down"
    rows: int
    columns: int
    restore: Restore = field(repr=False, compare=False)  # gives new, plain data and scales

    @classmethod
    def of_layer(cls, backend: str, hidden: int, intermediate: int, restore: Restore) -> list["Layout"]:
        halves = [cls(backend, half, intermediate, hidden, restore) for half in ("gate", "up")]
        return [*halves, cls(backend, "down", hidden, intermediate, restore)]


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedTensor:
    """[experts, rows, columns] values, each `data` times its block's entry in `scales`.

    dtype: the float type that they stand for, and the one that `dequantize` gives by default.
    zero_points: for int4, int8 in the shape of `scales`. A block's entry is subtracted from its data first.
    global_scales: for e4m3 scales, fp32 [experts]. An expert's entry multiplies all its values.
    layout: set by `ExpertWeights.prepare` if it has put `data` and `scales` in an order that only one backend reads.
    """

    data: Tensor
    scales: Tensor
    format: Format
    _: KW_ONLY
    dtype: torch.dtype = torch.bfloat16
    zero_points: Tensor | None = None
    global_scales: Tensor | None = None
    layout: Layout | None = None
    owned: bool = field(default=False, init=False)  # nobody else holds its tensors; `replace` does not carry it over

    def __post_init__(self) -> None:
        if not isinstance(self.format, Format):
            example = 'Format("e4m3", (128, 128))'
            raise InvalidInputError(f"format must be a Format, such as {example}, got {summary(self.format)}")
        check_runnable(self.format)
        element = ELEMENTS[self.format.element]
        check_tensor("data", self.data, (element.storage,))
        if self.data.dim() != 3 or 0 in self.data.shape:
            raise InvalidInputError(f"data must be [experts, rows, columns], got {summary(self.data)}")
        check_dtype("dtype", self.dtype)
        if not isinstance(self.layout, Layout | None):
            raise InvalidInputError(f"layout must be None, as only prepare() sets it; got {summary(self.layout)}")
        (experts, rows, items), beside = self.data.shape, ("data", self.data.device)
        if not element.is_whole_row(items):
            raise InvalidInputError(f"data must hold whole rows of {self.format.element}, got {summary(self.data)}")
        down, across = self.format.grid_of(rows, element.columns_of(items))
        grid = {"experts": experts, "blocks down": down, "blocks across": across}
        check_tensor("scales", self.scales, SCALE_DTYPES[self.format.scale], grid, beside)
        if self.zero_points is not None:
            if self.format.element != "int4":
                raise InvalidInputError(f"zero_points must be None for {self.format}; only int4 takes them")
            check_tensor("zero_points", self.zero_points, (torch.int8,), grid, beside)
        if self.format.has_global_scale:
            check_tensor("global_scales", self.global_scales, (torch.float32,), {"experts": experts}, beside)
        elif self.global_scales is not None:
            raise InvalidInputError(f"global_scales must be None for {self.format}; multiply the scales by them")

    def __repr__(self) -> str:
        return f"QuantizedTensor({list(self.shape)}, {self.format}, {self.device})"

    def __getstate__(self) -> dict[str, Any]:
        """Gives one-byte tensors as uint8, since torch can't unpickle float8 ones."""
        plain = self.restored()
        as_bytes = {name: part.view(torch.uint8) for name, part in plain.parts().items() if part.dtype in FLOAT8}
        return {part.name: getattr(plain, part.name) for part in fields(self) if part.init} | as_bytes

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, data=state["data"].view(ELEMENTS[state["format"].element].storage))
        if self.scales.itemsize == 1:
            vars(self).update(scales=self.scales.view(self.format.scale_dtype))

    @property
    def shape(self) -> torch.Size:
        experts, rows, items = self.data.shape
        if self.layout is not None:
            return torch.Size((experts, self.layout.rows, self.layout.columns))
        return torch.Size((experts, rows, ELEMENTS[self.format.element].columns_of(items)))

    @property
    def device(self) -> torch.device:
        return self.data.device

    def parts(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in PARTS if getattr(self, name) is not None}

    def planes(self) -> tuple[Tensor, ...]:
        """Returns views of `data`: itself, or for e4m7 its bytes of sign and mantissa, and then its exponents."""
        return ELEMENTS[self.format.element].split(self.data)

    def map_parts(self, change: Callable[[str, Tensor], Tensor]) -> "QuantizedTensor":
        """Returns it with `change(name, part)` for each part."""
        changed: dict[str, Any] = {name: change(name, part) for name, part in self.parts().items()}
        return replace(self, **changed)

    def take_ownership(self) -> None:
        object.__setattr__(self, "owned", True)

    def move(self, name: str, copy: Tensor, *, keeps_old: bool) -> None:
        """Points a part, for all who hold that tensor, at a copy that lies elsewhere.

        keeps_old: the old memory lasts as long as this object, since a graph has been captured with it.
        """
        if keeps_old:
            object.__setattr__(self, f"_old_{name}", getattr(self, name).untyped_storage())
        getattr(self, name).data = copy

    def restored(self) -> "QuantizedTensor":
        """Returns it in the plain layout: a copy, unless it is so already."""
        if self.layout is None:
            return self
        data, scales = self.layout.restore(self)
        return replace(self, data=data, scales=scales, layout=None)

    def decode(self, expert: int) -> Tensor:
        """Returns one expert's matrix in fp32."""
        return next(self.decode_rows(expert, self.shape[1]))

    def decode_rows(self, expert: int, count: int) -> Iterator[Tensor]:
        """Yields one expert's matrix in fp32, `count` rows at a time, or more to end where a block does."""
        if self.layout is not None:
            yield from self.map_parts(lambda _, part: part[expert, None]).restored().decode_rows(0, count)
            return
        height = self.format.block[0]
        count += -count % (height or 1)
        for start in range(0, self.data.shape[1], count):
            grid = expert, slice(start // height, (start + count) // height) if height else slice(None)
            zero_points = None if self.zero_points is None else self.zero_points[grid]
            values = self.format.decode(self.data[expert, start : start + count], self.scales[grid], zero_points)
            yield values if self.global_scales is None else values.mul_(self.global_scales[expert])

    @torch.no_grad()
    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        check_dtype("dtype", dtype or self.dtype)
        values = torch.empty(self.shape, dtype=dtype or self.dtype, device=self.device)
        for expert in range(len(values)):
            values[expert] = self.decode(expert)
        return values


Matrices = Tensor | QuantizedTensor


def format_of(matrices: Matrices) -> Format | None:
    return matrices.format if isinstance(matrices, QuantizedTensor) else None


def layout_of(matrices: Matrices) -> Layout | None:
    return matrices.layout if isinstance(matrices, QuantizedTensor) else None


def quantize(values: Tensor, format: Format) -> QuantizedTensor:
    result = empty_quantized(values, format)
    quantize_into(result, values, range(0 if values.is_meta else len(values)))
    return result


def empty_quantized(values: Tensor, format: Format) -> QuantizedTensor:
    """Allocates what float `values` take in `format`."""
    experts, rows, columns = values.shape
    element = ELEMENTS[format.element]
    format.check_packable(columns)
    data = values.new_empty((experts, rows, element.items_of(columns)), dtype=element.storage)
    scales = values.new_empty((experts, *format.grid_of(rows, columns)), dtype=format.scale_dtype)
    global_scales = values.new_empty(experts, dtype=torch.float32) if format.has_global_scale else None
    return QuantizedTensor(data, scales, format, dtype=values.dtype, global_scales=global_scales)


@torch.no_grad()
def quantize_into(target: QuantizedTensor, values: Tensor, experts: range) -> None:
    """Converts these experts a few at a time, so that the fp32 temporaries stay small."""
    at_once = max(1, (VALUES_AT_ONCE_ON_CPU if values.is_cpu else VALUES_AT_ONCE) // values.shape[1:].numel())
    for first in experts[::at_once]:
        some, global_scales = slice(first, min(first + at_once, experts.stop)), None
        if target.global_scales is not None:
            global_scales = target.global_scales[some] = target.format.scale_for(values[some].abs().amax((1, 2)))
        target.data[some], target.scales[some] = target.format.encode(values[some], global_scales)


def take_rows(matrices: Matrices, rows: slice) -> Matrices:
    """Returns a view of some rows of every expert. Scales are copied only where the rows cut across their blocks."""
    if isinstance(matrices, Tensor):
        return matrices[:, rows]
    matrices = matrices.restored()
    start, stop, step = rows.indices(matrices.shape[1])
    height, width = matrices.format.block
    if height is None or (start < step and stop == matrices.shape[1] and height % step == 0):
        # Every block keeps an equal share of its rows, so the grid stays as it is.
        format = replace(matrices.format, block=(height and height // step, width))
        return replace(matrices, data=matrices.data[:, rows], format=format)
    lower = math.gcd(start, height) if step == 1 else 1  # the height of blocks that the rows don't cut

    def of_rows(grid: Tensor) -> Tensor:
        split = grid if lower == height else grid.repeat_interleave(height // lower, 1)
        return split[:, start // lower : -(-stop // lower) : step]

    return replace(
        matrices,
        data=matrices.data[:, rows],
        scales=of_rows(matrices.scales),
        zero_points=None if matrices.zero_points is None else of_rows(matrices.zero_points),
        format=replace(matrices.format, block=(lower, width)),
    )
