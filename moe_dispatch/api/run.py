"""The public calls on a layer: `run`, `explain`, and the work behind `ExpertWeights.prepare`."""

from dataclasses import replace

import torch
from torch import Tensor

from ..base.devices import find_target, is_capturing, target_of
from ..base.errors import InvalidInputError, UnsupportedError, check_count, check_dtype, check_expert_map, check_number
from ..base.gradients import forward_only, needs_grad
from ..quant.tensor import Matrices
from ..runtime import arguments, winners
from ..runtime.dispatch import Options, describe, execute, output_shape
from ..runtime.memo import memo_of
from ..runtime.readiness import make_ready
from ..runtime.selection import Decision, Preference, decide, notes_on, parse_request, reconsider
from . import custom_op
from .weights import ExpertWeights


def run(
    hidden: Tensor,
    weights: ExpertWeights | tuple[Matrices, Matrices],
    topk: tuple[Tensor, Tensor],
    quant: str | None = None,
    *,
    backend: Preference = None,
    routed_scaling_factor: float = 1.0,
    expert_map: Tensor | None = None,
    weight_on_input: bool = False,
    combine: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """Runs each token of `hidden` [..., H] through the experts that `topk` names, and sums the weighted results.

    topk: (weights, ids), both [..., K]. A slot whose id is outside [0, E) adds nothing.
    quant: None runs the weights as stored. A name converts float weights once, and keeps the result.
    backend: a name, or several in order of preference. If none of them can run the call, it raises.
    routed_scaling_factor: multiplies the routed experts' results, not the shared ones'.
    expert_map: int [global E], from global id to local expert; -1 where it is held elsewhere. By default the weights'.
    weight_on_input: the routing weight multiplies the expert's input, not its output.
    combine: False returns the weighted rows unsummed, as [..., K + shared, H].
    out: where to write; it may be `hidden`.
    """
    weights = arguments.as_weights(weights)
    topk_weights, topk_ids = arguments.as_topk(topk)
    arguments.check_batch(hidden, weights, topk_weights, topk_ids)
    options = _options(weights, quant, backend, routed_scaling_factor, expert_map, weight_on_input, combine)
    if out is not None:
        arguments.check_out(out, output_shape(hidden, topk_ids, weights.shared, combine), hidden)

    if torch.compiler.is_compiling():
        result = custom_op.run(hidden, weights, topk_weights, topk_ids, options)
    else:
        batch = (hidden, weights, memo := memo_of(weights), topk_weights, topk_ids, options)
        if not (tracked := needs_grad(hidden, topk_weights, out, *memo.tensors)):
            return execute(*batch, out)
        result = forward_only(lambda: execute(*batch), tracked)
    return result if out is None else out.copy_(result)


def explain(
    weights: ExpertWeights | tuple[Matrices, Matrices],
    *,
    tokens: int,
    k: int,
    quant: str | None = None,
    device: torch.device | str | None = None,
    backend: Preference = None,
    dtype: torch.dtype | None = None,
    routed_scaling_factor: float = 1.0,
    expert_map: Tensor | None = None,
    weight_on_input: bool = False,
    combine: bool = True,
) -> Decision:
    """What `run` would choose for `tokens` tokens of `k` experts each, and why. It converts and launches nothing.

    device: a torch device (by default the weights'), an architecture such as "sm100", or a card's name.
    dtype: that of `hidden`; by default the weights'.
    """
    weights = arguments.as_weights(weights)
    check_count("tokens", tokens, 0)
    check_count("k", k, 1)
    check_dtype("dtype", dtype or weights.dtype)
    options = _options(weights, quant, backend, routed_scaling_factor, expert_map, weight_on_input, combine)
    target = find_target(weights.device if device is None else device)
    problem = describe(weights, memo_of(weights), options, target, dtype or weights.dtype, tokens, k)
    decision = decide(problem, parse_request(backend))
    return replace(decision, rejected=dict(decision.rejected), notes=notes_on(decision))


def prepare(weights: ExpertWeights, backend: Preference) -> ExpertWeights:
    if weights.device.type == "meta":
        raise InvalidInputError("weights on the meta device can be explained, but not prepared; load them first")
    if is_capturing(weights.device):
        raise UnsupportedError("prepare() checks and builds, so call it before CUDA graph capture")
    memo, options = memo_of(weights), Options(expert_map=weights.expert_map)
    plain = describe(weights, memo, options, target_of(weights.device), weights.dtype, tokens=1, k=1)
    request = parse_request(backend)._replace(may_compile=True)
    arguments.check_scales(weights)
    reconsider()  # another process may have built something
    with torch.no_grad(), torch.cuda.device_of(weights.tensors()[0]):
        batches = (replace(plain, tokens=tokens) for tokens in winners.turning_points(plain))
        ready = dict(make_ready(weights, memo, problem, request) for problem in batches)
        for chosen, prepared in ready.items():
            chosen.build(prepared, plain)
        if weights.layout_owner() not in (None, *(backend.name for backend in ready)):
            return prepare(weights.restored(), backend)
        if len(ready) == 1 and chosen.capabilities.own_layout and weights.layout_owner() is None:
            return prepare(weights._rearranged(chosen, prepared), backend)
    return weights


def _options(
    weights: ExpertWeights,
    quant: str | None,
    backend: Preference,
    routed_scaling_factor: float,
    expert_map: Tensor | None,
    weight_on_input: bool,
    combine: bool,
) -> Options:
    check_number("routed_scaling_factor", routed_scaling_factor)
    expert_map = weights.expert_map if expert_map is None else expert_map
    if expert_map is not None:
        check_expert_map(expert_map)
    return Options(quant, backend, float(routed_scaling_factor), expert_map, bool(weight_on_input), bool(combine))
