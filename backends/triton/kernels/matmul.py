"""The main loop of both grouped GEMMs: some rows of activations times a tile of one expert's weights."""

from typing import NamedTuple

import triton
import triton.language as tl

from moe_dispatch.ops.kernels.rows import GROUP, Rows, within

from .decode import decode
from .operands import Operand, by_runs, load_global_scale, load_grid, load_weights


class Tile(NamedTuple):
    M: tl.constexpr
    N: tl.constexpr  # of each weight that it multiplies
    K: tl.constexpr
    RUN: tl.constexpr  # columns of a step that are sure to share a scale
    GROUP_M: tl.constexpr
    SPAN: tl.constexpr  # tiles along N that one program does
    STAGES: tl.constexpr
    SWAP: tl.constexpr  # weights as the left operand: wgmma needs 64 rows there, but only 8 on the right
    DRAIN: tl.constexpr  # each step waits for its products
    IN_TURN: tl.constexpr  # a's product is added before b's begins, so that they need not both be in registers


@triton.jit
def multiply(
    x: Rows,
    x_tma: tl.tensor_descriptor | None,
    first_row: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    a: Operand,
    a_tma: tl.tensor_descriptor | None,
    b: Operand | None,
    b_tma: tl.tensor_descriptor | None,
    expert: tl.tensor,
    n: tl.tensor,
    tile: Tile,
    WITH_B: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns x[rows] times the transposes of a and b, from their row n, as two fp32 tiles of [M, N].

    With `x_tma` the rows are consecutive from `first_row`. Rows that are not live give anything.
    """
    tl.static_assert(a.SCALE_K >= a.K or a.SCALE_K % tile.RUN == 0, "the columns of a run must share a scale")
    if x.scales is not None:
        tl.static_assert(GROUP % tile.K == 0 and tile.RUN == tile.K, "a step of 8-bit products must have one scale")
    x_rows = x.data + rows.to(tl.int64)[:, None] * a.K + tl.arange(0, tile.K)[None, :]
    if tile.SWAP:
        sum_a = tl.zeros([tile.N, tile.M], tl.float32)
    else:
        sum_a = tl.zeros([tile.M, tile.N], tl.float32)
    sum_b = sum_a

    # Naming the stages here pipelines the scales too, not only what feeds the dot.
    for k in tl.range(0, a.K, tile.K, num_stages=tile.STAGES):
        if x_tma is None:
            x_tile = tl.load(x_rows + k, mask=live[:, None] & within(k, tile.K, a.K)[None, :], other=0.0)
        else:
            x_tile = x_tma.load([first_row, k])
        if x.scales is None:
            x_scales = 1.0
        else:
            x_scales = tl.load(x.scales + rows * tl.cdiv(a.K, GROUP) + k // GROUP, mask=live, other=0.0)
        a_tile = _load_operand(a, a_tma, expert, n, k, tile)
        if WITH_B:
            b_tile = _load_operand(b, b_tma, expert, n, k, tile)
        sum_a = _accumulate(sum_a, x_tile, x_scales, a, a_tile, expert, n, k, tile)
        if tile.IN_TURN:
            sum_a = tl.inline_asm_elementwise("", "=f,0", [sum_a], tl.float32, is_pure=False, pack=1)
        if WITH_B:
            sum_b = _accumulate(sum_b, x_tile, x_scales, b, b_tile, expert, n, k, tile)
        if tile.DRAIN:
            tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0;", "=r", [], tl.int32, is_pure=False, pack=1)

    sum_a = _scale_sums(sum_a, a, expert, n, tile)
    if WITH_B:
        sum_b = _scale_sums(sum_b, b, expert, n, tile)
    if tile.SWAP:
        return sum_a.T, sum_b.T
    else:
        return sum_a, sum_b


@triton.jit
def _load_operand(
    w: Operand, w_tma: tl.tensor_descriptor | None, expert: tl.tensor, n: tl.tensor, k: tl.tensor, tile: Tile
) -> tl.tensor:
    if w_tma is None:
        return load_weights(w, expert, n, k, tile.N, tl.arange(0, tile.K // w.PER_ITEM), True)
    else:
        return w_tma.load([expert, n, k // w.PER_ITEM]).reshape(tile.N, tile.K // w.PER_ITEM)


@triton.jit
def _accumulate(
    total: tl.tensor,
    x_tile: tl.tensor,
    x_scales: tl.tensor,
    w: Operand,
    w_tile: tl.tensor,
    expert: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    tile: Tile,
) -> tl.tensor:
    RUNS: tl.constexpr = tile.K // tile.RUN
    weights = decode(w_tile, w.ELEMENT, x_tile.dtype)
    if w.zero_points is not None:
        zero_points = load_grid(w.zero_points, w, expert, n, k, tile.N, RUNS, tile.RUN, True)
        weights -= by_runs(weights, zero_points.to(weights.dtype))
    if w.scales is None or (w.ROW_SCALED and x_tile.dtype.primitive_bitwidth > 8):
        return _product(x_tile, weights, total, tile)
    else:
        scales = 1.0 if w.ROW_SCALED else load_grid(w.scales, w, expert, n, k, tile.N, RUNS, tile.RUN, True)
        if RUNS > 1 or w.PER_ITEM > 1:
            return _product(x_tile, _scaled(weights, scales, w), total, tile)
        else:
            scales = tl.cast(scales, tl.float32) * tl.broadcast_to(x_scales, tile.M)[None, :]
            if not tile.SWAP:
                scales = scales.T
            # Each step starts from zero: Hopper sums fp8 products with fewer bits than fp32 has.
            return total + _product(x_tile, weights, None, tile).to(tl.float32) * scales


@triton.jit
def _scale_sums(total: tl.tensor, w: Operand, expert: tl.tensor, n: tl.tensor, tile: Tile) -> tl.tensor:
    """Applies the scales that span whole rows. Inside the loop they would take a register for each sum."""
    if w.ROW_SCALED:
        scales = decode(load_grid(w.scales, w, expert, n, 0, tile.N, 1, 1, True), w.SCALE, tl.float32)
        scales = tl.broadcast_to(scales, tile.N, 1)
        total *= scales if tile.SWAP else scales.T
    return total * load_global_scale(w, expert, True)


@triton.jit
def _scaled(weights: tl.tensor, scales: tl.tensor, w: Operand) -> tl.tensor:
    """Rounded once, to the activations' dtype."""
    if scales.dtype == weights.dtype or w.SCALE == "e4m3" or (w.SCALE == "e8m0" and weights.dtype == tl.bfloat16):
        return weights * by_runs(weights, decode(scales, w.SCALE, weights.dtype))
    else:
        return (weights.to(tl.float32) * by_runs(weights, decode(scales, w.SCALE, tl.float32))).to(weights.dtype)


@triton.jit
def _product(x_tile: tl.tensor, weights: tl.tensor, total: tl.tensor | None, tile: Tile) -> tl.tensor:
    SUMS: tl.constexpr = tl.int32 if x_tile.dtype == tl.int8 else tl.float32
    if tile.SWAP:
        return tl.dot(weights, x_tile.T, total, input_precision="ieee", out_dtype=SUMS)
    else:
        return tl.dot(x_tile, weights.T, total, input_precision="ieee", out_dtype=SUMS)
