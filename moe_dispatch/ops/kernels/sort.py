"""Sorts the slots by expert."""

from typing import NamedTuple

import triton
import triton.language as tl

from .pdl import pdl_wait
from .quantize import Scaling, quantize_part
from .rows import Rows
from .slots import Slots, expert_of


class SortedRouting(NamedTuple):
    """Gives each slot a row, so that an expert's rows lie together. Skipped slots have none, and nothing is padded.

    With 3 experts, topk_ids = [[2, 0], [-1, 2]] has the slots 0 to 3, and slot 2 is skipped:

        slot_of_row    = [1, 0, 3, undefined]
        expert_offsets = [0, 1, 1, 3]          expert 0 has row 0, expert 1 none, and expert 2 rows 1 and 2
        row_of_slot    = [1, 0, -1, 2]
    """

    slot_of_row: tl.tensor
    expert_offsets: tl.tensor
    row_of_slot: tl.tensor | None
    EXPERTS: tl.constexpr
    EXPERTS_PADDED: tl.constexpr  # to a power of two


@triton.jit(do_not_specialize=["tokens"])
def sort_and_quantize(
    slots: Slots,
    routing: SortedRouting,
    hidden: tl.tensor,
    quantized: Rows,
    tokens: int,
    scaling: Scaling,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Sorts with a program for each expert. Any further programs quantize `hidden`, which hides the sort's latency."""
    tl.static_assert(slots.ids.dtype.element_ty.is_int_signed(), "a negative id must be able to skip its slot")
    pdl_wait(USE_PDL)
    program = tl.program_id(0)
    if program < routing.EXPERTS:
        _collect(slots, routing, program, tokens * slots.per_token, BLOCK)
    elif quantized.scales is not None:
        quantize_part(hidden, quantized, tokens, program - routing.EXPERTS, scaling, None, False)


@triton.jit
def _collect(slots: Slots, routing: SortedRouting, expert: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Collects one expert's slots. Reading every id twice is cheap, and needs no atomics and no zeroed memory."""
    earlier = tl.zeros([BLOCK], tl.int32)
    for start in range(0, count, BLOCK):
        slot = start + tl.arange(0, BLOCK)
        other = expert_of(slots, slot, slot < count)
        earlier += ((other >= 0) & (other < expert)).to(tl.int32)
        if routing.row_of_slot is not None:
            if expert == 0:
                tl.store(routing.row_of_slot + slot, -1, mask=(slot < count) & (other < 0))
    row = tl.sum(earlier)
    tl.store(routing.expert_offsets + expert, row)

    for start in range(0, count, BLOCK):
        slot = start + tl.arange(0, BLOCK)
        mine = (expert_of(slots, slot, slot < count) == expert).to(tl.int32)
        rows = row + tl.cumsum(mine) - 1
        tl.store(routing.slot_of_row + rows, slot, mask=mine == 1)
        if routing.row_of_slot is not None:
            tl.store(routing.row_of_slot + slot, rows, mask=mine == 1)
        row += tl.sum(mine)
    tl.store(routing.expert_offsets + routing.EXPERTS, row, mask=expert == routing.EXPERTS - 1)


@triton.jit
def problem_sizes(
    offsets: tl.tensor,
    out: tl.tensor,
    outputs: int,
    inputs: int,
    EXPERTS: tl.constexpr,
    SWAP: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Writes each expert's (M, N, K)."""
    tl.static_assert(out.dtype.element_ty == tl.int32, "grouped GEMMs take their sizes as int32")
    pdl_wait(USE_PDL)
    experts = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    exists = experts < EXPERTS
    starts = offsets + experts
    rows = tl.load(starts + 1, mask=exists) - tl.load(starts, mask=exists)
    tl.store(out + 3 * experts + (1 if SWAP else 0), rows, mask=exists)
    tl.store(out + 3 * experts + (0 if SWAP else 1), outputs, mask=exists)
    tl.store(out + 3 * experts + 2, inputs, mask=exists)
