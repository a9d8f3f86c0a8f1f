"""Tiny batches: no sort and no tensor cores. Every slot streams its expert's weights past one vector, in fp32."""

from typing import NamedTuple

import triton
import triton.language as tl

from moe_dispatch.ops.kernels.activation import Activation, activate, activate_gated
from moe_dispatch.ops.kernels.ordering import follow_previous_kernel
from moe_dispatch.ops.kernels.rows import within
from moe_dispatch.ops.kernels.slots import Slots, expert_of, input_weight, output_weight

from .decode import decode
from .operands import Matrices, by_runs, load_bias, load_global_scale, load_grid, load_weights


class Strip(NamedTuple):
    """A program reads N rows of weights, K columns at a step."""

    N: tl.constexpr
    K: tl.constexpr
    RUN: tl.constexpr  # neighbouring columns that one thread loads, and so can sum without talking to another
    STAGES: tl.constexpr


@triton.jit
def vector_up(
    hidden: tl.tensor,
    up: Matrices,
    gate: Matrices | None,
    out: tl.tensor,
    slots: Slots,
    form: Activation,
    strip: Strip,
    OVERLAP: tl.constexpr,
) -> None:
    """Writes each slot's activated row to `out` [slots, I]."""
    follow_previous_kernel(OVERLAP)
    n, slot = tl.program_id(0) * strip.N, tl.program_id(1)
    expert = expert_of(slots, slot, slot >= 0)
    if expert < 0:
        return
    token = hidden + slot // slots.per_token * up.K
    ups = tl.zeros([strip.N, strip.K // strip.RUN], tl.float32)
    gates = ups
    for k in tl.range(0, up.K, strip.K, num_stages=strip.STAGES):
        x = _load_vector(token, k, up.K, strip, True)
        ups += _products(x, up, expert, n, k, strip, True)
        if form.GATED:
            gates += _products(x, gate, expert, n, k, strip, True)

    if not form.GATED:
        result = activate(_finish(ups, up, expert, n, slots, slot, strip), form)
    else:
        gates = _finish(gates, gate, expert, n, slots, slot, strip)
        result = activate_gated(gates, _finish(ups, up, expert, n, slots, slot, strip), form)
    tl.store(out + slot * up.N + n + tl.arange(0, strip.N), result, mask=within(n, strip.N, up.N))


@triton.jit
def vector_down(
    activated: tl.tensor,
    down: Matrices,
    out: tl.tensor,
    slots: Slots,
    terms: int,
    strip: Strip,
    OVERLAP: tl.constexpr,
) -> None:
    """Each row of `out` is the weighted sum of the projections of `terms` consecutive slots."""
    follow_previous_kernel(OVERLAP)
    n, out_row = tl.program_id(0) * strip.N, tl.program_id(1)
    STEPS: tl.constexpr = (down.K + strip.K - 1) // strip.K
    sums = tl.zeros([strip.N, strip.K // strip.RUN], tl.float32)
    # One loop over slots and columns, so that the pipeline does not drain between experts.
    for step in tl.range(0, terms * STEPS, num_stages=strip.STAGES):
        slot, k = out_row * terms + step // STEPS, step % STEPS * strip.K
        expert, weight = _expert_and_weight(slots, slot)
        x = _load_vector(activated + slot * down.K, k, down.K, strip, expert >= 0)
        sums += _products(x, down, expert, n, k, strip, expert >= 0) * weight

    total = tl.sum(sums, axis=1)
    if down.bias is not None:
        for term in range(terms):
            expert, weight = _expert_and_weight(slots, out_row * terms + term)
            total += load_bias(down, expert, n, strip.N, expert >= 0) * weight
    tl.store(out + out_row * down.N + n + tl.arange(0, strip.N), total, mask=within(n, strip.N, down.N))


@triton.jit
def _expert_and_weight(slots: Slots, slot: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    expert = expert_of(slots, slot, slot >= 0)
    return expert, tl.where(expert >= 0, output_weight(slots, slot, slot >= 0), 0.0)


@triton.jit
def _load_vector(start: tl.tensor, k: tl.tensor, SIZE: tl.constexpr, strip: Strip, live: tl.tensor) -> tl.tensor:
    columns = k + tl.arange(0, strip.K)[None, :]
    return tl.load(start + columns, mask=within(k, strip.K, SIZE)[None, :] & live, other=0.0).to(tl.float32)


@triton.jit
def _products(
    x: tl.tensor, w: Matrices, expert: tl.tensor, n: tl.tensor, k: tl.tensor, strip: Strip, live: tl.tensor
) -> tl.tensor:
    """Partial sums of [N, K / RUN]."""
    # One-byte weights could come 16 to a thread; in runs as long as x's, the two need no exchange between threads.
    RUNS: tl.constexpr = strip.K // strip.RUN
    columns = tl.max_contiguous(tl.arange(0, strip.K // w.PER_ITEM), max(1, strip.RUN // w.PER_ITEM))
    weights = decode(load_weights(w, expert, n, k, strip.N, columns, live), w.ELEMENT, tl.float32)
    if w.zero_points is not None:
        zero_points = load_grid(w.zero_points, w, expert, n, k, strip.N, RUNS, strip.RUN, live)
        weights -= by_runs(weights, zero_points.to(tl.float32))
    sums = tl.sum((weights * x).reshape(strip.N, RUNS, strip.RUN), axis=2)
    if w.scales is not None:
        scales = decode(load_grid(w.scales, w, expert, n, k, strip.N, RUNS, strip.RUN, live), w.SCALE, tl.float32)
        sums *= scales * load_global_scale(w, expert, live)
    return sums


@triton.jit
def _finish(
    sums: tl.tensor, w: Matrices, expert: tl.tensor, n: tl.tensor, slots: Slots, slot: tl.tensor, strip: Strip
) -> tl.tensor:
    total = tl.sum(sums, axis=1)
    if slots.WEIGHT_ON_INPUT:
        total *= input_weight(slots, slot, slot >= 0)
    if w.bias is not None:
        total += load_bias(w, expert, n, strip.N, True)
    return total
