"""Importing this module makes `experts_implementation="moe_dispatch"` work in transformers."""

import ctypes
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from . import layer
from .activations import Activation
from .derived import derived
from .errors import UnsupportedError
from .formats import Format
from .probing import recognize
from .quantized import Matrices, QuantizedTensor
from .weights import ExpertWeights

__all__: list[str] = []

Fields = tuple[tuple[str, Any], ...]  # of an Activation, in a form that torch.compile takes for a constant


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    # Views are made on every call and nothing is kept, so this follows .to() and changes to the weights.
    weights = _weights_of(module)
    experts, k = weights.w2.shape[0], top_k_index.shape[-1]
    # With expert parallelism a rank may hold fewer than k experts. The ids past them are skipped.
    expert_map = torch.arange(k, device=hidden_states.device).clamp(max=experts) if k > experts else None
    hidden = hidden_states if weights.format else hidden_states.to(weights.dtype)  # they differ under autocast
    if not getattr(module, "has_post_expert_norm", False):
        return layer.run(hidden, weights, (top_k_weights, top_k_index), expert_map=expert_map).to(hidden_states.dtype)

    unweighted = (torch.ones_like(top_k_weights), top_k_index)
    rows = layer.run(hidden, weights, unweighted, expert_map=expert_map, combine=False)
    normed: Tensor = module._apply_post_expert_norm(rows.flatten(0, -2), top_k_index.flatten().clamp(0, experts - 1))
    held = ((top_k_index >= 0) & (top_k_index < experts))[..., None]
    return (normed.view_as(rows).float() * top_k_weights[..., None]).where(held, 0).sum(-2).to(hidden_states.dtype)


def _weights_of(module: Any) -> ExpertWeights:
    first = "gate_up_proj" if module.has_gate else "up_proj"
    w13: Matrices | tuple[Matrices, Matrices]
    w2: Matrices
    if hasattr(module, "down_proj_scale_inv"):
        w13, w2 = _fp8_matrices(module, first)
    elif module.is_transposed:
        w13, w2 = getattr(module, first).mT, module.down_proj.mT
    else:
        w13, w2 = getattr(module, first), module.down_proj
    return ExpertWeights(
        w13,
        w2,
        activation=_known_activation(module) or _activation_function(module),
        bias13=getattr(module, f"{first}_bias") if module.has_bias else None,
        bias2=module.down_proj_bias if module.has_bias else None,
        interleaved=module.has_gate and not module.is_concatenated,
    )


def _fp8_matrices(module: Any, first: str) -> tuple[Matrices | tuple[Matrices, Matrices], Matrices]:
    format = Format("e4m3", module.block_size or (None, None))
    intermediate = module.down_proj.shape[2]
    if module.down_proj.dtype != torch.float8_e4m3fn:
        raise UnsupportedError(f"these experts are packed as {module.down_proj.dtype}; only e4m3 ones are supported")
    if module.has_gate and intermediate % (format.block[0] or intermediate):
        raise UnsupportedError(
            f"I={intermediate} is no multiple of the block {module.block_size}, so it is unclear which scales are "
            "the gate's and which up's; build ExpertWeights from the pair (gate, up) instead"
        )
    w13, scales = getattr(module, first), _as_floats(getattr(module, f"{first}_scale_inv"))
    w2 = QuantizedTensor(module.down_proj, _as_floats(module.down_proj_scale_inv), format)
    if not module.has_gate or format.block[0] or scales.shape[1] == 1:
        return QuantizedTensor(w13, scales, format), w2
    gate = QuantizedTensor(w13[:, :intermediate], scales[:, :1], format)  # per tensor, each half has its own scale
    return (gate, QuantizedTensor(w13[:, intermediate:], scales[:, 1:], format)), w2


def _as_floats(scales: Tensor) -> Tensor:
    if scales.dtype != torch.float8_e8m0fnu:
        return scales
    return scales.float() if torch.compiler.is_compiling() else derived(scales, "fp32", scales.float)


def _activation_function(module: Any) -> Callable[[Tensor], Tensor]:
    function: Callable[[Tensor], Tensor] = module._apply_gate if module.has_gate else module.act_fn
    return function


def _known_activation(module: Any) -> Activation | None:
    """Kept on the module, where torch.compile guards on its value: layers that are alike then share a graph."""
    if not hasattr(module, "_moe_dispatch_activation"):
        if torch.compiler.is_compiling():
            fields = _probe_while_tracing(id(module))
            return None if fields is None else Activation(**dict(fields))
        module._moe_dispatch_activation = _probe(module)
    known: Activation | None = module._moe_dispatch_activation
    return known


@torch.compiler.assume_constant_result
def _probe_while_tracing(address: int) -> Fields | None:
    """torch 2.11 passes only constants to such a function, so the module, which the caller holds, comes by its id."""
    found = _probe(ctypes.cast(address, ctypes.py_object).value)
    return tuple(asdict(found).items()) if found else None


def _probe(module: Any) -> Activation | None:
    """No flag describes a module's activation, and configs mislead, so it is recognized by its values."""
    state = [name for name, _ in (*module.named_parameters(), *module.named_buffers())]
    if any("_proj" not in name and "norm" not in name for name in state):  # it may be learned
        return None
    numbers = {
        float(value)
        for part in module.modules()
        for value in vars(part).values()
        if isinstance(value, int | float) and 0 < value < 1000
    }
    width = module.down_proj.shape[1 if module.is_transposed else 2]
    return recognize(_activation_function(module), numbers, width, module.has_gate, not module.is_concatenated)


ALL_EXPERTS_FUNCTIONS.register("moe_dispatch", experts_forward)
ALL_FP8_EXPERTS_FUNCTIONS.register("moe_dispatch", experts_forward)
