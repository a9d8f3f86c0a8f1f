"""A slot is one use of an expert by a token. Each token has its K routed slots, then one per shared expert."""

from typing import NamedTuple

import triton
import triton.language as tl


class Slots(NamedTuple):
    ids: tl.tensor  # [T, K]
    weights: tl.tensor  # [T, K]
    expert_map: tl.tensor | None  # [known_ids]
    known_ids: int
    routed_experts: int
    k: int
    per_token: int
    scaling_factor: float
    HAS_SHARED: tl.constexpr
    WEIGHT_ON_INPUT: tl.constexpr


@triton.jit
def expert_of(slots: Slots, slot: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Returns the local expert, or -1 for a slot that is skipped."""
    index, routed = _place_in_topk(slots, slot, exists)
    expert = tl.load(slots.ids + index, mask=routed, other=-1)
    if slots.expert_map is not None:
        known = (expert >= 0) & (expert < slots.known_ids)
        expert = tl.load(slots.expert_map + expert, mask=known, other=-1)
    expert = tl.where((expert >= 0) & (expert < slots.routed_experts), expert, -1).to(tl.int32)
    if slots.HAS_SHARED:
        expert = tl.where(exists & ~routed, slots.routed_experts + slot % slots.per_token - slots.k, expert)
    return expert


@triton.jit
def input_weight(slots: Slots, slot: tl.tensor, exists: tl.tensor) -> tl.tensor:
    index, routed = _place_in_topk(slots, slot, exists)
    return tl.load(slots.weights + index, mask=routed, other=1.0).to(tl.float32)


@triton.jit
def output_weight(slots: Slots, slot: tl.tensor, exists: tl.tensor) -> tl.tensor:
    _, routed = _place_in_topk(slots, slot, exists)
    weight = tl.where(routed, slots.scaling_factor, 1.0)
    if not slots.WEIGHT_ON_INPUT:
        weight *= input_weight(slots, slot, exists)
    return weight


@triton.jit
def _place_in_topk(slots: Slots, slot: tl.tensor, exists: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    if slots.HAS_SHARED:
        column = slot % slots.per_token
        return slot // slots.per_token * slots.k + column, exists & (column < slots.k)
    else:
        return slot, exists
