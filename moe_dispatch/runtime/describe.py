"""Turns weights and a call's options into the `Problem` that selection sees."""

import functools
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ..backend import Problem
from ..base.activations import Activation
from ..base.devices import Target
from ..base.errors import InvalidInputError, dtype_name
from ..layer.experts import Experts
from ..layer.lora import Factors
from ..ops.sizes import has_aligned_rows
from ..quant.elements import ELEMENTS
from ..quant.formats import Format
from ..quant.schemes import Scheme

# The features that a call's options bring, in the order that `describe_call` takes them.
CALL_FEATURES = ("expert_map", "scaling_factor", "weight_on_input", "uncombined", "graph_capture")


def describe_layer(weights: Experts, quant: str | None, target: Target) -> Problem:
    """Returns the problem of the smallest plain call."""
    scheme = weights.scheme(quant)
    held, hidden, intermediate = weights.w2.shape
    converting = scheme.weights if scheme and not weights.format else None
    if converting:
        converting.check_packable(hidden, intermediate)
    static = _static_format(weights, scheme)
    on_blackwell = scheme.on_blackwell if scheme and (target.capability or 0) >= 100 else None
    activation_format = static or on_blackwell or (scheme.activations if scheme else None)
    activation = weights.activation if isinstance(weights.activation, Activation) else None
    features = {
        "bias": weights.bias13 is not None or weights.bias2 is not None,
        "shared_experts": weights.shared,
        "interleaved": weights.interleaved,
        "split_gate_up": len(weights.floats_for(converting) if converting else weights.matrices()) == 3,
        "strided_weights": not converting and not all(tensor.is_contiguous() for tensor in weights.tensors()),
        "ungated": not weights.is_gated(),
        "modified_activation": activation and activation.is_modified,
        "callable_activation": activation is None,
        "static_scales": static,
        "expert_input_scales": static and weights.input_scales and weights.input_scales[1].numel() > 1,
        "zero_points": weights.has_zero_points(),
    }
    packed = [matrices for matrices in weights.matrices() if not isinstance(matrices, Tensor)]
    scale_dtypes = {converting.scale_dtype} if converting else {matrices.scales.dtype for matrices in packed}
    conditions = {
        "aligned_rows": _has_aligned_rows(weights, converting),
        "unmixed_blocks": not weights.mixes_halves(weights.format),
        "quantized_activations": activation_format is not None,
        "input_scales": static,
        "bf16_scales": scale_dtypes == {torch.bfloat16},
        "fp16_scales": scale_dtypes == {torch.float16},
        "clamps_only_inputs": activation and not (activation.gate_cap or activation.up_cap or activation.clamp_after),
    }
    layer = Problem(
        target=target,
        dtype=weights.dtype,
        tokens=1,
        k=1,
        experts=held - weights.shared,
        shared=weights.shared,
        hidden=hidden,
        intermediate=intermediate,
        format=converting or weights.format,
        activation_format=activation_format,
        activation=activation,
        features=_those_that_hold(features),
        conditions=_those_that_hold(conditions),
        layout=weights.layout_owner(),
    )
    return _interned(layer)


@functools.lru_cache(maxsize=4096)
def describe_call(
    layer: Problem, dtype: torch.dtype, tokens: int, k: int, all_experts: int | None, *features: bool
) -> Problem:
    """Returns the problem of one call on that layer. `features` tell which of CALL_FEATURES it uses."""
    if layer.format is None and dtype != layer.dtype:
        raise InvalidInputError(
            f"hidden is {dtype_name(dtype)} but the weights are {dtype_name(layer.dtype)}; cast one to the other"
        )
    routed = layer.experts if all_experts is None else all_experts
    if not 1 <= k <= routed:
        raise InvalidInputError(
            f"topk must choose k = 1 to {routed} experts a token, got {k}; "
            "for weights that hold only some of a layer's experts, pass expert_map"
        )
    used = layer.features | _those_that_hold(dict(zip(CALL_FEATURES, features, strict=True)))
    return replace(layer, dtype=dtype, tokens=tokens, k=k, all_experts=all_experts, features=used)


def with_lora(problem: Problem, lora: Factors) -> Problem:
    """Returns the problem with these factors. Activations then stay unquantized, as rounding would drown an update."""
    if lora.a13 is None and lora.a2 is None:
        return problem
    return replace(
        problem,
        activation_format=None,
        features=problem.features - {"static_scales", "expert_input_scales"} | {"lora"},
        conditions=problem.conditions - {"quantized_activations", "input_scales"},
    )


@functools.lru_cache(maxsize=256)
def _interned(layer: Problem) -> Problem:
    """Returns one object for all of a model's layers, which caches then find without comparing fields."""
    return layer


def _static_format(weights: Experts, scheme: Scheme | None) -> Format | None:
    """Returns the format of statically scaled activations, if the weights' input scales can serve.

    A token is quantized once for all its experts, and the largest of their scales would be too coarse for the others.
    So with a scale for each expert, activations are as if there were none. Only nvfp4's intermediate can use them.
    """
    if scheme is None or scheme.static is None or weights.input_scales is None:
        return None
    scale13, scale2 = weights.input_scales
    return scheme.static if scale13.numel() == 1 and (scale2.numel() == 1 or scheme.static.has_global_scale) else None


def _those_that_hold(facts: Mapping[str, object]) -> frozenset[str]:
    return frozenset(name for name, holds in facts.items() if holds)


def _has_aligned_rows(weights: Experts, converting: Format | None) -> bool:
    if converting:
        element = ELEMENTS[converting.element]
        return all(element.items_of(size) % 16 == 0 for size in weights.w2.shape[1:])
    return all(has_aligned_rows(m if isinstance(m, Tensor) else m.data, 16) for m in weights.matrices())
