"""Runs tiny batches by GEMV. Each slot streams its expert's weights past one vector, unsorted and in fp32."""

from typing import NamedTuple

import triton
import triton.language as tl

from moe_dispatch.ops.kernels.activation import Activation, activate, activate_gated
from moe_dispatch.ops.kernels.pdl import pdl_wait
from moe_dispatch.ops.kernels.rows import within
from moe_dispatch.ops.kernels.slots import Slots, expert_of, input_weight, output_weight

from .decode import decode
from .operands import Corner, Operand, Strided, load_bias, load_global_scale, load_grid, load_items


class GemvTile(NamedTuple):
    """A program reads N rows of weights, K columns at a step."""

    N: tl.constexpr
    K: tl.constexpr
    RUN: tl.constexpr  # neighbouring columns that one thread loads, and so can sum without talking to another
    STAGES: tl.constexpr


@triton.jit
def gemv_gate_up(
    hidden: tl.tensor,
    up: Operand,
    gate: Operand | None,
    out: tl.tensor,
    slots: Slots,
    form: Activation,
    tile: GemvTile,
    USE_PDL: tl.constexpr,
) -> None:
    """Writes each slot's activated row to `out` [slots, I]."""
    tl.static_assert(tile.K % tile.RUN == 0, "a step must hold whole runs")
    pdl_wait(USE_PDL)
    n, slot = tl.program_id(0) * tile.N, tl.program_id(1)
    expert = expert_of(slots, slot, slot >= 0)
    if expert < 0:
        return
    token = hidden + slot // slots.per_token * up.K
    ups = tl.zeros([tile.N, tile.K // tile.RUN], tl.float32)
    gates = ups
    for k in tl.range(0, up.K, tile.K, num_stages=tile.STAGES):
        x = _load_vector(token, k, up.K, tile, True)
        ups += _products(x, up, Corner(expert, n, k), tile, True)
        if form.GATED:
            gates += _products(x, gate, Corner(expert, n, k), tile, True)

    if not form.GATED:
        result = activate(_finish(ups, up, expert, n, slots, slot, tile), form)
    else:
        gates = _finish(gates, gate, expert, n, slots, slot, tile)
        result = activate_gated(gates, _finish(ups, up, expert, n, slots, slot, tile), form)
    tl.store(out + slot * up.N + n + tl.arange(0, tile.N), result, mask=within(n, tile.N, up.N))


@triton.jit
def gemv_down(
    activated: tl.tensor,
    down: Operand,
    out: tl.tensor,
    slots: Slots,
    terms: int,
    tile: GemvTile,
    USE_PDL: tl.constexpr,
) -> None:
    """Sums the weighted projections of `terms` consecutive slots into each row of `out`."""
    tl.static_assert(tile.K % tile.RUN == 0, "a step must hold whole runs")
    pdl_wait(USE_PDL)
    n, out_row = tl.program_id(0) * tile.N, tl.program_id(1)
    STEPS: tl.constexpr = (down.K + tile.K - 1) // tile.K
    sums = tl.zeros([tile.N, tile.K // tile.RUN], tl.float32)
    # One loop over slots and columns, so that the pipeline does not drain between experts.
    for step in tl.range(0, terms * STEPS, num_stages=tile.STAGES):
        slot, k = out_row * terms + step // STEPS, step % STEPS * tile.K
        expert, weight = _expert_and_weight(slots, slot)
        x = _load_vector(activated + slot * down.K, k, down.K, tile, expert >= 0)
        sums += _products(x, down, Corner(expert, n, k), tile, expert >= 0) * weight

    total = tl.sum(sums, axis=1)
    if down.bias is not None:
        for term in range(terms):
            expert, weight = _expert_and_weight(slots, out_row * terms + term)
            total += load_bias(down, expert, n, tile.N, expert >= 0) * weight
    tl.store(out + out_row * down.N + n + tl.arange(0, tile.N), total, mask=within(n, tile.N, down.N))


@triton.jit
def _expert_and_weight(slots: Slots, slot: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    expert = expert_of(slots, slot, slot >= 0)
    return expert, tl.where(expert >= 0, output_weight(slots, slot, slot >= 0), 0.0)


@triton.jit
def _load_vector(start: tl.tensor, k: tl.tensor, SIZE: tl.constexpr, tile: GemvTile, live: tl.tensor) -> tl.tensor:
    columns = k + tl.arange(0, tile.K)[None, :]
    return tl.load(start + columns, mask=within(k, tile.K, SIZE)[None, :] & live, other=0.0).to(tl.float32)


@triton.jit
def _products(x: tl.tensor, w: Operand, at: Corner, tile: GemvTile, live: tl.tensor) -> tl.tensor:
    """Returns partial sums of [N, K / RUN]."""
    tl.static_assert(w.SCALE_K >= w.K or w.SCALE_K % tile.RUN == 0, "the columns of a run must share a scale")
    RUNS: tl.constexpr = tile.K // tile.RUN
    beside = 0.0 if w.zero_points is None else load_grid(w.zero_points, w, at, tile.N, RUNS, tile.RUN, live)
    if w.exponents is not None:
        beside = _load_runs(w.exponents, 2, w, at, tile, live)
    weights = decode(_load_runs(w.data, w.PER_ITEM, w, at, tile, live), w.ELEMENT, tl.float32, beside)
    sums = tl.sum((weights * x).reshape(tile.N, RUNS, tile.RUN), axis=2)
    if w.scales is not None:
        scales = decode(load_grid(w.scales, w, at, tile.N, RUNS, tile.RUN, live), w.SCALE, tl.float32)
        sums *= scales * load_global_scale(w, at.expert, live)
    return sums


@triton.jit
def _load_runs(
    plane: Strided, PER_ITEM: tl.constexpr, w: Operand, at: Corner, tile: GemvTile, live: tl.tensor
) -> tl.tensor:
    # One-byte weights could come 16 to a thread; in runs as long as x's, the two need no exchange between threads.
    columns = tl.max_contiguous(tl.arange(0, tile.K // PER_ITEM), max(1, tile.RUN // PER_ITEM))
    return load_items(plane, PER_ITEM, w, at, tile.N, columns, live)


@triton.jit
def _finish(
    sums: tl.tensor, w: Operand, expert: tl.tensor, n: tl.tensor, slots: Slots, slot: tl.tensor, tile: GemvTile
) -> tl.tensor:
    total = tl.sum(sums, axis=1)
    if slots.WEIGHT_ON_INPUT:
        total *= input_weight(slots, slot, slot >= 0)
    if w.bias is not None:
        total += load_bias(w, expert, n, tile.N, True)
    return total
