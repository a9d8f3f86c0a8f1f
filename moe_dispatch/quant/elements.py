"""Defines the kinds of number that quantized data is stored in."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
FEW_VALUES = 1 << 13  # For fewer, more steps cost more than they save.


@dataclass(frozen=True)
class Element:
    """Encodes and decodes one kind of number. Encoding rounds to the nearest, ties to even, and saturates."""

    storage: torch.dtype
    largest: float
    planes: tuple[int, ...] = (1,)  # a row is so many runs of items, with so many values in an item of each
    scale_dtype: torch.dtype = torch.float32  # of float scales, when converting

    @property
    def per_item(self) -> int:
        """Returns the most values that share an item."""
        return max(self.planes)

    @functools.cached_property
    def bits(self) -> int:
        """Returns the size of one value. Every item is a byte."""
        return sum(8 // per_item for per_item in self.planes)

    def items_of(self, columns: int) -> int:
        return columns * self.bits // 8

    def columns_of(self, items: int) -> int:
        return items * 8 // self.bits

    def is_whole_row(self, items: int) -> bool:
        return self.items_of(self.columns_of(items)) == items

    def split(self, data: Tensor) -> tuple[Tensor, ...]:
        """Returns a view of each plane."""
        columns = self.columns_of(data.shape[-1])
        return torch.split(data, [columns // per_item for per_item in self.planes], -1)

    def encode(self, values: Tensor) -> Tensor:
        return values.clamp(-self.largest, self.largest).to(self.storage)

    def decode(self, data: Tensor) -> Tensor:
        values, unit = self.decode_in_units(data)
        return values.mul_(unit)

    def decode_in_units(self, data: Tensor) -> tuple[Tensor, float]:
        """Returns new fp32 values, and a power of two to multiply them by. A scale can take that on for free."""
        return data.float(), 1.0


class E4m3(Element):
    def decode_in_units(self, data: Tensor) -> tuple[Tensor, float]:
        """Goes through fp16 on a CPU, where torch's own cast is ten times as slow."""
        signed = data.view(torch.int8)
        if not data.is_cpu or data.numel() < FEW_VALUES or signed.max() == 0x7F or data.view(torch.uint8).max() == 0xFF:
            return super().decode_in_units(data)  # Those two bytes are NaN.
        # The sign lands in the top two bits. Without the second, this is fp16, whose exponent's bias is 8 more.
        return signed.to(torch.int16).mul_(128).bitwise_and_(~0x4000).view(torch.float16).float(), 256.0


class Int8(Element):
    def encode(self, values: Tensor) -> Tensor:
        return super().encode(values.round())


class Int4(Element):
    """Stores -8 to 7, each plus 8, as in compressed-tensors and GPTQ."""

    def encode(self, values: Tensor) -> Tensor:
        return pack_nibbles((values.round().clamp(-8, 7) + 8).to(torch.uint8))

    def decode_in_units(self, data: Tensor) -> tuple[Tensor, float]:
        return unpack_nibbles(data).sub_(8).float(), 1.0


class E2m1(Element):
    """Stores a sign bit, and three that index the magnitudes."""

    def encode(self, values: Tensor) -> Tensor:
        size = values.abs().clamp(max=self.largest)
        codes = torch.where(
            size < 2, (2 * size).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4)
        )
        return pack_nibbles((codes + 8 * (values < 0)).to(torch.uint8))

    def decode_in_units(self, data: Tensor) -> tuple[Tensor, float]:
        """Looks up four values at a time on a CPU, where the number of lookups decides the time."""
        if not data.is_cpu or data.numel() < FEW_VALUES or data.shape[-1] % 2:
            return _e2m1_in_halves(data).float(), 0.5
        pairs = data.flatten().clone() if data.storage_offset() % 2 else data.contiguous().flatten()
        fours = _e2m1_fours().index_select(0, pairs.view(torch.uint16).int())
        return fours.view(torch.int8).float().view(*data.shape[:-1], -1), 0.5


class E4m7(Element):
    """Stores bf16's sign and mantissa in a byte. A row's exponents follow in nibbles, with a bias of 7."""

    def encode(self, values: Tensor) -> Tensor:
        sizes = values.abs().nan_to_num(0.0).clamp(max=self.largest)
        binades = ((sizes.view(torch.int32) >> 23) - 121).clamp(min=0)  # Subnormals have the steps of the first.
        per_step = ((140 - binades) << 23).view(torch.float32)
        codes = (sizes * per_step).round().int() + (binades << 7)
        mantissas = (codes & 0x7F | 0x80 * values.signbit()).to(torch.uint8)
        return torch.cat([mantissas, pack_nibbles((codes >> 7).to(torch.uint8))], -1)

    def decode_in_units(self, data: Tensor) -> tuple[Tensor, float]:
        """Goes through fp16, whose exponent's bias is 8 more."""
        mantissas, exponents = self.split(data)
        bits = mantissas.view(torch.int8).to(torch.int16).mul_(8).bitwise_and_(~0x7C00)
        return bits.add_(unpack_nibbles(exponents), alpha=1 << 10).view(torch.float16).float().mul_(256), 1.0


ELEMENTS = {
    "e4m3": E4m3(torch.float8_e4m3fn, largest=448.0),
    "int8": Int8(torch.int8, largest=127.0),
    "int4": Int4(torch.uint8, largest=7.0, planes=(2,), scale_dtype=torch.bfloat16),
    "e2m1": E2m1(torch.uint8, largest=6.0, planes=(2,)),
    "e4m7": E4m7(torch.uint8, largest=510.0, planes=(1, 2)),
}


def pack_nibbles(nibbles: Tensor) -> Tensor:
    """Packs two nibbles to a byte, the even column in the low half."""
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def unpack_nibbles(data: Tensor) -> Tensor:
    """Returns each nibble as an int8. It widens the bytes, since interleaving two tensors is slow."""
    wide = data.to(torch.int16, memory_format=torch.contiguous_format)
    wide.add_(wide & 0xF0, alpha=15)  # moves the high nibble to the high byte
    return wide.flatten().view(torch.int8).view(*data.shape[:-1], 2 * data.shape[-1])


def _e2m1_in_halves(data: Tensor) -> Tensor:
    halves = torch.tensor([2 * magnitude for magnitude in E2M1_MAGNITUDES], device=data.device).to(torch.int8)
    return torch.cat([halves, -halves])[unpack_nibbles(data).int()]


@functools.cache
def _e2m1_fours() -> Tensor:
    """Returns, for every two bytes, their four values as the int8 bytes of an int32."""
    pairs = torch.arange(1 << 16, device="cpu").to(torch.uint16)
    return _e2m1_in_halves(pairs.view(torch.uint8)).view(torch.int32)
