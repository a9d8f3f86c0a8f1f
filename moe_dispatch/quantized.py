"""A stack of quantized matrices, one per expert."""

from dataclasses import KW_ONLY, dataclass, replace

import torch
from torch import Tensor

from .derived import derived
from .errors import InvalidInputError, check_device, check_dtype, check_tensor, dtype_name, summary
from .formats import ELEMENTS, Format

VALUES_AT_ONCE = 1 << 22


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedTensor:
    """[experts, rows, columns] values, each `data` times its block's entry in `scales`.

    `dtype` is the float type that they stand for, and the one that `dequantize` gives by default.
    """

    data: Tensor
    scales: Tensor
    format: Format
    _: KW_ONLY
    dtype: torch.dtype = torch.bfloat16

    def __post_init__(self) -> None:
        check_tensor("data", self.data)
        check_tensor("scales", self.scales)
        if not isinstance(self.format, Format):
            example = 'Format("e4m3", (128, 128))'
            raise InvalidInputError(f"format must be a Format, such as {example}, got {summary(self.format)}")
        storage = ELEMENTS[self.format.element].storage
        if self.data.dim() != 3 or self.data.dtype != storage or 0 in self.data.shape:
            wanted = f"{dtype_name(storage)} [experts, rows, columns]"
            raise InvalidInputError(f"data must be {wanted} for {self.format}, got {summary(self.data)}")
        check_dtype("scales", self.scales.dtype)
        check_dtype("dtype", self.dtype)
        check_device("scales", self.scales.device, "data", self.data.device)
        experts, rows, columns = self.shape
        grid = (experts, *self.format._grid_of(rows, columns))
        if self.scales.shape != grid:
            raise InvalidInputError(
                f"scales must be {list(grid)} for {list(self.shape)} values of {self.format}, "
                f"got {list(self.scales.shape)}"
            )

    def __repr__(self) -> str:
        return f"QuantizedTensor({list(self.shape)}, {self.format}, {self.device})"

    @property
    def shape(self) -> torch.Size:
        experts, rows, items = self.data.shape
        return torch.Size((experts, rows, items * ELEMENTS[self.format.element].per_item))

    @property
    def device(self) -> torch.device:
        return self.data.device

    def to(self, device: torch.device | str | int) -> "QuantizedTensor":
        return replace(self, data=self.data.to(device=device), scales=self.scales.to(device=device))

    def decode(self, expert: int) -> Tensor:
        """One expert's matrix in fp32."""
        return self.format._decode(self.data[expert], self.scales[expert])

    @torch.no_grad()
    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        check_dtype("dtype", dtype or self.dtype)
        values = torch.empty(self.shape, dtype=dtype or self.dtype, device=self.device)
        for expert in range(len(values)):
            values[expert] = self.decode(expert)
        return values


def check_packable(format: Format, *widths: int) -> None:
    per_item = ELEMENTS[format.element].per_item
    for width in widths:
        if width % per_item:
            raise InvalidInputError(
                f"weights: {format.element} packs {per_item} values a byte, "
                f"so H and I must be multiples of {per_item}, got {width}"
            )


@torch.no_grad()
def quantize(values: Tensor, format: Format) -> QuantizedTensor:
    """Goes a few experts at a time, so that the fp32 temporaries stay small."""
    experts, rows, columns = values.shape
    element = ELEMENTS[format.element]
    check_packable(format, columns)
    data = values.new_empty((experts, rows, columns // element.per_item), dtype=element.storage)
    scales = values.new_empty((experts, *format._grid_of(rows, columns)), dtype=element.scale_dtype)
    at_once = max(1, VALUES_AT_ONCE // (rows * columns))
    for first in range(0, 0 if values.is_meta else experts, at_once):
        some = slice(first, first + at_once)
        data[some], scales[some] = format.encode(values[some])
    return QuantizedTensor(data, scales, format, dtype=values.dtype)


def take_rows(matrices: Tensor | QuantizedTensor, rows: slice) -> Tensor | QuantizedTensor:
    """A view of some rows of every expert. Rows that cut across scale blocks get scales of their own."""
    if isinstance(matrices, Tensor):
        return matrices[:, rows]
    start, stop, step = rows.indices(matrices.shape[1])
    height, width = matrices.format.block
    if height is None:
        scales = matrices.scales
    elif height == 1:
        scales = matrices.scales[:, rows]
    elif step == 1 and start % height == 0:
        scales = matrices.scales[:, start // height : -(-stop // height)]
    else:
        blocks, repeats, height = matrices.scales, height, 1
        tag = ("row scales", repeats, start, stop, step)
        scales = derived(blocks, tag, lambda: blocks.repeat_interleave(repeats, 1)[:, rows].contiguous())
    return replace(
        matrices, data=matrices.data[:, rows], scales=scales, format=Format(matrices.format.element, (height, width))
    )
