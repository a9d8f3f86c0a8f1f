"""Defines how quantized values are stored and scaled."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..base.errors import FLOAT_DTYPES, InvalidInputError, check_choice
from .elements import ELEMENTS

SMALLEST_SCALE = torch.finfo(torch.float32).tiny  # its reciprocal is finite, so an all-zero block stays zero
SCALE_DTYPES = {"float": FLOAT_DTYPES, "e4m3": (torch.float8_e4m3fn,), "e8m0": (torch.float8_e8m0fnu,)}


@dataclass(frozen=True)
class Format:
    """Names a kind of number, the block of (rows, columns) that shares one scale, and the kind of that scale.

    None spans the whole axis. Blocks at the edges may be partial.
    A scale is a "float"; a power of two, "e8m0"; or an "e4m3" that a matrix's global scale multiplies.
    """

    element: str
    block: tuple[int | None, int | None]
    scale: str = "float"

    def __post_init__(self) -> None:
        check_choice("element", self.element, ELEMENTS)
        check_choice("scale", self.scale, SCALE_DTYPES)
        is_pair = isinstance(self.block, tuple | list) and len(self.block) == 2
        if not is_pair or not all(size is None or (isinstance(size, int) and size > 0) for size in self.block):
            raise InvalidInputError(f"block must be (rows, columns), each positive or None, got {self.block!r}")
        object.__setattr__(self, "block", tuple(self.block))

    def __str__(self) -> str:
        kind = "" if self.scale == "float" else f" {self.scale}"
        if self.block == (1, None):
            return f"{self.element} with {'an' if kind else 'a'}{kind} scale per row"
        if self.block == (None, None):
            return f"{self.element} with one{kind} scale"
        sides = "x".join(str(size or "all") for size in self.block)
        return f"{self.element} in {sides} blocks{kind and f' with{kind} scales'}"

    def block_of(self, rows: int, columns: int) -> tuple[int, int]:
        """Returns the block's size within a matrix of this shape."""
        return self.block[0] or rows, self.block[1] or columns

    def encode(self, values: Tensor, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns the data and scales of [..., rows, columns]. Kernels repeat this arithmetic bit for bit.

        scale: one for each matrix, or for all. It replaces float scales, and is the global scale of e4m3 ones.
        """
        element = ELEMENTS[self.element]
        *stack, rows, columns = values.shape
        self.check_packable(columns)
        (height, width), (down, across) = self.block_of(rows, columns), self.grid_of(rows, columns)
        padded = torch.nn.functional.pad(values.float(), (0, across * width - columns, 0, down * height - rows))
        blocks = padded.reshape(*stack, down, height, across, width)
        needed = (blocks.abs().amax((-3, -1), keepdim=True) * (1 / element.largest)).clamp(min=SMALLEST_SCALE)
        given = None if scale is None else scale.float().reshape(*(stack if scale.numel() > 1 else ()), 1, 1, 1, 1)
        scales, steps = self._store_scales(needed, given)
        scaled = (blocks * steps.reciprocal()).reshape(padded.shape)[..., :rows, :columns]
        return element.encode(scaled), scales.reshape(*stack, down, across)

    def round(self, values: Tensor, scale: Tensor | None = None) -> Tensor:
        """Returns a matrix as it would be after `encode`, in fp32."""
        rounded = self.decode(*self.encode(values, scale))
        return rounded * scale.float().reshape(()) if self.has_global_scale and scale is not None else rounded

    @property
    def bits(self) -> int:
        """Returns the size of one value."""
        return ELEMENTS[self.element].bits

    @property
    def has_global_scale(self) -> bool:
        return self.scale == "e4m3"

    @property
    def scale_dtype(self) -> torch.dtype:
        """Returns the type of the scales that `encode` gives."""
        return ELEMENTS[self.element].scale_dtype if self.scale == "float" else SCALE_DTYPES[self.scale][0]

    def scale_for(self, largest: Tensor) -> Tensor:
        """Returns the static or global scale at which `largest` is the largest value that fits."""
        reach = ELEMENTS[self.element].largest * (ELEMENTS["e4m3"].largest if self.has_global_scale else 1)
        # On a GPU, dividing by a number multiplies by its reciprocal. Saying so gives every device the same bits.
        return (largest.float() * (1 / reach)).clamp(min=SMALLEST_SCALE)

    def check_packable(self, *widths: int) -> None:
        per_item = ELEMENTS[self.element].per_item
        for width in widths:
            if width % per_item:
                raise InvalidInputError(
                    f"weights: {self.element} shares a byte between {per_item} values, "
                    f"so H and I must be multiples of {per_item}, got {width}"
                )

    def grid_of(self, rows: int, columns: int) -> tuple[int, int]:
        """Returns the shape of the scales of a matrix of this shape."""
        height, width = self.block_of(rows, columns)
        return -(-rows // height), -(-columns // width)

    def _store_scales(self, needed: Tensor, given: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the scales as stored, and the fp32 steps that they stand for."""
        if self.has_global_scale:
            whole = 1.0 if given is None else given
            stored = ELEMENTS["e4m3"].encode(needed / whole)
            return stored, (stored.float() * whole).clamp(min=SMALLEST_SCALE)
        if self.scale == "e8m0":  # rounded up, so that nothing saturates; an infinity or NaN gives the NaN code
            exponents = (needed.nan_to_num(torch.inf, torch.inf).view(torch.int32) + 0x7FFFFF) >> 23
            stored = exponents.to(torch.uint8).view(torch.float8_e8m0fnu)
        else:
            stored = (needed if given is None else given.expand_as(needed)).to(self.scale_dtype)
        return stored, stored.float()

    def decode(self, data: Tensor, scales: Tensor, zero_points: Tensor | None = None) -> Tensor:
        """Returns one matrix in fp32, before any global scale."""
        values, unit = ELEMENTS[self.element].decode_in_units(data)
        (rows, columns), (down, across) = values.shape, scales.shape
        height, width = self.block_of(rows, columns)
        if is_partial := (rows, columns) != (down * height, across * width):
            values = torch.nn.functional.pad(values, (0, across * width - columns, 0, down * height - rows))
        blocks = values.reshape(down, height, across, width)
        if zero_points is not None:
            blocks.sub_(zero_points.float().view(down, 1, across, 1))
        steps = ELEMENTS["e4m3"].decode(scales) if self.has_global_scale else scales.float()
        steps = steps if unit == 1 else steps * unit
        values = blocks.mul_(steps.view(down, 1, across, 1)).reshape(values.shape)
        return values[:rows, :columns] if is_partial else values
