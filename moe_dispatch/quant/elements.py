"""Defines the kinds of number that quantized data is stored in."""

from dataclasses import dataclass

import torch
from torch import Tensor

E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class Element:
    """Encodes and decodes one kind of number. Encoding rounds to the nearest, ties to even, and saturates."""

    storage: torch.dtype
    largest: float
    per_item: int = 1  # values in one item of `storage`, along a row
    scale_dtype: torch.dtype = torch.float32  # of float scales, when converting

    def encode(self, values: Tensor) -> Tensor:
        return values.clamp(-self.largest, self.largest).to(self.storage)

    def decode(self, data: Tensor) -> Tensor:
        return data.float()


class Int8(Element):
    def encode(self, values: Tensor) -> Tensor:
        return super().encode(values.round())


class Int4(Element):
    """Stores -8 to 7, each plus 8, as in compressed-tensors and GPTQ."""

    def encode(self, values: Tensor) -> Tensor:
        return pack_nibbles((values.round().clamp(-8, 7) + 8).to(torch.uint8))

    def decode(self, data: Tensor) -> Tensor:
        return _unpack(data).float() - 8


class E2m1(Element):
    """Stores a sign bit, and three that index the magnitudes."""

    def encode(self, values: Tensor) -> Tensor:
        size = values.abs().clamp(max=self.largest)
        codes = torch.where(
            size < 2, (2 * size).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4)
        )
        return pack_nibbles((codes + 8 * (values < 0)).to(torch.uint8))

    def decode(self, data: Tensor) -> Tensor:
        magnitudes = torch.tensor(E2M1_MAGNITUDES, dtype=torch.float32, device=data.device)
        return torch.cat([magnitudes, -magnitudes])[_unpack(data).int()]


ELEMENTS = {
    "e4m3": Element(torch.float8_e4m3fn, largest=448.0),
    "int8": Int8(torch.int8, largest=127.0),
    "int4": Int4(torch.uint8, largest=7.0, per_item=2, scale_dtype=torch.bfloat16),
    "e2m1": E2m1(torch.uint8, largest=6.0, per_item=2),
}


def pack_nibbles(nibbles: Tensor) -> Tensor:
    """Packs two nibbles to a byte, the even column in the low half."""
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def _unpack(data: Tensor) -> Tensor:
    return torch.stack([data & 15, data >> 4], -1).flatten(-2)
