"""From an experts module of transformers to `ExpertWeights`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..api.weights import ExpertWeights
from ..base.errors import UnsupportedError
from ..quant.tensor import Matrices
from . import fp8
from .activation import activation_of


def uses_hook(module: torch.nn.Module) -> bool:
    """Whether `use_experts_implementation` has decorated its class."""
    return {"config", "has_gate", "has_bias", "is_transposed", "is_concatenated"} <= vars(module).keys()


def tensors_of(module: Any) -> dict[str, Tensor]:
    """All that `read_weights` reads, by attribute."""
    projections = [_first_projection(module), "down_proj"]
    names = projections + [f"{name}_bias" for name in projections if module.has_bias]
    if hasattr(module, "down_proj_scale_inv"):
        names += [f"{name}_scale_inv" for name in projections]
        names += fp8.STATIC_SCALES if module.activation_scheme == "static" else ()
    return {name: getattr(module, name) for name in names}


def check_plain(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if hasattr(tensor, "__tensor_flatten__"):  # it wraps others, and has no memory of its own
            raise UnsupportedError(
                f"the experts' {name} is a {type(tensor).__name__}, but must be a plain tensor; "
                "load the model without sharding or quantizing its experts"
            )


def read_weights(module: Any, tensors: Mapping[str, Tensor], dtype: torch.dtype = torch.bfloat16) -> ExpertWeights:
    """Views of `tensors`. Packed ones stand for values of `dtype`."""
    first = _first_projection(module)
    w13: Matrices | tuple[Matrices, Matrices]
    w2: Matrices
    if "down_proj_scale_inv" in tensors:
        w13, w2 = fp8.matrices(module, tensors, first, dtype)
    elif module.is_transposed:
        w13, w2 = tensors[first].mT, tensors["down_proj"].mT
    else:
        w13, w2 = tensors[first], tensors["down_proj"]
    return ExpertWeights(
        w13,
        w2,
        activation=activation_of(module),
        bias13=tensors.get(f"{first}_bias"),
        bias2=tensors.get("down_proj_bias"),
        interleaved=module.has_gate and not module.is_concatenated,
        input_scales=fp8.input_scales(module, tensors),
    )


def _first_projection(module: Any) -> str:
    return "gate_up_proj" if module.has_gate else "up_proj"
