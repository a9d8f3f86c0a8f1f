"""Multiplies some rows of activations by a tile of one expert's weights. These are the grouped GEMMs' main loops."""

import triton
import triton.language as tl

from moe_dispatch.ops.kernels.rows import GROUP, Rows, within

from .decode import decode, nibble_bits
from .operands import Corner, LowRank, Operand, by_runs, load_global_scale, load_grid, load_items
from .schedule import Indexed, RowBlock, Tile, rows_of

GAIN = tl.constexpr(2.0**48)  # Weights that FOLD stay this much too small, so that scales below 2^42 fit in bf16.


@triton.jit
def multiply(
    x: Rows,
    x_tma: tl.tensor_descriptor | None,
    block: RowBlock,
    rows: tl.tensor,
    a: Operand,
    a_tma: tl.tensor_descriptor | None,
    b: Operand | None,
    b_tma: tl.tensor_descriptor | None,
    n: tl.tensor,
    tile: Tile,
    WITH_B: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns x[rows] times the transposes of the block's a and b, from their row n, as two fp32 tiles of [M, N].

    With `x_tma` the rows must be the block's own. Rows that are not live give anything.
    """
    tl.static_assert(a.SCALE_K >= a.K or a.SCALE_K % tile.RUN == 0, "the columns of a run must share a scale")
    tl.static_assert(tile.M >= 16 and tile.N >= 16 and tile.K >= 32, "tensor cores take no smaller tile")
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
            x_tile = tl.load(x_rows + k, mask=block.live[:, None] & within(k, tile.K, a.K)[None, :], other=0.0)
        else:
            x_tile = x_tma.load([block.first, k])
        if x.scales is None:
            x_scales = 1.0
        else:
            x_scales = tl.load(x.scales + rows * tl.cdiv(a.K, GROUP) + k // GROUP, mask=block.live, other=0.0)
        at = Corner(block.expert, n, k)
        a_tile = _load_operand(a, a_tma, at, tile)
        if WITH_B:
            b_tile = _load_operand(b, b_tma, at, tile)
        sum_a = _accumulate(sum_a, x_tile, x_scales, a, a_tile, at, tile)
        if tile.IN_TURN:
            sum_a = tl.inline_asm_elementwise("", "=f,0", [sum_a], tl.float32, is_pure=False, pack=1)
        if WITH_B:
            sum_b = _accumulate(sum_b, x_tile, x_scales, b, b_tile, at, tile)
        if tile.DRAIN:
            _drain()

    sum_a = _scale_sums(sum_a, a, Corner(block.expert, n, 0), tile, x.data.dtype.element_ty)
    if WITH_B:
        sum_b = _scale_sums(sum_b, b, Corner(block.expert, n, 0), tile, x.data.dtype.element_ty)
    if tile.SWAP:
        return sum_a.T, sum_b.T
    else:
        return sum_a, sum_b


@triton.jit
def multiply_back(
    total: tl.tensor,
    x: Indexed,
    x_tma: tl.tensor_descriptor | None,
    FIRST: tl.constexpr,
    block: RowBlock,
    w: Operand,
    w_tma: tl.tensor_descriptor | None,
    k: tl.tensor,
    tile: Tile,
) -> tl.tensor:
    """Adds to fp32 [M, K] the block's rows of x, from their column FIRST, times the columns of its w from k.

    `x_tma` holds only those columns. Scales vary along this sum, so each multiplies its weights.
    """
    dtype: tl.constexpr = x.start.dtype.element_ty
    SHRINK: tl.constexpr = GAIN if w.FOLDS and dtype == tl.bfloat16 else 1.0
    x_rows = x.start + FIRST + rows_of(x, block.rows, block.slots).to(tl.int64)[:, None] * x.STRIDE
    whole = load_global_scale(w, block.expert, True)
    total = (total.T if tile.SWAP else total) * (1 / SHRINK)
    for n in tl.range(0, w.N, tile.N, num_stages=tile.STAGES):
        if x_tma is None:
            mask = block.live[:, None] & within(n, tile.N, w.N)[None, :]
            x_tile = tl.load(x_rows + n + tl.arange(0, tile.N)[None, :], mask=mask, other=0.0)
        else:
            x_tile = x_tma.load([block.first, n])
        at = Corner(block.expert, n, k)
        stored = _load_operand(w, w_tma, at, tile)
        weights = _decoded(w, stored, at, tile, dtype)
        if w.scales is not None:
            scales = load_grid(w.scales, w, at, tile.N, tile.K // tile.RUN, tile.RUN, True)
            if w.global_scales is not None:  # The total may hold another matrix's sums, so it can't be scaled.
                scales = decode(scales, w.SCALE, tl.float32) * whole
            weights = _scaled(stored, weights, scales, w)
        total = _product(x_tile, weights.T, total, tile)
        if tile.DRAIN:
            _drain()
    return (total.T if tile.SWAP else total) * SHRINK


@triton.jit
def add_low_rank(
    total: tl.tensor, term: LowRank, block: RowBlock, first: tl.tensor, OUTPUTS: tl.constexpr, SWAP: tl.constexpr
) -> tl.tensor:
    """Adds the term to the block's sums, which begin at the output `first`. SWAP is the main loop's."""
    BLOCK: tl.constexpr = total.shape[1]
    outputs, factor = tl.multiple_of(first, BLOCK) + tl.arange(0, BLOCK), term.factor
    factors = factor.start + block.expert.to(tl.int64) * factor.EXPERT + outputs[:, None] * factor.ROW
    total = total.T if SWAP else total
    # Rows of 128 bytes keep the widest swizzle. After the main loop, ptxas 12.8 miscompiles the descriptors of an
    # operand with a narrower one, unless at most two wgmmas read it.
    STEP: tl.constexpr = 16 if term.RANK <= 16 and total.shape[0] <= 128 else 128 // term.rows.dtype.element_ty.itemsize
    for start in tl.range(0, term.RANK, STEP, num_stages=1):
        ranks, inside = (start + tl.arange(0, STEP))[None, :], within(start, STEP, term.RANK)[None, :]
        x = tl.load(term.rows + block.rows.to(tl.int64)[:, None] * term.RANK + ranks, block.live[:, None] & inside, 0.0)
        w = tl.load(factors + ranks * factor.COLUMN, within(first, BLOCK, OUTPUTS)[:, None] & inside, 0.0)
        if SWAP:
            total = tl.dot(w, x.T, total, input_precision="ieee")
        else:
            total = tl.dot(x, w.T, total, input_precision="ieee")
    return total.T if SWAP else total


@triton.jit
def _drain() -> None:
    tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0;", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def _load_operand(w: Operand, w_tma: tl.tensor_descriptor | None, at: Corner, tile: Tile) -> tl.tensor:
    if w_tma is None:
        return load_items(w.data, w.PER_ITEM, w, at, tile.N, tl.arange(0, tile.K // w.PER_ITEM), True)
    else:
        return w_tma.load([at.expert, at.n, at.k // w.PER_ITEM]).reshape(tile.N, tile.K // w.PER_ITEM)


@triton.jit
def _decoded(w: Operand, stored: tl.tensor, at: Corner, tile: Tile, dtype: tl.constexpr) -> tl.tensor:
    RUNS: tl.constexpr = tile.K // tile.RUN
    beside = 0.0 if w.zero_points is None else load_grid(w.zero_points, w, at, tile.N, RUNS, tile.RUN, True)
    if w.exponents is not None:
        beside = load_items(w.exponents, 2, w, at, tile.N, tl.arange(0, tile.K // 2), True)
    return decode(stored, w.ELEMENT, dtype, beside)


@triton.jit
def _accumulate(
    total: tl.tensor, x_tile: tl.tensor, x_scales: tl.tensor, w: Operand, w_tile: tl.tensor, at: Corner, tile: Tile
) -> tl.tensor:
    RUNS: tl.constexpr = tile.K // tile.RUN
    weights = _decoded(w, w_tile, at, tile, x_tile.dtype)
    if w.scales is None or (w.ROW_SCALED and x_tile.dtype.primitive_bitwidth > 8):
        return _product(x_tile, weights, total, tile)
    else:
        scales = 1.0 if w.ROW_SCALED else load_grid(w.scales, w, at, tile.N, RUNS, tile.RUN, True)
        if RUNS > 1:
            return _product(x_tile, _scaled(w_tile, weights, scales, w), total, tile)
        else:
            scales = tl.cast(scales, tl.float32) * tl.broadcast_to(x_scales, tile.M)[None, :]
            if not tile.SWAP:
                scales = scales.T
            # Each step starts from zero: Hopper sums fp8 products with fewer bits than fp32 has.
            return total + _product(x_tile, weights, None, tile).to(tl.float32) * scales


@triton.jit
def _scale_sums(total: tl.tensor, w: Operand, at: Corner, tile: Tile, dtype: tl.constexpr) -> tl.tensor:
    """Applies the scales that span whole rows. Inside the loop they would take a register for each sum."""
    if w.ROW_SCALED:
        scales = decode(load_grid(w.scales, w, at, tile.N, 1, 1, True), w.SCALE, tl.float32)
        scales = tl.broadcast_to(scales, tile.N, 1)
        total *= scales if tile.SWAP else scales.T
    return total * (GAIN if w.FOLDS and dtype == tl.bfloat16 else 1.0) * load_global_scale(w, at.expert, True)


@triton.jit
def _scaled(stored: tl.tensor, weights: tl.tensor, scales: tl.tensor, w: Operand) -> tl.tensor:
    """Multiplies weights by their scales, and rounds once, to the activations' dtype."""
    if w.FOLDS and weights.dtype == tl.bfloat16:  # An int4's bits read 2^133 times too small, and an e2m1's 2^126.
        bits, scales = nibble_bits(stored, w.ELEMENT, tl.bfloat16), decode(scales, w.SCALE, tl.float32)
        factors = by_runs(bits, (scales * (2.0 ** (133 if w.ELEMENT == "int4" else 126) / GAIN)).to(tl.bfloat16))
        offsets = by_runs(bits, (scales * (-8 / GAIN)).to(tl.bfloat16))
        return tl.fma(bits, factors, offsets) if w.ELEMENT == "int4" else bits * factors
    elif scales.dtype == weights.dtype or (w.SCALE == "e4m3" and scales.dtype != tl.float32):
        return weights * by_runs(weights, decode(scales, w.SCALE, weights.dtype))
    else:
        return (weights.to(tl.float32) * by_runs(weights, decode(scales, w.SCALE, tl.float32))).to(weights.dtype)


@triton.jit
def _product(x_tile: tl.tensor, weights: tl.tensor, total: tl.tensor | None, tile: Tile) -> tl.tensor:
    SUMS: tl.constexpr = tl.int32 if x_tile.dtype == tl.int8 else tl.float32
    if tile.DEAL:  # In this order, each of the four threads that share a row of weights reads one unbroken quarter.
        x_tile = x_tile.reshape(tile.M, 4, tile.K // 4 // tile.DEAL, tile.DEAL).permute(0, 2, 1, 3)
        weights = weights.reshape(tile.N, 4, tile.K // 4 // tile.DEAL, tile.DEAL).permute(0, 2, 1, 3)
        x_tile, weights = x_tile.reshape(tile.M, tile.K), weights.reshape(tile.N, tile.K)
    if tile.SWAP:
        return tl.dot(weights, x_tile.T, total, input_precision="ieee", out_dtype=SUMS)
    else:
        return tl.dot(x_tile, weights.T, total, input_precision="ieee", out_dtype=SUMS)
