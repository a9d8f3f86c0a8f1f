"""Activations to e4m3, or in groups to int8. The arithmetic is `Format.encode`'s."""

from typing import NamedTuple

import triton
import triton.language as tl

from .activation import Activation, activate_gated
from .pdl import pdl_wait
from .rows import GROUP, Rows, within

E4M3_MAX, INT8_MAX = tl.constexpr(448.0), tl.constexpr(127.0)
ROUNDER, ROUNDER_BITS = tl.constexpr(1.5 * 2**23), tl.constexpr(0x4B400000)  # an fp32 of this size has no fraction
SMALLEST_SCALE = tl.constexpr(2.0**-126)


class Scaling(NamedTuple):
    """How rows of WIDTH values get their scales."""

    static: tl.tensor | None  # a stored scale, which every row takes
    WHOLE_ROW: tl.constexpr  # else there is one for each GROUP columns
    WIDTH: tl.constexpr
    AT_ONCE: tl.constexpr  # the groups of a program, or the columns of a step along a whole row


@triton.jit
def quantize_groups(groups: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The values and scales of fp32 [any, GROUP]."""
    scales = _scale_for(tl.max(tl.abs(groups), axis=1), INT8_MAX if dtype == tl.int8 else E4M3_MAX)
    scaled = groups * tl.div_rn(1.0, scales)[:, None]
    if dtype == tl.int8:
        scaled = round_to_integer(scaled, -127, 127)
        scales += tl.sum(groups * 0.0, axis=1)  # int8 has no NaN, so the scale carries it
    return scaled.to(dtype), scales


@triton.jit
def round_to_integer(values: tl.tensor, MIN: tl.constexpr, MAX: tl.constexpr) -> tl.tensor:
    """Returns the nearest int32 in a range, ties to even."""
    return (tl.clamp(values, MIN, MAX) + ROUNDER).to(tl.int32, bitcast=True) - ROUNDER_BITS


@triton.jit
def _scale_for(largest: tl.tensor, MOST: tl.constexpr) -> tl.tensor:
    return tl.maximum(largest * (1 / MOST), SMALLEST_SCALE)


@triton.jit
def quantize_part(source: tl.tensor, target: Rows, rows: tl.tensor, part: tl.tensor, scaling: Scaling) -> None:
    """One program's share of `source` [rows, WIDTH]."""
    if not scaling.WHOLE_ROW:
        group, row, column, mask = _groups_of(part, rows, scaling)
        values = tl.load(source + row * scaling.WIDTH + column, mask=mask, other=0.0).to(tl.float32)
        _store_groups(values, target, group, row, column, mask, rows, scaling)
    elif part < rows:
        _quantize_row(source, target, part, scaling)


@triton.jit
def _groups_of(part: tl.tensor, rows: tl.tensor, scaling: Scaling) -> tuple[tl.tensor, ...]:
    PER_ROW: tl.constexpr = (scaling.WIDTH + GROUP - 1) // GROUP
    group = part * scaling.AT_ONCE + tl.arange(0, scaling.AT_ONCE)
    row = (group // PER_ROW).to(tl.int64)[:, None]
    column = (group % PER_ROW * GROUP)[:, None] + tl.arange(0, GROUP)[None, :]
    return group, row, column, (row < rows) & (column < scaling.WIDTH)


@triton.jit
def _store_groups(
    values: tl.tensor,
    target: Rows,
    group: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    rows: tl.tensor,
    scaling: Scaling,
) -> None:
    data, scales = quantize_groups(values, target.data.dtype.element_ty)
    tl.store(target.data + row * scaling.WIDTH + column, data, mask=mask)
    tl.store(target.scales + group, scales, mask=group < rows * tl.cdiv(scaling.WIDTH, GROUP))


@triton.jit
def _quantize_row(source: tl.tensor, target: Rows, row: tl.tensor, scaling: Scaling) -> None:
    offsets = row.to(tl.int64) * scaling.WIDTH + tl.arange(0, scaling.AT_ONCE)
    if scaling.static is not None:
        scale = tl.load(scaling.static).to(tl.float32)
    else:
        largest = tl.zeros([scaling.AT_ONCE], tl.float32)
        for start in range(0, scaling.WIDTH, scaling.AT_ONCE):
            values = tl.load(source + offsets + start, mask=within(start, scaling.AT_ONCE, scaling.WIDTH), other=0.0)
            largest = tl.maximum(largest, tl.abs(values.to(tl.float32)))
        scale = _scale_for(tl.max(largest), E4M3_MAX)
    tl.store(target.scales + row, scale)
    for start in range(0, scaling.WIDTH, scaling.AT_ONCE):
        inside = within(start, scaling.AT_ONCE, scaling.WIDTH)
        values = tl.load(source + offsets + start, mask=inside, other=0.0).to(tl.float32)
        tl.store(target.data + offsets + start, (values * tl.div_rn(1.0, scale)).to(tl.float8e4nv), mask=inside)


@triton.jit(do_not_specialize=["rows"])
def quantize_rows(
    source: tl.tensor, target: Rows, rows: int, live_rows: tl.tensor | None, scaling: Scaling, USE_PDL: tl.constexpr
) -> None:
    """Stops at `live_rows`, where the device knows that fewer than `rows` are in use."""
    pdl_wait(USE_PDL)
    if live_rows is not None:
        rows = tl.load(live_rows)
    quantize_part(source, target, rows, tl.program_id(0), scaling)


@triton.jit
def quantize_activated(
    gate_up: tl.tensor, target: Rows, live_rows: tl.tensor, form: Activation, scaling: Scaling, USE_PDL: tl.constexpr
) -> None:
    """Activates fp32 [rows, 2 * WIDTH], and quantizes it in groups."""
    pdl_wait(USE_PDL)
    rows = tl.load(live_rows)
    group, row, column, mask = _groups_of(tl.program_id(0), rows, scaling)
    gates = gate_up + row * (2 * scaling.WIDTH) + column
    gate, up = tl.load(gates, mask=mask, other=0.0), tl.load(gates + scaling.WIDTH, mask=mask, other=0.0)
    _store_groups(activate_gated(gate, up, form), target, group, row, column, mask, rows, scaling)
