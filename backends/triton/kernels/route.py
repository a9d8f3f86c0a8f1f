"""Does the scores, group choice, top-k and renormalization in one kernel, with a program for each token."""

from typing import NamedTuple

import triton
import triton.language as tl

from moe_dispatch.ops.kernels.activation import soft_cap
from moe_dispatch.ops.kernels.pdl import pdl_wait

INFINITY = tl.constexpr(float("inf"))
SMALLEST_SUM = tl.constexpr(2.0**-126)


class Rule(NamedTuple):
    """The experts are laid out as [GROUPS, GROUP_SIZE], each padded to a power of two."""

    GROUPS: tl.constexpr
    GROUPS_PADDED: tl.constexpr
    GROUP_SIZE: tl.constexpr
    GROUP_SIZE_PADDED: tl.constexpr
    TOP_GROUPS: tl.constexpr
    K: tl.constexpr
    SCORING: tl.constexpr
    RENORMALIZE: tl.constexpr
    SOFTCAP: tl.constexpr | None


@triton.jit
def route(
    logits: tl.tensor,
    bias: tl.tensor | None,
    weights: tl.tensor,
    ids: tl.tensor,
    scaling_factor: float,
    rule: Rule,
    USE_PDL: tl.constexpr,
) -> None:
    tl.static_assert(rule.K <= rule.TOP_GROUPS * rule.GROUP_SIZE, "the chosen groups must hold K experts")
    pdl_wait(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    group, member = tl.arange(0, rule.GROUPS_PADDED)[:, None], tl.arange(0, rule.GROUP_SIZE_PADDED)[None, :]
    expert = group * rule.GROUP_SIZE + member
    allowed = (group < rule.GROUPS) & (member < rule.GROUP_SIZE)
    row = tl.load(logits + token * (rule.GROUPS * rule.GROUP_SIZE) + expert, mask=allowed, other=0.0).to(tl.float32)
    scores = _score(soft_cap(row, rule.SOFTCAP), allowed, rule.SCORING)
    # Logits rank as their scores do, and still differ where the scores have saturated.
    if bias is None:
        merit = _nan_first(row)
    else:
        merit = _nan_first(scores + tl.load(bias + expert, mask=allowed, other=0.0).to(tl.float32))

    if rule.TOP_GROUPS < rule.GROUPS:
        contenders = tl.where(allowed, merit, -INFINITY)
        group_merit = tl.max(contenders, axis=1, keep_dims=True)
        if bias is not None and rule.GROUP_SIZE > 1:
            best = tl.min(tl.where(contenders == group_merit, member, rule.GROUP_SIZE), axis=1, keep_dims=True)
            group_merit += tl.max(tl.where(member == best, -INFINITY, contenders), axis=1, keep_dims=True)
        allowed &= _rank_best(_nan_first(group_merit), group, group < rule.GROUPS, rule.TOP_GROUPS) >= 0

    rank = _rank_best(merit, expert, allowed, rule.K)
    if rule.RENORMALIZE:
        total = tl.sum(tl.where(rank >= 0, scores, 0.0))
        scores /= tl.where(total < SMALLEST_SUM, SMALLEST_SUM, total)
    tl.store(weights + token * rule.K + rank, scores * scaling_factor, mask=rank >= 0)
    tl.store(ids + token * rule.K + rank, expert, mask=rank >= 0)


@triton.jit
def _score(logits: tl.tensor, exists: tl.tensor, SCORING: tl.constexpr) -> tl.tensor:
    if SCORING == "softmax":
        logits = tl.where(exists, logits, -INFINITY)
        powers = tl.exp(logits - tl.max(logits))
        return powers / tl.sum(powers)
    elif SCORING == "sigmoid":
        return tl.sigmoid(logits)
    else:
        tl.static_assert(SCORING == "sqrtsoftplus")
        small = tl.exp(-tl.abs(logits))
        rounded = (1 + small) - 1
        log1p = tl.where(rounded == 0, small, tl.log(1 + small) * small / rounded)  # It undoes the sum's rounding.
        return tl.sqrt(tl.maximum(logits, 0.0) + log1p)


@triton.jit
def _nan_first(merit: tl.tensor) -> tl.tensor:
    """Ranks a NaN first, so that it shows in the weights."""
    return tl.where(merit == merit, merit, INFINITY)


@triton.jit
def _rank_best(merit: tl.tensor, index: tl.tensor, allowed: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Returns 0 to COUNT - 1 at the best allowed places, the lower index first among equals, and -1 elsewhere."""
    rank = tl.full(merit.shape, -1, tl.int32)
    for place in range(COUNT):
        free = allowed & (rank < 0)
        best = tl.max(tl.where(free, merit, -INFINITY))
        winner = tl.min(tl.where(free & (merit == best), index, 2**30))
        rank = tl.where(free & (index == winner), place, rank)
    return rank
