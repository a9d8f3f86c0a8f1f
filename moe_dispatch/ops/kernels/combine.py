"""Computes the weighted sum over each token's slots."""

import triton
import triton.language as tl

from .pdl import pdl_wait
from .rows import within
from .slots import Slots, expert_of, output_weight


@triton.jit
def combine(
    rows: tl.tensor,
    row_of_slot: tl.tensor | None,
    out: tl.tensor,
    slots: Slots,
    terms: int,
    H: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Sums `terms` consecutive weighted slots into each row of `out`, in fp32 and a fixed order."""
    tl.static_assert(rows.dtype.element_ty.primitive_bitwidth >= 16, "the rows come without scales")
    pdl_wait(USE_PDL)
    out_row, h = tl.program_id(0) // tl.cdiv(H, BLOCK_H), tl.program_id(0) % tl.cdiv(H, BLOCK_H) * BLOCK_H
    columns, inside = h + tl.arange(0, BLOCK_H), within(h, BLOCK_H, H)
    total = tl.zeros([BLOCK_H], tl.float32)
    for start in range(0, terms, BLOCK_SLOTS):
        term = start + tl.arange(0, BLOCK_SLOTS)
        slot = out_row * terms + term
        if row_of_slot is not None:
            row = tl.load(row_of_slot + slot, mask=term < terms, other=-1)
        else:
            row = tl.where(expert_of(slots, slot, term < terms) >= 0, slot, -1)
        # Nothing wrote a skipped slot's row, and its weight may be NaN: both are selected away.
        live = row >= 0
        weight = tl.where(live, output_weight(slots, slot, term < terms), 0.0)
        pointers = rows + row.to(tl.int64)[:, None] * H + columns[None, :]
        values = tl.load(pointers, mask=live[:, None] & inside[None, :], other=0.0)
        total += tl.sum(values.to(tl.float32) * weight[:, None], axis=0)
    tl.store(out + out_row.to(tl.int64) * H + columns, total, mask=inside)
