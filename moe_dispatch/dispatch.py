"""The way of one checked call: describe it, select a backend, get its prepared weights, launch."""

import os
from typing import NamedTuple

import torch
from torch import Tensor

from . import arguments
from .activations import Activation
from .derived import wait_for_derived
from .devices import Target, is_capturing, target_of
from .elements import ELEMENTS
from .errors import InvalidInputError, UnsupportedError, check_device, dtype_name
from .formats import Format
from .problem import Call, Problem
from .readiness import make_ready
from .selection import Preference, choose, parse_request
from .weights import ExpertWeights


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
    options: Options,
    target: Target,
    dtype: torch.dtype,
    tokens: int,
    k: int,
    capturing: bool = False,
) -> Problem:
    scheme = weights._scheme(options.quant)
    if scheme is None and dtype != weights.dtype:
        raise InvalidInputError(
            f"hidden is {dtype_name(dtype)} but the weights are {dtype_name(weights.dtype)}; cast one to the other"
        )
    held, hidden, intermediate = weights.w2.shape
    routed = held - weights.shared if options.expert_map is None else len(options.expert_map)
    if not 1 <= k <= routed:
        raise InvalidInputError(
            f"topk must choose k = 1 to {routed} experts a token, got {k}; "
            "for weights that hold only some of a layer's experts, pass expert_map"
        )
    converting = scheme.weights if scheme and not weights.format else None
    if converting:
        converting._check_packable(hidden, intermediate)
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
        "strided_weights": not converting and not all(tensor.is_contiguous() for tensor in weights._tensors()),
        "ungated": not weights._is_gated(),
        "modified_activation": activation and activation.is_modified,
        "callable_activation": activation is None,
        "scaling_factor": options.routed_scaling_factor != 1,
        "expert_map": options.expert_map is not None,
        "weight_on_input": options.weight_on_input,
        "uncombined": not options.combine,
        "graph_capture": capturing,
        "static_scales": static,
        "zero_points": weights._has_zero_points(),
    }
    conditions = {
        "aligned_rows": _has_aligned_rows(weights, converting),
        "unmixed_blocks": split or weights.format is None or not weights._splits_for(weights.format),
        "quantized_activations": activation_format is not None,
        "input_scales": static,
        "clamps_only_inputs": activation and not (activation.gate_cap or activation.up_cap or activation.clamp_after),
    }
    return Problem(
        target=target,
        dtype=dtype,
        tokens=tokens,
        k=k,
        experts=held - weights.shared,
        shared=weights.shared,
        hidden=hidden,
        intermediate=intermediate,
        format=converting or weights.format,
        activation_format=activation_format,
        activation=activation,
        features=frozenset(name for name, used in features.items() if used),
        conditions=frozenset(name for name, holds in conditions.items() if holds),
        all_experts=None if options.expert_map is None else routed,
    )


def _has_aligned_rows(weights: ExpertWeights, converting: Format | None) -> bool:
    if converting:
        element = ELEMENTS[converting.element]
        return all(size // element.per_item * element.storage.itemsize % 16 == 0 for size in weights.w2.shape[1:])
    for matrices in weights._matrices():
        data = matrices if isinstance(matrices, Tensor) else matrices.data
        expert, row, column = data.stride()
        if column != 1 or not expert or not row or (data.data_ptr() | (expert | row) * data.itemsize) % 16:
            return False
    return True


def execute(
    hidden: Tensor,
    weights: ExpertWeights,
    topk_weights: Tensor,
    topk_ids: Tensor,
    options: Options,
    out: Tensor | None = None,
) -> Tensor:
    device, width, k, expert_map = hidden.device, hidden.shape[-1], topk_ids.shape[-1], options.expert_map
    if expert_map is not None:
        check_device("expert_map", expert_map.device, "hidden", device)
    tokens, capturing = hidden.numel() // width, is_capturing(device)
    problem = describe(weights, options, target_of(device), hidden.dtype, tokens, k, capturing)
    request = parse_request(options.backend)
    launches = tokens and not hidden.is_meta
    if not launches:
        choose(problem, request)  # it is refused as a full batch would be

    if out is not None and _can_write_directly(out, hidden, (topk_weights, topk_ids, *weights._tensors())):
        result = out
        torch.autograd.graph.increment_version(out)  # torch does not see a kernel's writes
    else:
        result = hidden.new_empty(output_shape(hidden, topk_ids, weights.shared, options.combine))

    if launches:
        with torch.cuda.device_of(hidden):
            backend, prepared = make_ready(weights, problem, request)
            wait_for_derived(device)
            if os.environ.get("MOE_DISPATCH_CHECK", "0") not in ("", "0"):
                _check_values(weights, topk_ids, expert_map, problem)
            call = Call(
                problem=problem,
                hidden=_as_rows(hidden),
                topk_weights=_as_rows(topk_weights),
                topk_ids=_as_rows(topk_ids),
                expert_map=None if expert_map is None else expert_map.contiguous(),
                routed_scaling_factor=options.routed_scaling_factor,
                weight_on_input=options.weight_on_input,
                combine=options.combine,
                out=_as_rows(result) if options.combine else result.view(tokens, -1, width),
            )
            backend.run(prepared, call)
    return result if out is None or out is result else out.copy_(result)


def _as_rows(tensor: Tensor) -> Tensor:
    tensor = tensor.contiguous()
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
