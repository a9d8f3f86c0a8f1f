"""Says how a layer's format is stored: as compressed-tensors has it, or else as `packings.plain` reads it."""

from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..base.errors import UnsupportedError
from ..quant.elements import pack_nibbles
from ..quant.formats import SMALLEST_SCALE, Format
from ..quant.schemes import MXFP4, NVFP4, PER_TENSOR, Scheme
from .packings import Parts
from .quantization import OWN_METHOD

NUMBERS = {"e4m3": ("float", 8), "int8": ("int", 8), "int4": ("int", 4), "e2m1": ("float", 4)}
OWN_SUFFIXES = {
    "data": "weight_packed",
    "scales": "weight_scale",
    "zero_points": "weight_zero_point",
    "global_scales": "weight_scale_2",
    "input_scale": "input_scale",
}


@dataclass(frozen=True)
class Form:
    format: Format
    scheme: Scheme
    widths: tuple[int, int]  # H and I
    has_zero_points: bool
    is_static: bool

    @property
    def name(self) -> str:
        """Returns compressed-tensors' name for the packing, or ours if it has none."""
        element, (height, width) = self.format.element, self.format.block
        fills_groups = height != 1 or not any(columns % (width or 1) for columns in self.widths)
        if not (_strategy(self.format) and fills_groups) or (self.has_zero_points and height != 1):
            return OWN_METHOD
        if element in ("e2m1", "e4m7"):
            return {NVFP4: "nvfp4-pack-quantized", MXFP4: "mxfp4-pack-quantized"}.get(self.format, OWN_METHOD)
        if element == "e4m3":
            return "float-quantized"
        return "int-quantized" if self.scheme.name == "int8" else "pack-quantized"

    def describe(self) -> dict[str, Any]:
        """Returns an entry of `config_groups`, less its targets."""
        if self.name == OWN_METHOD:
            weights = asdict(self.format) | {"block": list(self.format.block)}
            return {"format": self.name, "weights": weights, "quant": self.scheme.name}
        inputs = self.scheme.static if self.is_static else self.scheme.activations
        if self.scheme.name == "fp8_tensor":  # vLLM takes weights per tensor only with such activations.
            inputs = PER_TENSOR
        dynamic = "local" if inputs == NVFP4 else not self.is_static
        return {
            "format": self.name,
            "weights": _arguments(self.format, "channel") | {"symmetric": not self.has_zero_points, "dynamic": False},
            "input_activations": inputs and _arguments(inputs, "token") | {"symmetric": True, "dynamic": dynamic},
        }

    def pack(self, module: str, parts: Parts) -> Parts:
        """Returns one matrix's tensors by suffix. `parts` are a `QuantizedTensor`'s, and maybe "input_scale"."""
        name, data, scales = self.name, parts["data"], parts["scales"]
        if name == OWN_METHOD:
            return {OWN_SUFFIXES[key]: part for key, part in parts.items()}
        scalars: Parts = {
            key: parts[key].float().reshape(1) for key in ("global_scales", "input_scale") if key in parts
        }
        if self.format == NVFP4:  # These are stored as divisors.
            suffixes = {"global_scales": "weight_global_scale", "input_scale": "input_global_scale"}
            divisors = {suffixes[key]: scale.clamp(min=SMALLEST_SCALE).reciprocal() for key, scale in scalars.items()}
            return {"weight_packed": data, "weight_scale": scales, **divisors}
        if self.format == MXFP4:
            return {"weight_packed": data, "weight_scale": scales.view(torch.uint8)}
        tensors = scalars | {"weight_scale": scales.flatten() if self.format.block == (None, None) else scales}
        if name != "pack-quantized":
            return tensors | {"weight": data}
        is_int4 = self.format.element == "int4"
        tensors["weight_shape"] = torch.tensor([len(data), data.shape[1] * (1 + is_int4)], device=data.device)
        tensors["weight_packed"] = _words(data if is_int4 else data.view(torch.uint8) ^ 0x80)
        if self.has_zero_points:
            tensors["weight_zero_point"] = _packed_zero_points(module, parts["zero_points"])
        return tensors


def _strategy(format: Format, by_row: str = "channel") -> str | None:
    height, width = format.block
    if height == 1:
        return by_row if width is None else "tensor_group" if format.has_global_scale else "group"
    return "block" if height and width else None if height or width else "tensor"


def _arguments(format: Format, by_row: str) -> dict[str, Any]:
    """Returns compressed-tensors' `QuantizationArgs`. `by_row` is its word for a scale per row."""
    (kind, bits), strategy = NUMBERS[format.element], _strategy(format, by_row)
    arguments: dict[str, Any] = {"type": kind, "num_bits": bits, "strategy": strategy}
    if format.block[1]:
        arguments |= {"block_structure": [*format.block]} if strategy == "block" else {"group_size": format.block[1]}
    if format.scale != "float":
        arguments["scale_dtype"] = str(torch.float8_e4m3fn if format.has_global_scale else torch.uint8)
    return arguments


def _words(data: Tensor) -> Tensor:
    """Returns rows of bytes as int32, padded to whole words."""
    padded = pad(data, (0, -data.shape[1] % 4)) if data.shape[1] % 4 else data
    return padded.contiguous().flatten().view(torch.int32).view(len(data), -1)


def _packed_zero_points(module: str, zero_points: Tensor) -> Tensor:
    """Packs them along the rows, each plus 8."""
    if not zero_points.is_meta and (zero_points.min() < -8 or zero_points.max() > 7):
        raise UnsupportedError(f"{module} has a zero point outside -8 to 7, which 4 bits can't store")
    nibbles = (zero_points.mT + 8).view(torch.uint8)
    return _words(pack_nibbles(pad(nibbles, (0, len(zero_points) % 2)))).mT
