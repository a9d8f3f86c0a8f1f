"""Says how an engine's parameters hold each format, once its loader has filled them and before it repacks them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..base.errors import UnsupportedError
from ..checkpoints import packings
from ..checkpoints.config import Config
from ..checkpoints.packings import Parts
from ..checkpoints.quantization import FP8_QUANTS
from ..checkpoints.source import Source
from ..checkpoints.tensors import Stored
from ..quant.elements import pack_nibbles, unpack_nibbles
from ..quant.formats import Format
from ..quant.schemes import INT8_ROWS, MXFP4, NVFP4, PER_TENSOR

WORDS = ("weight_packed", "weight_scale", "weight_zero_point")
GROUPS = ("qweight", "scales", "qzeros")


@dataclass(frozen=True)
class Packing:
    """Describes the parameters of w13 and of w2, each of which has the experts first.

    Static input scales are left out. Activations get dynamic ones, which are finer.
    """

    format: Format | None = None
    quant: str | None = None  # None is the format's default
    suffixes: tuple[str, ...] = ("weight",)  # of the data, then of any scales, then of any zero points
    global_scale: str | None = None
    transposed: bool = False  # the outputs are the last axis
    unpack: Callable[[Stored, Format], Parts] | None = None  # None if the values are packed as ours are
    repack: Callable[[Tensor], Tensor] | None = None  # undoes it for one expert's data, if it changes any bits
    read_as: tuple[str, ...] | None = None  # the suffixes that `unpack` knows, if they differ

    @property
    def converts(self) -> bool:
        """Says whether the engine loads floats that we quantize, and then free."""
        return self.format is None and self.quant is not None

    @property
    def can_be_saved(self) -> bool:
        """Says whether the parameters stay as they were loaded, both with us and with the engine's own kernels."""
        if self.format is None:
            return not self.converts
        return self.format.bits == 8 and not self.unpack and self.format != PER_TENSOR

    def by_part(self) -> dict[str, str]:
        """Returns the suffix that holds each part of a `QuantizedTensor`."""
        parts = dict(zip(("data", "scales", "zero_points"), self.suffixes, strict=False))
        return parts | ({"global_scales": self.global_scale} if self.global_scale else {})

    def read(self, name: str, tensors: Parts) -> Parts:
        """Returns some experts' parts in our packing. They are views wherever they can be."""
        if self.unpack is None or self.format is None:
            parts = {key: part if part.dim() == 3 else part.reshape(len(part), -1, 1) for key, part in tensors.items()}
            if self.global_scale and self.global_scale.endswith("global_scale"):  # compressed-tensors divides by it.
                parts["global_scales"] = parts["global_scales"].reciprocal()
            return parts
        # Each row has scales of its own, so the experts can be read as one tall matrix.
        matrix = {}
        for suffix, tensor in zip(self.read_as or self.suffixes, tensors.values(), strict=False):
            rows = (tensor.mT if self.transposed else tensor).flatten(0, 1)
            matrix[suffix] = rows.mT if suffix in GROUPS else rows
        stored = Stored(Source(name, Config({}, ""), matrix), name, {suffix: suffix for suffix in matrix})
        experts = len(tensors["data"])
        return {key: part.unflatten(0, (experts, -1)) for key, part in self.unpack(stored, self.format).items()}


FLOATS = Packing()
INT8 = Packing(INT8_ROWS, "int8", ("weight", "weight_scale"))
MODELOPT_NVFP4 = Packing(NVFP4, None, ("weight", "weight_scale"), "weight_scale_2")
COMPRESSED_NVFP4 = Packing(NVFP4, None, WORDS[:2], "weight_global_scale")


def fp8(block: Sequence[int | None] | None, scales: str = "weight_scale") -> Packing:
    format = Format("e4m3", (block[0], block[1])) if block else PER_TENSOR
    return Packing(format, FP8_QUANTS.get(format, "fp8"), ("weight", scales))


def compressed_fp8(weights: Any) -> Packing:
    """Takes compressed-tensors' `QuantizationArgs`."""
    return fp8((1, None) if weights.strategy == "channel" else weights.block_structure)


def mxfp4(data: str = "weight", scales: str = "weight_scale") -> Packing:
    return Packing(MXFP4, None, (data, scales), unpack=packings.mxfp4)


def in_words(bits: int, group_size: int | None, is_symmetric: bool = True, **options: Any) -> Packing:
    """Returns compressed-tensors' packing of integers, in which each is stored plus half its range."""
    if bits == 8 and is_symmetric:
        flip = partial(_flipped, 0x80)
        return Packing(_groups(8, group_size), None, WORDS[:2], unpack=packings.int8, repack=flip, **options)
    if bits != 4:
        raise UnsupportedError(f"we read no {'' if is_symmetric else 'asymmetric '}{bits}-bit integers")
    unpack = partial(packings.int4_in_words, is_symmetric=is_symmetric)
    return Packing(_groups(4, group_size), suffixes=WORDS[: 3 - is_symmetric], unpack=unpack, **options)


def gptq(config: Any) -> Packing:
    """Takes an engine's config. Its GPTQ is always symmetric, and so is compressed-tensors' packing, transposed."""
    if config.desc_act:
        raise UnsupportedError("act-order (desc_act) scatters each group's columns")
    words = in_words(config.weight_bits, config.group_size, transposed=True)
    return replace(words, suffixes=GROUPS[:2], read_as=WORDS)


def awq(config: Any) -> Packing:
    """Takes an engine's config."""
    unpack = packings.awq if config.zero_point else _symmetric_awq
    return Packing(_groups(4, config.group_size), None, GROUPS, transposed=True, unpack=unpack, repack=_as_awq)


def w4afp8(group_size: int) -> Packing:
    suffixes, flip = ("weight", "weight_scale_inv"), partial(_flipped, 0x88)
    return Packing(_groups(4, group_size), "w4a8", suffixes, unpack=packings.twos_complement_int4, repack=flip)


def _groups(bits: int, size: int | None) -> Format:
    return Format(f"int{bits}", (1, None if size == -1 else size))


def _flipped(bits: int, data: Tensor) -> Tensor:
    return data.view(torch.uint8) ^ bits


def _symmetric_awq(stored: Stored, format: Format) -> Parts:
    """Drops the zero points, for which vLLM makes a parameter that it neither reads nor needs filled."""
    return {key: part for key, part in packings.awq(stored, format).items() if key != "zero_points"}


def _as_awq(data: Tensor) -> Tensor:
    """Packs along the outputs, in the order 0, 2, 4, 6, 1, 3, 5, 7 within each eight."""
    nibbles = unpack_nibbles(data).mT
    return pack_nibbles(nibbles.reshape(len(nibbles), -1, 4, 2).mT.flatten(1))
