"""Runs the two grouped GEMMs, over rows sorted by expert."""

import triton
import triton.language as tl

from moe_dispatch.ops.kernels.activation import Activation, activate, activate_gated
from moe_dispatch.ops.kernels.pdl import pdl_wait
from moe_dispatch.ops.kernels.quantize import quantize_groups
from moe_dispatch.ops.kernels.rows import GROUP, Rows
from moe_dispatch.ops.kernels.slots import Slots, input_weight
from moe_dispatch.ops.kernels.sort import SortedRouting

from .matmul import add_low_rank, multiply
from .operands import LowRank, Operand, load_bias
from .schedule import RowBlock, Tile, find_corner, find_expert, find_tile, row_block, store_rows


@triton.jit
def grouped_gate_up(
    hidden: Rows,
    up: Operand,
    up_tma: tl.tensor_descriptor | None,
    gate: Operand | None,
    gate_tma: tl.tensor_descriptor | None,
    up_update: LowRank | None,
    gate_update: LowRank | None,
    out: Rows,
    kept: tl.tensor | None,
    slots: Slots,
    routing: SortedRouting,
    form: Activation,
    tiles: tl.tuple,
    USE_PDL: tl.constexpr,
) -> None:
    """Gathers each row's token, projects it and activates it; `out` is [rows, I], quantized if it has scales.

    `kept` gets what the activation takes, in the slots' order. Without data in `out`, that is all.
    A second tile, half as tall as the first, takes an expert's last rows if they fit.
    """
    tl.static_assert(tiles[0].SPAN == 1, "a program does one tile")
    tl.static_assert(out.scales is None or tiles[0].N == GROUP, "to be quantized, a tile must be one scale group wide")
    pdl_wait(USE_PDL)
    COLUMNS: tl.constexpr = (up.N + tiles[0].N - 1) // tiles[0].N
    expert, program = find_expert(routing, tiles[0].M, COLUMNS)
    if expert >= routing.EXPERTS:
        return
    first, end, column = find_corner(routing, expert, program, tiles[0], COLUMNS)
    for halved in tl.static_range(len(tiles)):
        if len(tiles) == 1 or (end - first <= tiles[0].M // 2) == halved:
            block = row_block(routing, expert, first, end, tiles[halved].M)
            _gate_up_tile(
                hidden, up, up_tma, gate, gate_tma, up_update, gate_update, out, kept, slots, form,
                block, column, tiles[halved],
            )  # fmt: skip


@triton.jit
def _gate_up_tile(
    hidden: Rows,
    up: Operand,
    up_tma: tl.tensor_descriptor | None,
    gate: Operand | None,
    gate_tma: tl.tensor_descriptor | None,
    up_update: LowRank | None,
    gate_update: LowRank | None,
    out: Rows,
    kept: tl.tensor | None,
    slots: Slots,
    form: Activation,
    block: RowBlock,
    column: tl.tensor,
    tile: Tile,
) -> None:
    expert, token, n = block.expert, block.slots // slots.per_token, column * tile.N
    ups, gates = multiply(hidden, None, block, token, up, up_tma, gate, gate_tma, n, tile, form.GATED)
    if up_update is not None:
        ups = add_low_rank(ups, up_update, block, n, up.N, tile.SWAP)
    if gate_update is not None:
        gates = add_low_rank(gates, gate_update, block, n, up.N, tile.SWAP)
    if slots.WEIGHT_ON_INPUT:
        weight = input_weight(slots, block.slots, block.live)[:, None]
        ups, gates = ups * weight, gates * weight
    ups = _add_bias(ups, up, expert, n, tile)
    if not form.GATED:
        if kept is not None:
            store_rows(kept, up.N, ups, block.slots, block.live, n, up.N)
        result = activate(ups, form)
    else:
        gates = _add_bias(gates, gate, expert, n, tile)
        if kept is not None:
            store_rows(kept, 2 * up.N, gates, block.slots, block.live, n, up.N)
            store_rows(kept + up.N, 2 * up.N, ups, block.slots, block.live, n, up.N)
        result = activate_gated(gates, ups, form)

    if out.scales is not None:
        # Columns past the edge hold activate(0) = 0.
        result, scales = quantize_groups(result, out.data.dtype.element_ty)
        tl.store(out.scales + block.rows * tl.cdiv(up.N, tile.N) + column, scales, mask=block.live)
    if out.data is not None:
        store_rows(out.data, up.N, result, block.rows, block.live, n, up.N)


@triton.jit
def grouped_down(
    activated: Rows,
    activated_tma: tl.tensor_descriptor | None,
    down: Operand,
    down_tma: tl.tensor_descriptor | None,
    update: LowRank | None,
    out: tl.tensor,
    routing: SortedRouting,
    tile: Tile,
    USE_PDL: tl.constexpr,
) -> None:
    """Projects each row back, and writes it unweighted to its slot in `out` [slots, H]."""
    tl.static_assert(out.dtype.element_ty.primitive_bitwidth >= 16, "the rows are stored without scales")
    pdl_wait(USE_PDL)
    WIDTH: tl.constexpr = tile.SPAN * tile.N
    COLUMNS: tl.constexpr = (down.N + WIDTH - 1) // WIDTH
    expert, program = find_expert(routing, tile.M, COLUMNS)
    if expert >= routing.EXPERTS:
        return
    block, column = find_tile(routing, expert, program, tile, COLUMNS)

    # Narrow experts have few steps along K. Flattened, the next tile loads while this one is stored.
    if tile.SPAN == 1:
        stop = column * WIDTH + WIDTH
    else:
        stop = tl.minimum(column * WIDTH + WIDTH, down.N)
    for n in tl.range(
        column * WIDTH, stop, tile.N, flatten=tile.SPAN > 1, num_stages=tile.STAGES if tile.SPAN > 1 else 1
    ):
        result, _ = multiply(activated, activated_tma, block, block.rows, down, down_tma, None, None, n, tile, False)
        if update is not None:
            result = add_low_rank(result, update, block, n, down.N, tile.SWAP)
        store_rows(out, down.N, _add_bias(result, down, expert, n, tile), block.slots, block.live, n, down.N)


@triton.jit
def _add_bias(result: tl.tensor, w: Operand, expert: tl.tensor, n: tl.tensor, tile: Tile) -> tl.tensor:
    if w.bias is not None:
        result += load_bias(w, expert, n, tile.N, True)[None, :]
    return result
