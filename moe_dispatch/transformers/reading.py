"""Reads an experts module of transformers as `ExpertWeights`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..api.weights import ExpertWeights
from ..base.activations import Activation
from ..base.errors import UnsupportedError
from . import fp8
from .activation import activation_of

NAME = "moe_dispatch"
CONVERTED = "quantized"  # the child that holds the weights of a packed module
STATIC_SCALES = ("gate_up_proj_activation_scale", "down_proj_activation_scale")  # so named even without a gate


def uses_hook(module: torch.nn.Module) -> bool:
    """Tells whether `use_experts_implementation` has decorated its class."""
    return {"config", "has_gate", "has_bias", "is_transposed", "is_concatenated"} <= vars(module).keys()


def is_fp8_class(module: torch.nn.Module) -> bool:
    """Tells whether it is transformers' `FP8Experts`, which can't hold floats even once we have converted it."""
    return "activation_scheme" in vars(module)


def layer_number(path: str) -> int:
    """Returns the last number in a module's path, or -1."""
    return next((int(step) for step in reversed(path.split(".")) if step.isdigit()), -1)


def tensor_names(module: Any) -> list[str]:
    """Returns the attributes that hold the weights of a module that is not packed."""
    projections = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    names = projections + [f"{name}_bias" for name in projections if module.has_bias]
    if is_fp8_class(module):
        names += [f"{name}_scale_inv" for name in projections]
        names += STATIC_SCALES if module.activation_scheme == "static" else ()
    return names


def tensors_of(module: Any) -> dict[str, Tensor]:
    tensors = {name: getattr(module, name) for name in tensor_names(module)}
    for name, tensor in tensors.items():
        if hasattr(type(tensor), "__tensor_flatten__"):  # it wraps others, and has no memory of its own
            raise UnsupportedError(
                f"the experts' {name} is a {type(tensor).__name__}, but must be a plain tensor; "
                "load the model without sharding or quantizing its experts"
            )
    return tensors


def is_held_apart(module: Any, weights: ExpertWeights) -> bool:
    """Tells whether the module's code and adapters interleave gate and up, while its checkpoint did not."""
    return bool(module.has_gate and not module.is_concatenated and not weights.interleaved)


def _on_interleaved(function: Callable[[Tensor], Tensor], joined: Tensor) -> Tensor:
    return function(torch.stack(joined.chunk(2, -1), -1).flatten(-2))


def read_weights(module: Any, dtype: torch.dtype = torch.bfloat16) -> ExpertWeights:
    """Returns the module's weights and activation as they are now. FP8 ones stand for values of `dtype`."""
    if CONVERTED in module._modules:
        weights: ExpertWeights = module._modules[CONVERTED].weights
        activation = activation_of(module, weights.w2.shape[2])
        if not isinstance(activation, Activation) and is_held_apart(module, weights):
            activation = functools.partial(_on_interleaved, activation)
        elif activation == weights.activation:
            return weights
        settings = ("bias13", "bias2", "interleaved", "input_scales", "weight_on_input")
        kept = {name: getattr(weights, name) for name in settings}
        changed = ExpertWeights(weights.w13, weights.w2, activation=activation, **kept)  # torch 2.11 can't trace a copy
        changed.quant, changed.prepared = weights.quant, weights.prepared
        return changed
    tensors = tensors_of(module)
    first = next(iter(tensors))
    w13, w2 = tensors[first], tensors["down_proj"]
    if "down_proj_scale_inv" in tensors:
        w13 = fp8.matrices(module, w13, tensors[f"{first}_scale_inv"], dtype, module.has_gate)
        w2 = fp8.matrices(module, w2, tensors["down_proj_scale_inv"], dtype, False)
    elif module.is_transposed:
        w13, w2 = w13.mT, w2.mT
    # Static scales that a parallel plan has left whole don't match this rank's experts, so tokens get their own.
    static = [tensors[name] for name in STATIC_SCALES if name in tensors and tensors[name].shape == w2.shape[:1]]
    return ExpertWeights(
        w13,
        w2,
        activation=activation_of(module, w2.shape[2]),
        bias13=tensors.get(f"{first}_bias"),
        bias2=tensors.get("down_proj_bias"),
        interleaved=module.has_gate and not module.is_concatenated,
        input_scales=(static[0], static[1]) if len(static) == 2 and not module.block_size else None,
        weight_on_input="weight_on_input" in vars(module),
    )
