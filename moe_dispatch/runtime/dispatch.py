"""Runs one checked call, eager or compiled: describes it, selects a backend, gets its view, and launches."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..backend import Backend, Call, Problem
from ..base.devices import is_capturing, target_of
from ..base.errors import BuildError, UnsupportedError, check_device
from ..layer.experts import Experts
from ..layer.lora import NO_FACTORS, Factors
from . import arguments, repeats, selection, trial
from .arguments import Options, Routing
from .describe import with_lora
from .prepared import PreparedLayer, get_prepared
from .selection import Request

Ready = tuple[Backend, Any, Experts]  # a backend, then what `PreparedLayer.view` returns for it


def execute(
    hidden: Tensor,
    weights: Experts,
    topk: Routing,
    options: Options,
    out: Tensor | None = None,
    may_repeat: bool = False,
) -> Tensor:
    if out is not None and _can_write_directly(out, hidden, (*topk, *weights.flatten().tensors)):
        result = out
    elif options.combine:
        result = torch.empty_like(hidden, memory_format=torch.contiguous_format)  # faster than new_empty
    else:
        result = hidden.new_empty(arguments.output_shape(hidden, topk[1], weights.shared, options.combine))
    fill(result, hidden, weights, topk, options, may_repeat=may_repeat)
    if result is out:
        torch.autograd.graph.increment_version(out)  # torch does not see a kernel's writes
    return result if out is None or out is result else out.copy_(result)


def fill(
    out: Tensor,
    hidden: Tensor,
    weights: Experts,
    topk: Routing,
    options: Options,
    lora: Factors = NO_FACTORS,
    new_kept: Callable[[], Tensor] | None = None,
    may_repeat: bool = False,
) -> Tensor | None:
    """Writes the layer's result to `out`. Returns `new_kept()`, filled too, if the backend can keep anything."""
    if hidden.is_cuda and hidden.get_device() != torch.cuda.current_device():
        with torch.cuda.device_of(hidden):
            return fill(out, hidden, weights, topk, options, lora, new_kept)

    layer, state = get_prepared(weights), may_repeat and selection.state()
    problem = describe(layer, hidden, weights, topk, options, lora)
    request = selection.parse_request(options.backend)
    if not problem.tokens or hidden.is_meta:
        selection.choose(problem, request)  # it is refused as a full batch would be
        return None
    call = as_call(problem, hidden, topk, options, out, lora)
    arguments.check_values_if_asked(weights, call)
    backend, view, _alive = get_ready(layer, weights, problem, request, call)
    if new_kept and backend.keeps(problem):
        call = replace(call, kept=new_kept())
    backend.run(view, call)
    if may_repeat and layer.is_lasting(backend, view):
        repeats.remember(hidden, weights, topk, options, state, lambda: backend.bind(view, call))
    return call.kept


def describe(
    layer: PreparedLayer, hidden: Tensor, weights: Experts, topk: Routing, options: Options, lora: Factors
) -> Problem:
    device, tokens, k = hidden.device, hidden.numel() // hidden.shape[-1], topk[1].shape[-1]
    if options.expert_map is not None:
        check_device("expert_map", options.expert_map.device, "hidden", device)
    problem = layer.describe(weights, options, target_of(device), hidden.dtype, tokens, k, is_capturing(device))
    return with_lora(problem, lora)


def as_call(problem: Problem, hidden: Tensor, topk: Routing, options: Options, out: Tensor, lora: Factors) -> Call:
    """Returns a batch of at least one token as backends take it. `out` must be contiguous."""
    return Call(
        problem=problem,
        hidden=_as_rows(hidden.contiguous()),
        topk_weights=_as_rows(topk[0].contiguous()),
        topk_ids=_as_rows(topk[1].contiguous()),
        expert_map=None if options.expert_map is None else options.expert_map.contiguous(),
        routed_scaling_factor=options.routed_scaling_factor,
        weight_on_input=options.weight_on_input,
        combine=options.combine,
        lora=lora if lora is NO_FACTORS else Factors(*(x if x is None else x.contiguous() for x in lora)),
        out=_as_rows(out) if options.combine else out.view(problem.tokens, -1, problem.hidden),
    )


def get_built(problem: Problem, request: Request) -> Backend:
    """Selects a backend, and builds it if need be. One that fails to build gives way, unless it was named."""
    while not (backend := selection.choose(problem, request)).is_compiled(problem.target):
        _refuse_during_capture(problem, f"{backend.name} would have to be built")
        try:
            backend.compile(problem.target)
        except BuildError as error:
            _give_way(backend, problem, request, error)
        else:
            selection.clear_cache()
            break
    return backend


def get_ready(layer: PreparedLayer, weights: Experts, problem: Problem, request: Request, call: Call | None) -> Ready:
    """Returns a built backend with its view of the weights. One on trial is checked first, unless it was named."""
    while True:
        backend = get_built(problem, request)
        try:
            if request.names or (fault := _fault_on_trial(backend, layer, weights, problem)) is None:
                return backend, *layer.view(backend, weights, problem, call)
        except BuildError as error:  # its library does not load
            _give_way(backend, problem, request, error)
        else:
            reason = f"failed its check against the reference on {problem.target.architecture}: {fault}"
            selection.rule_out(backend, problem.target, reason)


def _give_way(backend: Backend, problem: Problem, request: Request, error: BuildError) -> None:
    if request.names:
        raise error
    headline, _, log = str(error).partition("\n")
    selection.rule_out(backend, problem.target, f"failed to build ({headline})", log)


def _fault_on_trial(backend: Backend, layer: PreparedLayer, weights: Experts, problem: Problem) -> str | None:
    if problem.target.architecture not in backend.capabilities.on_trial:
        return None
    if (kernels := (backend, problem.format, problem.activation_format, problem.dtype)) not in layer.passed:
        _refuse_during_capture(problem, f"{backend.name} would have to be checked against the reference")
        if fault := trial.find_fault(backend, layer, weights, problem):
            return fault
        layer.passed.add(kernels)
    return None


def _refuse_during_capture(problem: Problem, what: str) -> None:
    if "graph_capture" in problem.features:
        raise UnsupportedError(
            f"{what} during CUDA graph capture; warm up with the same call first, or call .prepare()"
        )


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.view(-1, tensor.shape[-1])


def _can_write_directly(out: Tensor, hidden: Tensor, other_inputs: tuple[Tensor, ...]) -> bool:
    in_place = out.data_ptr() == hidden.data_ptr() and out.shape == hidden.shape
    inputs = other_inputs if in_place else (hidden, *other_inputs)
    storage = out.untyped_storage().data_ptr()
    return out.is_contiguous() and all(tensor.untyped_storage().data_ptr() != storage for tensor in inputs)
