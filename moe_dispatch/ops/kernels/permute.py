"""Puts rows and their scales into the experts' order."""

import triton
import triton.language as tl

from .pdl import pdl_wait
from .rows import within
from .sort import SortedRouting


@triton.jit
def permute_rows(
    source: tl.tensor,
    out: tl.tensor,
    routing: SortedRouting,
    slots_per_source: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Copies to each sorted row the source row of its slot. Rows past the last expert's are not written."""
    tl.static_assert(source.dtype == out.dtype, "rows are copied, not converted")
    pdl_wait(USE_PDL)
    row = tl.program_id(0)
    if row < tl.load(routing.expert_offsets + routing.EXPERTS):
        source += (tl.load(routing.slot_of_row + row) // slots_per_source).to(tl.int64) * WIDTH
        out += row.to(tl.int64) * WIDTH
        for start in range(0, WIDTH, BLOCK):
            columns, inside = start + tl.arange(0, BLOCK), within(start, BLOCK, WIDTH)
            tl.store(out + columns, tl.load(source + columns, mask=inside), mask=inside)


@triton.jit
def transpose_scales(
    scales: tl.tensor,
    out: tl.tensor,
    routing: SortedRouting,
    GROUPS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Turns each expert's [rows, GROUPS] scales into [GROUPS, rows], in the same stretch of memory."""
    tl.static_assert(scales.dtype == out.dtype, "scales are moved, not converted")
    pdl_wait(USE_PDL)
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    live = rows < tl.load(routing.expert_offsets + routing.EXPERTS)
    start, end = _offsets_around(routing, rows)
    for first in range(0, GROUPS, BLOCK_GROUPS):
        groups = (first + tl.arange(0, BLOCK_GROUPS))[None, :]
        mask = live[:, None] & (groups < GROUPS)
        values = tl.load(scales + rows[:, None] * GROUPS + groups, mask=mask)
        tl.store(out + (start * GROUPS + rows - start)[:, None] + groups * (end - start)[:, None], values, mask=mask)


@triton.jit
def _offsets_around(routing: SortedRouting, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns where the expert of each row starts and ends."""
    AT_ONCE: tl.constexpr = min(routing.EXPERTS_PADDED, 512)
    start, end = tl.zeros_like(rows), tl.full(rows.shape, 2**31 - 1, tl.int32)
    for first in range(0, routing.EXPERTS, AT_ONCE):
        ends = tl.load(routing.expert_offsets + tl.minimum(first + 1 + tl.arange(0, AT_ONCE), routing.EXPERTS))[None, :]
        start = tl.maximum(start, tl.max(tl.where(ends <= rows[:, None], ends, 0), axis=1))
        end = tl.minimum(end, tl.min(tl.where(ends > rows[:, None], ends, 2**31 - 1), axis=1))
    return start, end
