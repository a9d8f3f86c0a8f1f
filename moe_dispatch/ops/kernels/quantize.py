"""Quantizes activations to e4m3, or in groups to int8. The arithmetic is `Format.encode`'s."""

from typing import NamedTuple

import triton
import triton.language as tl

from .activation import Activation, activate_gated
from .pdl import pdl_wait
from .rows import GROUP, Rows, within

E4M3_MAX, INT8_MAX = tl.constexpr(448.0), tl.constexpr(127.0)
ROUNDER, ROUNDER_BITS = tl.constexpr(1.5 * 2**23), tl.constexpr(0x4B400000)  # An fp32 of this size has no fraction.
SMALLEST_SCALE = tl.constexpr(2.0**-126)


class Scaling(NamedTuple):
    """Says how rows of WIDTH values get their scales."""

    WHOLE_ROW: tl.constexpr  # else there is one for each GROUP columns
    WIDTH: tl.constexpr
    BLOCK: tl.constexpr  # the groups of a program, or the columns of a step along a whole row


@triton.jit
def quantize_groups(groups: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the values and scales of fp32 [any, GROUP]."""
    tl.static_assert(groups.shape[1] == GROUP, "each row must be one scale group")
    scales = _scale_for(tl.max(tl.abs(groups), axis=1), INT8_MAX if dtype == tl.int8 else E4M3_MAX)
    scaled = groups * tl.div_rn(1.0, scales)[:, None]
    if dtype == tl.int8:
        scaled = round_to_integer(scaled, -127, 127)
        scales += tl.sum(groups * 0.0, axis=1)  # int8 has no NaN, so the scale carries it.
    else:
        scaled = round_to_odd(scaled)
    return scaled.to(dtype), scales


@triton.jit
def round_to_odd(values: tl.tensor) -> tl.tensor:
    """Returns fp32 values that fit fp16's mantissa and have the same nearest e4m3.

    On sm89, Triton 3.6 casts to e4m3 by way of a truncated fp16, which turns what is just past a tie into one.
    """
    bits = values.to(tl.uint32, bitcast=True)
    return ((bits | ((bits & 0x1FFF) + 0x1FFF)) & 0xFFFFE000).to(tl.float32, bitcast=True)


@triton.jit
def round_to_integer(values: tl.tensor, MIN: tl.constexpr, MAX: tl.constexpr) -> tl.tensor:
    """Returns the nearest int32 in a range, ties to even."""
    return (tl.clamp(values, MIN, MAX) + ROUNDER).to(tl.int32, bitcast=True) - ROUNDER_BITS


@triton.jit
def _scale_for(largest: tl.tensor, MAX_VALUE: tl.constexpr) -> tl.tensor:
    return tl.maximum(largest * (1 / MAX_VALUE), SMALLEST_SCALE)


@triton.jit
def quantize_part(
    source: tl.tensor, target: Rows, rows: int, part: int, scaling: Scaling, form: Activation, GATED: tl.constexpr
) -> None:
    """Quantizes one program's share of `source` [rows, WIDTH]. If GATED, it activates [rows, 2 * WIDTH] first."""
    if not scaling.WHOLE_ROW:
        PER_ROW: tl.constexpr = (scaling.WIDTH + GROUP - 1) // GROUP
        group = part * scaling.BLOCK + tl.arange(0, scaling.BLOCK)
        row = (group // PER_ROW).to(tl.int64)[:, None]
        column = (group % PER_ROW * GROUP)[:, None] + tl.arange(0, GROUP)[None, :]
        mask = (row < rows) & (column < scaling.WIDTH)
        if GATED:
            gates = source + row * (2 * scaling.WIDTH) + column
            gate, up = tl.load(gates, mask=mask, other=0.0), tl.load(gates + scaling.WIDTH, mask=mask, other=0.0)
            values = activate_gated(gate, up, form)
        else:
            values = tl.load(source + row * scaling.WIDTH + column, mask=mask, other=0.0).to(tl.float32)
        data, scales = quantize_groups(values, target.data.dtype.element_ty)
        tl.store(target.data + row * scaling.WIDTH + column, data, mask=mask)
        tl.store(target.scales + group, scales, mask=group < rows * PER_ROW)
    elif part < rows:
        _quantize_row(source, target, part, scaling)


@triton.jit
def _quantize_row(source: tl.tensor, target: Rows, row: tl.tensor, scaling: Scaling) -> None:
    offsets = row.to(tl.int64) * scaling.WIDTH + tl.arange(0, scaling.BLOCK)
    largest = tl.zeros([scaling.BLOCK], tl.float32)
    for start in range(0, scaling.WIDTH, scaling.BLOCK):
        values = tl.load(source + offsets + start, mask=within(start, scaling.BLOCK, scaling.WIDTH), other=0.0)
        largest = tl.maximum(largest, tl.abs(values.to(tl.float32)))
    scale = _scale_for(tl.max(largest), E4M3_MAX)
    tl.store(target.scales + row, scale)
    for start in range(0, scaling.WIDTH, scaling.BLOCK):
        inside = within(start, scaling.BLOCK, scaling.WIDTH)
        values = tl.load(source + offsets + start, mask=inside, other=0.0).to(tl.float32)
        scaled = round_to_odd(values * tl.div_rn(1.0, scale))
        tl.store(target.data + offsets + start, scaled.to(tl.float8e4nv), mask=inside)


@triton.jit(do_not_specialize=["rows"])
def quantize_rows(source: tl.tensor, target: Rows, rows: int, scaling: Scaling, USE_PDL: tl.constexpr) -> None:
    tl.static_assert(not scaling.WHOLE_ROW or target.data.dtype.element_ty.is_fp8(), "int8 is scaled only in groups")
    pdl_wait(USE_PDL)
    quantize_part(source, target, rows, tl.program_id(0), scaling, None, False)


@triton.jit
def quantize_activated(
    gate_up: tl.tensor, target: Rows, live_rows: tl.tensor, form: Activation, scaling: Scaling, USE_PDL: tl.constexpr
) -> None:
    """Activates the first `live_rows` of fp32 [rows, 2 * WIDTH], and quantizes them."""
    tl.static_assert(not scaling.WHOLE_ROW, "activated rows are quantized in groups")
    pdl_wait(USE_PDL)
    quantize_part(gate_up, target, tl.load(live_rows), tl.program_id(0), scaling, form, True)
