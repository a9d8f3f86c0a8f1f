"""The way of one checked call: describe it, select a backend, get its prepared weights, launch."""

import functools
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..api.weights import ExpertWeights
from ..backend.derived import wait_for_derived
from ..backend.problem import Call, Problem
from ..base.activations import Activation
from ..base.devices import Target, is_capturing, target_of
from ..base.errors import InvalidInputError, UnsupportedError, check_device, dtype_name
from ..quant.elements import ELEMENTS
from ..quant.formats import Format
from . import arguments
from .memo import Memo
from .readiness import make_ready
from .selection import Preference, choose, parse_request


class Options(NamedTuple):
    quant: str | None = None
    backend: Preference = None
    routed_scaling_factor: float = 1.0
    expert_map: Tensor | None = None
    weight_on_input: bool = False
    combine: bool = True


def output_shape(hidden: Tensor, topk_ids: Tensor, shared: int, combine: bool) -> tuple[int, ...]:
    *batch, width = hidden.shape
    return (*batch, width) if combine else (*batch, topk_ids.shape[-1] + shared, width)


def describe(
    weights: ExpertWeights,
    memo: Memo,
    options: Options,
    target: Target,
    dtype: torch.dtype,
    tokens: int,
    k: int,
    capturing: bool = False,
) -> Problem:
    quant, _, scaling_factor, expert_map, weight_on_input, combine = options
    # Anything but a name is refused by `_describe_layer`, and may not even be hashable.
    layer = memo.facts.get((quant, target)) if quant is None or isinstance(quant, str) else None
    if layer is None:
        layer = memo.facts[quant, target] = _describe_layer(weights, quant, target)
    all_experts = None if expert_map is None else expert_map.shape[0]
    return _describe_call(
        layer, dtype, tokens, k, all_experts, scaling_factor != 1, weight_on_input, combine, capturing
    )


@functools.lru_cache(maxsize=4096)
def _describe_call(
    layer: Problem,
    dtype: torch.dtype,
    tokens: int,
    k: int,
    all_experts: int | None,
    scaled: bool,
    weight_on_input: bool,
    combine: bool,
    capturing: bool,
) -> Problem:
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
    features = {
        "scaling_factor": scaled,
        "expert_map": all_experts is not None,
        "weight_on_input": weight_on_input,
        "uncombined": not combine,
        "graph_capture": capturing,
    }
    used = layer.features | _those_that_hold(features)
    return replace(layer, dtype=dtype, tokens=tokens, k=k, all_experts=all_experts, features=used)


def _describe_layer(weights: ExpertWeights, quant: str | None, target: Target) -> Problem:
    """The problem of the smallest plain call."""
    scheme = weights.scheme(quant)
    held, hidden, intermediate = weights.w2.shape
    converting = scheme.weights if scheme and not weights.format else None
    if converting:
        converting.check_packable(hidden, intermediate)
    static = scheme.static if scheme and weights.input_scales is not None else None
    on_blackwell = scheme.on_blackwell if scheme and (target.capability or 0) >= 100 else None
    activation_format = static or on_blackwell or (scheme.activations if scheme else None)
    activation = weights.activation if isinstance(weights.activation, Activation) else None
    split = isinstance(weights.w13, tuple) or (converting is not None and weights._splits_for(converting))
    features = {
        "bias": weights.bias13 is not None or weights.bias2 is not None,
        "shared_experts": weights.shared,
        "interleaved": weights.interleaved,
        "split_gate_up": split,
        "strided_weights": not converting and not all(tensor.is_contiguous() for tensor in weights.tensors()),
        "ungated": not weights.is_gated(),
        "modified_activation": activation and activation.is_modified,
        "callable_activation": activation is None,
        "static_scales": static,
        "zero_points": weights.has_zero_points(),
    }
    conditions = {
        "aligned_rows": _has_aligned_rows(weights, converting),
        "unmixed_blocks": split or weights.format is None or not weights._has_blocks_across_halves(weights.format),
        "quantized_activations": activation_format is not None,
        "input_scales": static,
        "bf16_scales": _scale_dtypes(weights, converting) == {torch.bfloat16},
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
    )
    return _first_seen(layer)


@functools.lru_cache(maxsize=256)
def _first_seen(layer: Problem) -> Problem:
    """One object for all of a model's layers, which caches then find without comparing fields."""
    return layer


def _those_that_hold(facts: Mapping[str, object]) -> frozenset[str]:
    return frozenset(name for name, holds in facts.items() if holds)


def _scale_dtypes(weights: ExpertWeights, converting: Format | None) -> set[torch.dtype]:
    if converting:
        return {converting.scale_dtype}
    return {matrices.scales.dtype for matrices in weights.matrices() if not isinstance(matrices, Tensor)}


def _has_aligned_rows(weights: ExpertWeights, converting: Format | None) -> bool:
    if converting:
        element = ELEMENTS[converting.element]
        return all(size // element.per_item * element.storage.itemsize % 16 == 0 for size in weights.w2.shape[1:])
    for matrices in weights.matrices():
        data = matrices if isinstance(matrices, Tensor) else matrices.data
        expert, row, column = data.stride()
        if column != 1 or not expert or not row or (data.data_ptr() | (expert | row) * data.itemsize) % 16:
            return False
    return True


def execute(
    hidden: Tensor,
    weights: ExpertWeights,
    memo: Memo,
    topk_weights: Tensor,
    topk_ids: Tensor,
    options: Options,
    out: Tensor | None = None,
) -> Tensor:
    if hidden.is_cuda and hidden.get_device() != torch.cuda.current_device():
        with torch.cuda.device_of(hidden):
            return execute(hidden, weights, memo, topk_weights, topk_ids, options, out)

    device, width, k, expert_map = hidden.device, hidden.shape[-1], topk_ids.shape[-1], options.expert_map
    if expert_map is not None:
        check_device("expert_map", expert_map.device, "hidden", device)
    tokens = hidden.numel() // width
    problem = describe(weights, memo, options, target_of(device), hidden.dtype, tokens, k, is_capturing(device))
    request = parse_request(options.backend)
    launches = tokens and not hidden.is_meta
    if not launches:
        choose(problem, request)  # it is refused as a full batch would be

    rows = hidden.contiguous()
    if out is not None and _can_write_directly(out, hidden, (topk_weights, topk_ids, *memo.tensors)):
        result = out
        torch.autograd.graph.increment_version(out)  # torch does not see a kernel's writes
    elif options.combine:
        result = torch.empty_like(rows, memory_format=torch.contiguous_format)  # faster than new_empty
    else:
        result = hidden.new_empty(output_shape(hidden, topk_ids, weights.shared, options.combine))

    if launches:
        backend, prepared = make_ready(weights, memo, problem, request)
        wait_for_derived(device)
        if os.environ.get("MOE_DISPATCH_CHECK", "0") not in ("", "0"):
            _check_values(weights, topk_ids, expert_map, problem)
        call = Call(
            problem=problem,
            hidden=_as_rows(rows),
            topk_weights=_as_rows(topk_weights.contiguous()),
            topk_ids=_as_rows(topk_ids.contiguous()),
            expert_map=None if expert_map is None else expert_map.contiguous(),
            routed_scaling_factor=options.routed_scaling_factor,
            weight_on_input=options.weight_on_input,
            combine=options.combine,
            out=_as_rows(result) if options.combine else result.view(tokens, -1, width),
        )
        backend.run(prepared, call)
    return result if out is None or out is result else out.copy_(result)


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.view(-1, tensor.shape[-1])


def _can_write_directly(out: Tensor, hidden: Tensor, other_inputs: tuple[Tensor, ...]) -> bool:
    in_place = out.data_ptr() == hidden.data_ptr() and out.shape == hidden.shape
    inputs = other_inputs if in_place else (hidden, *other_inputs)
    storage = out.untyped_storage().data_ptr()
    return out.is_contiguous() and all(tensor.untyped_storage().data_ptr() != storage for tensor in inputs)


def _check_values(weights: ExpertWeights, ids: Tensor, expert_map: Tensor | None, problem: Problem) -> None:
    if "graph_capture" in problem.features:
        raise UnsupportedError(
            "MOE_DISPATCH_CHECK reads values on the host, which CUDA graph capture forbids; "
            "warm up with it set, then unset it to capture"
        )
    arguments.check_ids(ids, expert_map, problem.experts)
    arguments.check_scales(weights._quantized(problem.format) if problem.format and not weights.format else weights)
