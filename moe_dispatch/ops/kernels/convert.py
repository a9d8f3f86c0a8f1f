"""Quantizes the float weights of the experts that a batch uses. The arithmetic is `Format.encode`'s, bit for bit."""

from typing import NamedTuple

import triton
import triton.language as tl

from .pdl import pdl_wait
from .quantize import E4M3_MAX, SMALLEST_SCALE, round_to_integer, round_to_odd
from .rows import within
from .slots import Slots, expert_of


class Spec(NamedTuple):
    """Describes a stack of matrices to the compiler. A program converts TILE_N rows of SPAN columns."""

    N: tl.constexpr
    K: tl.constexpr
    ITEMS: tl.constexpr  # in a converted row
    EXPERT_STRIDE: tl.constexpr
    ROW_STRIDE: tl.constexpr
    COLUMN_STRIDE: tl.constexpr
    ELEMENT: tl.constexpr  # as in Format
    SCALE: tl.constexpr
    MAX_VALUE: tl.constexpr
    SCALE_N: tl.constexpr  # the block that shares a scale, padded to the tile where it spans an axis
    SCALE_K: tl.constexpr
    TILE_N: tl.constexpr
    TILE_K: tl.constexpr
    SPAN: tl.constexpr
    PROGRAMS: tl.constexpr  # for each expert


class Job(NamedTuple):
    source: tl.tensor
    data: tl.tensor  # as bytes, unless the GPU rounds to e4m3 itself
    scales: tl.tensor  # as bytes, unless they are plain floats
    global_scales: tl.tensor | None
    maxima: tl.tensor | None  # the bits of each expert's largest magnitude, where a scale spans the matrix
    spec: Spec


@triton.jit(do_not_specialize=["count"])
def list_experts(
    slots: Slots, count: int, used: tl.tensor, HELD: tl.constexpr, PADDED: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    """Writes the experts in use to `used` [PADDED], and -1 after them. It runs as one program."""
    tl.static_assert(HELD <= PADDED, "`used` must have room for every expert")
    pdl_wait(USE_PDL)
    experts = tl.arange(0, PADDED)
    tl.store(used + experts, (experts >= slots.routed_experts) & (experts < HELD))
    tl.debug_barrier()
    for start in range(0, count, 1024):
        slot = start + tl.arange(0, 1024)
        expert = expert_of(slots, slot, slot < count)
        tl.store(used + expert, 1, mask=expert >= 0)
    tl.debug_barrier()
    marks = tl.load(used + experts)
    tl.debug_barrier()
    ranks = tl.cumsum(marks)
    tl.store(used + tl.where(marks == 1, ranks - 1, PADDED - 1 - experts + ranks), tl.where(marks == 1, experts, -1))


@triton.jit
def convert(
    jobs: tl.tuple,
    used: tl.tensor,
    JOBS: tl.constexpr,
    PROGRAMS: tl.constexpr,
    MEASURE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Converts every job's matrix of each expert in `used`. With MEASURE it only raises the zeroed `maxima`."""
    pdl_wait(USE_PDL)
    expert, program = tl.load(used + tl.program_id(0) // PROGRAMS).to(tl.int64), tl.program_id(0) % PROGRAMS
    for index in tl.static_range(JOBS):
        if (expert >= 0) & (program >= 0) & (program < jobs[index].spec.PROGRAMS):
            _convert_part(jobs[index], jobs[index].spec, expert, program, MEASURE)
        program -= jobs[index].spec.PROGRAMS


@triton.jit
def _convert_part(job: Job, spec: Spec, expert: tl.tensor, program: tl.tensor, MEASURE: tl.constexpr) -> None:
    tl.static_assert(job.maxima is not None or spec.SCALE_N <= spec.TILE_N, "a program must see whole blocks")
    tl.static_assert(job.maxima is not None or spec.SCALE_K <= spec.SPAN, "a program must see whole blocks")
    n, first = program // tl.cdiv(spec.K, spec.SPAN) * spec.TILE_N, program % tl.cdiv(spec.K, spec.SPAN) * spec.SPAN
    if MEASURE:
        tl.atomic_max(job.maxima + expert, tl.max(_block_maxima(_load(job, spec, expert, n, first))), sem="relaxed")
    else:
        maxima, whole = tl.zeros([1, 1, 1, 1], tl.int32), 1.0
        if job.global_scales is not None:
            whole = _scale_for(tl.load(job.maxima + expert), spec.MAX_VALUE * E4M3_MAX)
            tl.store(job.global_scales + expert, whole, mask=program == 0)
        elif job.maxima is not None:
            maxima += tl.load(job.maxima + expert)
        elif spec.SPAN > spec.TILE_K:
            maxima = tl.zeros([spec.TILE_N, 1, 1, 1], tl.int32)
            for k in range(0, spec.SPAN, spec.TILE_K):
                maxima = tl.maximum(maxima, _block_maxima(_load(job, spec, expert, n, k)))
        for k in range(0, spec.SPAN, spec.TILE_K):
            _convert_tile(job, spec, expert, n, first + k, maxima, whole)


@triton.jit
def _convert_tile(
    job: Job, spec: Spec, expert: tl.tensor, n: tl.tensor, k: tl.tensor, maxima: tl.tensor, whole: tl.tensor
) -> None:
    """Converts one tile. `maxima` serve blocks that are larger than it, and `whole` is the global scale."""
    blocks = _load(job, spec, expert, n, k)
    if spec.SCALE_N <= spec.TILE_N and spec.SCALE_K <= spec.TILE_K:
        maxima = _block_maxima(blocks)
    needed = _scale_for(maxima, spec.MAX_VALUE)
    if spec.SCALE == "e4m3":
        scales, steps = _to_e4m3(tl.div_rn(needed, whole))
        steps = tl.where(steps * whole < SMALLEST_SCALE, SMALLEST_SCALE, steps * whole)
    elif spec.SCALE == "e8m0":  # It is rounded up, and an infinity or a NaN gives the NaN code.
        scales = (tl.minimum(needed.to(tl.uint32, bitcast=True), 0x7F800000) + 0x7FFFFF) >> 23
        steps = (scales << 23).to(tl.float32, bitcast=True)
    else:
        scales = needed.to(job.scales.dtype.element_ty)
        steps = scales.to(tl.float32)
    if (n % spec.SCALE_N == 0) & (k % spec.SCALE_K == 0):
        DOWN: tl.constexpr = (spec.N + spec.SCALE_N - 1) // spec.SCALE_N
        ACROSS: tl.constexpr = (spec.K + spec.SCALE_K - 1) // spec.SCALE_K
        grid = scales.reshape(blocks.shape[0], blocks.shape[2])
        _store(job.scales, grid, expert, n // spec.SCALE_N, k // spec.SCALE_K, DOWN, ACROSS, ACROSS)

    values = (blocks * tl.div_rn(1.0, steps)).reshape(spec.TILE_N, spec.TILE_K)
    if spec.ELEMENT == "e4m7":
        codes = _round_magnitude(tl.where(values == values, values, 0.0), 7, -6, spec.MAX_VALUE)[0]
        _store(job.data, codes & 0x7F | _sign_bit(values), expert, n, k, spec.N, spec.K, spec.ITEMS)
        _store(job.data + spec.K, _pack_nibbles(codes >> 7), expert, n, k // 2, spec.N, spec.K // 2, spec.ITEMS)
    else:
        data = _encode(values, job.data, spec)
        _store(job.data, data, expert, n, k // (spec.K // spec.ITEMS), spec.N, spec.ITEMS, spec.ITEMS)


@triton.jit
def _load(job: Job, spec: Spec, expert: tl.tensor, n: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Returns a tile in fp32, as [blocks down, rows, blocks across, columns], with zeros past the edges."""
    rows, columns = n + tl.arange(0, spec.TILE_N), k + tl.arange(0, spec.TILE_K)
    offsets = rows.to(tl.int64)[:, None] * spec.ROW_STRIDE + columns.to(tl.int64)[None, :] * spec.COLUMN_STRIDE
    mask = within(n, spec.TILE_N, spec.N)[:, None] & within(k, spec.TILE_K, spec.K)[None, :]
    tile = tl.load(job.source + expert * spec.EXPERT_STRIDE + offsets, mask=mask, other=0.0).to(tl.float32)
    HEIGHT: tl.constexpr = min(spec.SCALE_N, spec.TILE_N)
    WIDTH: tl.constexpr = min(spec.SCALE_K, spec.TILE_K)
    return tile.reshape(spec.TILE_N // HEIGHT, HEIGHT, spec.TILE_K // WIDTH, WIDTH)


@triton.jit
def _store(
    out: tl.tensor,
    tile: tl.tensor,
    expert: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    PITCH: tl.constexpr,
) -> None:
    rows, columns = n + tl.arange(0, tile.shape[0]), tl.multiple_of(k, tile.shape[1]) + tl.arange(0, tile.shape[1])
    mask = within(n, tile.shape[0], N)[:, None] & within(k, tile.shape[1], K)[None, :]
    tl.store(out + (expert * N + rows)[:, None] * PITCH + columns[None, :], tile.to(out.dtype.element_ty), mask=mask)


@triton.jit
def _block_maxima(blocks: tl.tensor) -> tl.tensor:
    """Returns the bits of each block's largest magnitude. As integers they compare alike, and a NaN wins."""
    return tl.max(tl.max(blocks.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 3, keep_dims=True), 1, keep_dims=True)


@triton.jit
def _scale_for(maxima: tl.tensor, MAX_VALUE: tl.constexpr) -> tl.tensor:
    scales = maxima.to(tl.float32, bitcast=True) * (1 / MAX_VALUE)
    return tl.where(scales < SMALLEST_SCALE, SMALLEST_SCALE, scales)


@triton.jit
def _encode(values: tl.tensor, out: tl.tensor, spec: Spec) -> tl.tensor:
    """Returns scaled values as the items of `out`."""
    if spec.ELEMENT == "e4m3":
        return round_to_odd(values) if out.dtype.element_ty.is_fp8() else _to_e4m3(values)[0]
    elif spec.ELEMENT == "int8":
        return round_to_integer(values, -127, 127)
    elif spec.ELEMENT == "int4":
        return _pack_nibbles(round_to_integer(values, -8, 7) + 8)
    else:
        tl.static_assert(spec.ELEMENT == "e2m1")
        return _pack_nibbles(_round_magnitude(values, 1, 0, 6.0)[0] + tl.where(values < 0, 8, 0))


@triton.jit
def _pack_nibbles(codes: tl.tensor) -> tl.tensor:
    low, high = codes.reshape(codes.shape[0], codes.shape[1] // 2, 2).split()
    return low | high << 4


@triton.jit
def _sign_bit(values: tl.tensor) -> tl.tensor:
    """Returns the sign at the top of a byte."""
    return values.to(tl.int32, bitcast=True) >> 24 & 0x80


@triton.jit
def _to_e4m3(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the bytes and the rounded magnitudes, with no need of the GPU's own e4m3."""
    codes, magnitudes = _round_magnitude(values, 3, -6, E4M3_MAX)
    return tl.where(values == values, codes, 0x7F) | _sign_bit(values), magnitudes


@triton.jit
def _round_magnitude(
    values: tl.tensor, MANTISSA_BITS: tl.constexpr, MIN_EXPONENT: tl.constexpr, MAX_VALUE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the codes and values of the nearest magnitudes in a small float type, ties to even."""
    sizes = tl.minimum(tl.abs(values), MAX_VALUE)
    exponents = tl.maximum(sizes.to(tl.int32, bitcast=True) >> 23, 127 + MIN_EXPONENT)
    # The last bit of this number is worth one step of the small type, so adding it rounds.
    rounder = ((exponents + (23 - MANTISSA_BITS)) << 23).to(tl.float32, bitcast=True)
    sums = sizes + rounder
    codes = (sums.to(tl.int32, bitcast=True) & 0xFFFF) + ((exponents - (127 + MIN_EXPONENT)) << MANTISSA_BITS)
    return codes, sums - rounder
