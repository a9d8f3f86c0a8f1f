"""Runs the grouped GEMMs of the backward pass, over rows sorted by expert.

Where weights are multiplied, a tile is still N of their rows by K of their columns. So it steps along N.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from moe_dispatch.ops.kernels.activation import Activation, activate, activate_gated, slope, slopes_gated
from moe_dispatch.ops.kernels.pdl import pdl_wait
from moe_dispatch.ops.kernels.rows import within
from moe_dispatch.ops.kernels.slots import Slots, output_weight
from moe_dispatch.ops.kernels.sort import SortedRouting

from .matmul import add_low_rank, multiply_back
from .operands import LowRank, Operand, Strided
from .schedule import Indexed, RowBlock, Tile, find_expert, find_tile, rows_of, store_rows


class Activated(NamedTuple):
    """Holds what the step back through the activation reads and writes. Each result may be None."""

    kept: tl.tensor  # [slots, rows of w13], in the slots' order
    d_kept: tl.tensor | None  # the same, in the sorted order
    weighted: tl.tensor | None  # [slots, I] in the sorted order: the activation's result, times the slot's weight
    d_weights: tl.tensor | None  # fp32 [slots, tiles along I], whose rows sum to the weights' gradients


@triton.jit
def grouped_back_down(
    d_out: Indexed,
    down: Operand,
    down_tma: tl.tensor_descriptor | None,
    update: LowRank | None,
    to: Activated,
    slots: Slots,
    routing: SortedRouting,
    form: Activation,
    tile: Tile,
    USE_PDL: tl.constexpr,
) -> None:
    """Takes each slot's gradient back through the down projection and the activation.

    A routing weight's gradient is taken here, between the two, so that no row as wide as H has to be kept.
    """
    pdl_wait(USE_PDL)
    COLUMNS: tl.constexpr = (down.K + tile.K - 1) // tile.K
    expert, program = find_expert(routing, tile.M, COLUMNS)
    if expert >= routing.EXPERTS:
        return
    block, column = find_tile(routing, expert, program, tile, COLUMNS)
    k = column * tile.K

    total = multiply_back(tl.zeros([tile.M, tile.K], tl.float32), d_out, None, 0, block, down, down_tma, k, tile)
    if update is not None:
        total = add_low_rank(total, update, block, k, down.K, tile.SWAP)
    weight = output_weight(slots, block.slots, block.live)[:, None]
    sums = _back_in_pieces(total.to(to.kept.dtype.element_ty), weight, to, block, k, down.K, form, tile.SPAN)
    if to.d_weights is not None:
        tl.store(to.d_weights + block.slots.to(tl.int64) * COLUMNS + column, sums, mask=block.live)


@triton.jit
def _back_in_pieces(
    total: tl.tensor,
    weight: tl.tensor,
    to: Activated,
    block: RowBlock,
    k: tl.tensor,
    WIDTH: tl.constexpr,
    form: Activation,
    PIECES: tl.constexpr,
) -> tl.tensor:
    """Takes the columns a piece at a time: beside all the sums, registers have no room for gate and up."""
    if PIECES == 1:
        return _back_through_activation(total, weight, to, block, k, WIDTH, form)
    else:
        HALF: tl.constexpr = total.shape[1] // 2
        left, right = total.reshape(total.shape[0], 2, HALF).permute(0, 2, 1).split()
        sums = _back_in_pieces(left, weight, to, block, k, WIDTH, form, PIECES // 2)
        return sums + _back_in_pieces(right, weight, to, block, k + HALF, WIDTH, form, PIECES // 2)


@triton.jit
def _back_through_activation(
    total: tl.tensor,
    weight: tl.tensor,
    to: Activated,
    block: RowBlock,
    k: tl.tensor,
    WIDTH: tl.constexpr,
    form: Activation,
) -> tl.tensor:
    """Stores the results for some columns, and returns their part of each routing weight's gradient."""
    total = total.to(tl.float32)
    BLOCK: tl.constexpr = total.shape[1]
    STRIDE: tl.constexpr = 2 * WIDTH if form.GATED else WIDTH
    kept = (
        to.kept + block.slots.to(tl.int64)[:, None] * STRIDE + (tl.multiple_of(k, BLOCK) + tl.arange(0, BLOCK))[None, :]
    )
    live = block.live & (k < WIDTH)  # A whole piece may lie past the edge.
    mask = live[:, None] & within(k, BLOCK, WIDTH)[None, :]
    up = tl.load(kept + (STRIDE - WIDTH), mask=mask, other=0.0).to(tl.float32)
    if form.GATED:
        gate = tl.load(kept, mask=mask, other=0.0).to(tl.float32)
        activated = activate_gated(gate, up, form)
        by_gate, by_up = slopes_gated(gate, up, form)
    else:
        activated, by_up = activate(up, form), slope(up, form)

    if to.d_kept is not None:
        if form.GATED:
            store_rows(to.d_kept, STRIDE, total * weight * by_gate, block.rows, live, k, WIDTH)
        store_rows(to.d_kept + (STRIDE - WIDTH), STRIDE, total * weight * by_up, block.rows, live, k, WIDTH)
    if to.weighted is not None:
        store_rows(to.weighted, WIDTH, activated * weight, block.rows, live, k, WIDTH)
    return tl.sum(total * activated, axis=1)  # Columns past the edge hold activate(0) = 0.


@triton.jit
def grouped_back(
    x: Indexed,
    a_rows_tma: tl.tensor_descriptor | None,
    a: Operand,
    a_tma: tl.tensor_descriptor | None,
    b_rows_tma: tl.tensor_descriptor | None,
    b: Operand | None,
    b_tma: tl.tensor_descriptor | None,
    update: LowRank | None,
    out: Indexed,
    routing: SortedRouting,
    tile: Tile,
    USE_PDL: tl.constexpr,
) -> None:
    """Multiplies each row by its expert's matrix, untransposed. If x is wider than a is tall, b lies below a."""
    pdl_wait(USE_PDL)
    COLUMNS: tl.constexpr = (a.K + tile.K - 1) // tile.K
    expert, program = find_expert(routing, tile.M, COLUMNS)
    if expert >= routing.EXPERTS:
        return
    block, column = find_tile(routing, expert, program, tile, COLUMNS)
    k = column * tile.K

    total = multiply_back(tl.zeros([tile.M, tile.K], tl.float32), x, a_rows_tma, 0, block, a, a_tma, k, tile)
    if x.WIDTH > a.N:
        total = multiply_back(total, x, b_rows_tma, a.N, block, b, b_tma, k, tile)
    if update is not None:
        total = add_low_rank(total, update, block, k, a.K, tile.SWAP)
    store_rows(out.start, out.STRIDE, total, rows_of(out, block.rows, block.slots), block.live, k, a.K)


@triton.jit
def grouped_outer(
    left: Indexed, right: Indexed, out: Strided, routing: SortedRouting, tile: Tile, USE_PDL: tl.constexpr
) -> None:
    """Sums the outer products of each expert's rows, in their order, into `out` [experts, left's width, right's].

    A program takes all of an expert's rows, M at a time, so nothing is added atomically, and idle experts get zeros.
    """
    pdl_wait(USE_PDL)
    DOWN: tl.constexpr = (left.WIDTH + tile.N - 1) // tile.N
    ACROSS: tl.constexpr = (right.WIDTH + tile.K - 1) // tile.K
    expert, program = tl.program_id(0) // (DOWN * ACROSS), tl.program_id(0) % (DOWN * ACROSS)
    top, place = program // (tile.GROUP_M * ACROSS) * tile.GROUP_M, program % (tile.GROUP_M * ACROSS)
    height = tl.minimum(DOWN - top, tile.GROUP_M)
    n, k = (top + place % height) * tile.N, place // height * tile.K
    start, end = tl.load(routing.expert_offsets + expert), tl.load(routing.expert_offsets + expert + 1)

    total = tl.zeros([tile.N, tile.K], tl.float32)
    # Slots are loaded a step ahead. Triton would otherwise give half of the stages to them.
    slots = _slots_from(routing, start, end, tile)
    for first in tl.range(start, end, tile.M, num_stages=tile.STAGES):
        rows = first + tl.arange(0, tile.M)
        left_tile = _load_rows(left, rows, slots, rows < end, n, tile.N)
        right_tile = _load_rows(right, rows, slots, rows < end, k, tile.K)
        slots = _slots_from(routing, first + tile.M, end, tile)
        total = tl.dot(left_tile.T, right_tile, total, input_precision="ieee")

    to_rows, to_columns = n + tl.arange(0, tile.N), tl.multiple_of(k, tile.K) + tl.arange(0, tile.K)
    pointers = out.start + expert.to(tl.int64) * out.EXPERT + to_rows.to(tl.int64)[:, None] * out.ROW
    mask = within(n, tile.N, left.WIDTH)[:, None] & within(k, tile.K, right.WIDTH)[None, :]
    tl.store(pointers + to_columns[None, :] * out.COLUMN, total.to(out.start.dtype.element_ty), mask=mask)


@triton.jit
def _slots_from(routing: SortedRouting, first: tl.tensor, end: tl.tensor, tile: Tile) -> tl.tensor:
    rows = first + tl.arange(0, tile.M)
    return tl.load(routing.slot_of_row + rows, mask=rows < end, other=0)


@triton.jit
def _load_rows(
    x: Indexed, rows: tl.tensor, slots: tl.tensor, live: tl.tensor, first: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    columns = tl.multiple_of(first, BLOCK) + tl.arange(0, BLOCK)
    pointers = x.start + rows_of(x, rows, slots).to(tl.int64)[:, None] * x.STRIDE + columns[None, :]
    return tl.load(pointers, mask=live[:, None] & within(first, BLOCK, x.WIDTH)[None, :], other=0.0)
