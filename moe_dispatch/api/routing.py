"""Turns router logits into each token's experts and their weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..backend.problem import RoutingRule
from ..base.devices import target_of
from ..base.errors import InvalidInputError, check_choice, check_count, check_number, check_tensor
from ..base.gradients import forward_only, in_forward_mode, needs_grad, refuse_tangents
from ..runtime.selection import find_router

SCORINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: functional.softplus(logits).sqrt(),
}


class TopK(NamedTuple):
    """Holds each token's chosen experts, best first."""

    weights: Tensor  # fp32 [..., K]
    ids: Tensor  # int32 [..., K]


def route(
    logits: Tensor,
    k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    softcap: float | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    routed_scaling_factor: float = 1.0,
) -> TopK:
    """Chooses `k` experts for each row of `logits` [..., E]. Ties go to the lower id.

    scoring: "softmax", "sigmoid" or "sqrtsoftplus".
    renormalize: a token's weights sum to 1, before `routed_scaling_factor` multiplies them.
    bias: [E], added to the scores for the choice but not for the weights.
    softcap: the logits become softcap * tanh(logits / softcap).
    groups, top_groups: the choice is among the best `top_groups` of `groups` equal runs of experts.
        A group scores the sum of its two best with a bias, and its best without.
    """
    check_tensor("logits", logits)
    if logits.dim() == 0:
        raise InvalidInputError("logits must be [..., E], got a scalar")
    experts = logits.shape[-1]
    if bias is not None:
        check_tensor("bias", bias, shape={"E": experts}, beside=("logits", logits.device))
    _check_groups(experts, k, groups, top_groups)
    check_choice("scoring", scoring, SCORINGS)
    if softcap is not None:
        check_number("softcap", softcap, positive=True)
    check_number("routed_scaling_factor", routed_scaling_factor)
    if in_forward_mode():
        refuse_tangents(logits)

    bias = bias.detach() if bias is not None and bias.requires_grad else bias  # It only chooses.
    # Views take time. They are made outside the op, or autograd would refuse writes to them.
    rows, shape = logits if logits.dim() == 2 else logits.reshape(-1, experts), (*logits.shape[:-1], k)
    values = (rows, bias, k, scoring, bool(renormalize), softcap, groups, top_groups, routed_scaling_factor)
    weights, ids = (_route_op if torch.compiler.is_compiling() or needs_grad(logits) else _route)(*values)
    return TopK(weights, ids) if rows is logits else TopK(weights.view(shape), ids.view(shape))


def route_with_torch(logits: Tensor, bias: Tensor | None, rule: RoutingRule) -> tuple[Tensor, Tensor]:
    logits = logits.float()
    scores = SCORINGS[rule.scoring](logits if rule.softcap is None else rule.softcap * (logits / rule.softcap).tanh())
    # Logits rank as their scores do, and still differ where the scores have saturated.
    merit = _nan_first(logits if bias is None else scores + bias.float())
    candidates = torch.arange(logits.shape[1], device=logits.device).expand_as(logits)
    if rule.groups is not None and rule.top_groups is not None:
        by_group = merit.unflatten(1, (rule.groups, -1))
        group_merit = by_group.topk(min(1 if bias is None else 2, by_group.shape[2])).values.sum(2)
        kept = _best(_nan_first(group_merit), rule.top_groups).sort().values
        candidates = candidates.unflatten(1, (rule.groups, -1)).take_along_dim(kept[:, :, None], 1).flatten(1)
    ids = candidates.gather(1, _best(merit.gather(1, candidates), rule.k))
    weights = scores.gather(1, ids)
    if rule.renormalize:
        weights = weights / weights.sum(1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
    return weights * rule.routed_scaling_factor, ids.int()


def _nan_first(merit: Tensor) -> Tensor:
    """Ranks a NaN highest, so that it shows in the weights."""
    return merit.where(~merit.isnan(), torch.inf) + 0.0  # and -0.0 ties with 0.0


def _best(merit: Tensor, count: int) -> Tensor:
    return merit.sort(descending=True, stable=True).indices[:, :count]


def _route(
    logits: Tensor,
    bias: Tensor | None,
    k: int,
    scoring: str,
    renormalize: bool,
    softcap: float | None,
    groups: int | None,
    top_groups: int | None,
    routed_scaling_factor: float,
) -> tuple[Tensor, Tensor]:
    rule = RoutingRule(
        target=target_of(logits.device),
        k=k,
        scoring=scoring,
        renormalize=renormalize,
        softcap=softcap,
        groups=groups,
        top_groups=top_groups,
        routed_scaling_factor=float(routed_scaling_factor),
    )
    router = find_router(rule, logits.shape[1]) if len(logits) else None
    with torch.cuda.device_of(logits):
        choose = router.route if router else route_with_torch
        return choose(logits.detach().contiguous(), None if bias is None else bias.contiguous(), rule)


_route_op = torch.library.custom_op("moe_dispatch::route", _route, mutates_args=())


@_route_op.register_fake
def _(logits: Tensor, bias: Tensor | None, k: int, *others: object) -> tuple[Tensor, Tensor]:
    shape = (*logits.shape[:-1], k)
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, _, _, scoring, renormalize, softcap, _, _, factor = inputs
    ctx.rule = (scoring, renormalize, softcap, factor)
    ctx.save_for_backward(logits, output[1].long())  # a copy, so that the caller may edit its ids


def _differentiate(ctx: Any, d_weights: Tensor, d_ids: Tensor) -> tuple[Tensor | None, ...]:
    logits, ids = ctx.saved_tensors
    d_logits = forward_only(lambda: _d_logits(d_weights, logits, ids, *ctx.rule), needs_grad(d_weights, logits))
    return d_logits, *[None] * 8


def _d_logits(
    d_weights: Tensor, logits: Tensor, ids: Tensor, scoring: str, renormalize: bool, cap: float | None, factor: float
) -> Tensor:
    """Returns the logits' gradient, by way of that of the chosen scores' logarithms, which needs no small divisor."""
    capped = logits.float() if cap is None else cap * (logits.float() / cap).tanh()
    scores = SCORINGS[scoring](capped)
    weights = scores.gather(-1, ids)
    if renormalize:
        weights = weights / weights.sum(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
        d_weights = d_weights - (d_weights * weights).sum(-1, keepdim=True)
    d_logs = factor * d_weights * weights
    if scoring != "softmax":
        chosen = capped.gather(-1, ids).clamp(min=-30)  # Below that, both slopes are constant.
        d_logs = d_logs * (
            (-chosen).sigmoid() if scoring == "sigmoid" else chosen.sigmoid() / functional.softplus(chosen) / 2
        )
    result = torch.zeros_like(capped).scatter(-1, ids, d_logs)
    if scoring == "softmax" and not renormalize:  # Otherwise its denominator cancels.
        result = result - scores * d_logs.sum(-1, keepdim=True)
    return (result if cap is None else result * (1 - (capped / cap).square())).to(logits.dtype)


_route_op.register_autograd(_differentiate, setup_context=_save)


def _check_groups(experts: int, k: int, groups: int | None, top_groups: int | None) -> None:
    candidates = experts
    if (groups is None) != (top_groups is None):
        raise InvalidInputError(f"groups and top_groups go together, got {groups} and {top_groups}")
    if groups is not None and top_groups is not None:
        check_count("groups", groups, 1)
        check_count("top_groups", top_groups, 1)
        if experts % groups:
            raise InvalidInputError(f"groups must divide the {experts} experts evenly, got {groups}")
        if top_groups > groups:
            raise InvalidInputError(f"top_groups must be at most groups = {groups}, got {top_groups}")
        candidates = experts // groups * top_groups
    check_count("k", k, 1)
    if k > candidates:
        raise InvalidInputError(f"k must be at most the {candidates} experts that a token can choose from, got {k}")
