"""Quantized formats: how values are stored and scaled, and what each `quant` name means."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .errors import InvalidInputError, summary

SMALLEST_SCALE = torch.finfo(torch.float32).tiny  # its reciprocal is finite, so an all-zero block stays zero


@dataclass(frozen=True)
class Element:
    """One stored number. A packed kind overrides `encode` and `decode`."""

    storage: torch.dtype
    largest: float
    per_item: int = 1  # values in one item of `storage`, along a row
    scale_dtype: torch.dtype = torch.float32  # when converting

    def encode(self, values: Tensor) -> Tensor:
        return values.clamp(-self.largest, self.largest).to(self.storage)

    def decode(self, data: Tensor) -> Tensor:
        return data.float()


class Int4(Element):
    """-8 to 7, each stored plus 8, the even column in a byte's low half: compressed-tensors' and GPTQ's nibbles."""

    def encode(self, values: Tensor) -> Tensor:
        nibbles = (values.round().clamp(-8, 7) + 8).to(torch.uint8)
        return nibbles[..., ::2] | nibbles[..., 1::2] << 4

    def decode(self, data: Tensor) -> Tensor:
        return torch.stack([data & 15, data >> 4], -1).flatten(-2).float() - 8


ELEMENTS = {
    "e4m3": Element(torch.float8_e4m3fn, largest=448.0),
    "int4": Int4(torch.uint8, largest=7.0, per_item=2, scale_dtype=torch.bfloat16),
}


@dataclass(frozen=True)
class Format:
    """A kind of number, and the block of (rows, columns) that shares one scale.

    None spans the whole axis. Blocks at the edges may be partial.
    """

    element: str
    block: tuple[int | None, int | None]

    def __post_init__(self) -> None:
        if not isinstance(self.element, str) or self.element not in ELEMENTS:
            raise InvalidInputError(f"element must be one of {', '.join(ELEMENTS)}, got {summary(self.element)}")
        is_pair = isinstance(self.block, tuple | list) and len(self.block) == 2
        if not is_pair or not all(size is None or (isinstance(size, int) and size > 0) for size in self.block):
            raise InvalidInputError(f"block must be (rows, columns), each positive or None, got {self.block!r}")
        object.__setattr__(self, "block", tuple(self.block))

    def __str__(self) -> str:
        return f"{self.element} in {'x'.join(str(size or 'all') for size in self.block)} blocks"

    def block_of(self, rows: int, columns: int) -> tuple[int, int]:
        """The block's size within a matrix of this shape."""
        return self.block[0] or rows, self.block[1] or columns

    def round(self, values: Tensor, scale: Tensor | None = None) -> Tensor:
        """A matrix as it would be after quantizing, in fp32. Every block takes `scale`, if one is given."""
        return self._decode(*self.encode(values, scale))

    def _grid_of(self, rows: int, columns: int) -> tuple[int, int]:
        """The shape of the scales of a matrix of this shape."""
        height, width = self.block_of(rows, columns)
        return -(-rows // height), -(-columns // width)

    def encode(self, values: Tensor, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The data and scales of [..., rows, columns]. Kernels repeat this arithmetic bit for bit."""
        element = ELEMENTS[self.element]
        *stack, rows, columns = values.shape
        (height, width), (down, across) = self.block_of(rows, columns), self._grid_of(rows, columns)
        padded = torch.nn.functional.pad(values.float(), (0, across * width - columns, 0, down * height - rows))
        blocks = padded.reshape(*stack, down, height, across, width)
        scales = (blocks.abs().amax((-3, -1), keepdim=True) * (1 / element.largest)).clamp(min=SMALLEST_SCALE)
        scales = (scales if scale is None else scale.reshape(()).expand_as(scales)).to(element.scale_dtype)
        scaled = (blocks * scales.float().reciprocal()).reshape(padded.shape)[..., :rows, :columns]
        return element.encode(scaled), scales.reshape(*stack, down, across)

    def _decode(self, data: Tensor, scales: Tensor) -> Tensor:
        """One matrix in fp32."""
        values = ELEMENTS[self.element].decode(data)
        rows, columns = values.shape
        height, width = self.block_of(rows, columns)
        return values * scales.float().repeat_interleave(height, 0)[:rows].repeat_interleave(width, 1)[:, :columns]


@dataclass(frozen=True)
class Scheme:
    """What a `quant` name stands for."""

    name: str
    weights: Format  # what float weights are converted to
    activations: Format | None  # the coarsest that a backend may use

    def matches(self, stored: Format) -> bool:
        return stored.element == self.weights.element


PER_TOKEN = Format("e4m3", (1, None))  # which a stored static scale replaces
STATIC = Format("e4m3", (None, None))

# Stored weights run by the first that matches them, unless the caller names another.
SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("fp8", weights=Format("e4m3", (128, 128)), activations=Format("e4m3", (1, 128))),
        Scheme("w4a16", weights=Format("int4", (1, 32)), activations=None),
        Scheme("w4a8", weights=Format("int4", (1, 128)), activations=PER_TOKEN),
    )
}


def find_scheme(quant: str | None, stored: Format | None) -> Scheme | None:
    """The scheme that runs weights of format `stored` when the caller asks for `quant`; None is unquantized."""
    if quant is None:
        return None if stored is None else next(scheme for scheme in SCHEMES.values() if scheme.matches(stored))
    if not isinstance(quant, str) or quant not in SCHEMES:
        raise InvalidInputError(f"quant must be one of {', '.join(SCHEMES)}, got {summary(quant)}")
    if stored is not None and not SCHEMES[quant].matches(stored):
        raise InvalidInputError(f"quant is {quant!r} but the weights are {stored}; pass None to run them as stored")
    return SCHEMES[quant]
