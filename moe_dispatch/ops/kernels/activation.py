"""Computes the activations and their derivatives, in fp32. A NaN goes through every clamp."""

from typing import NamedTuple

import triton
import triton.language as tl


class Activation(NamedTuple):
    """Holds the fields of `moe_dispatch.Activation`."""

    NAME: tl.constexpr
    GATED: tl.constexpr
    ALPHA: tl.constexpr
    LIMIT: tl.constexpr | None
    CLAMP_AFTER: tl.constexpr
    UP_OFFSET: tl.constexpr
    GATE_CAP: tl.constexpr | None
    UP_CAP: tl.constexpr | None


@triton.jit
def activate(x: tl.tensor, form: Activation) -> tl.tensor:
    if form.NAME == "silu":
        return soft_cap(x, form.GATE_CAP) * tl.sigmoid(x * form.ALPHA)
    elif form.NAME == "gelu":
        return 0.5 * x * (1 + tl.erf(x * 0.5**0.5))
    elif form.NAME == "gelu_tanh":
        return x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # The factor is sqrt(8 / pi).
    else:
        tl.static_assert(form.NAME == "relu2")
        return tl.where(x < 0, 0.0, x * x)


@triton.jit
def activate_gated(gate: tl.tensor, up: tl.tensor, form: Activation) -> tl.tensor:
    gate, up = _gate_factor(gate, form), _capped_up(up, form)
    if form.UP_OFFSET != 0:
        up += form.UP_OFFSET
    return gate * up


@triton.jit
def slope(x: tl.tensor, form: Activation) -> tl.tensor:
    """Returns the derivative of `activate`."""
    if form.NAME == "silu":
        opened, capped = tl.sigmoid(x * form.ALPHA), soft_cap(x, form.GATE_CAP)
        return opened * (_slope_of_cap(capped, form.GATE_CAP) + capped * form.ALPHA * (1 - opened))
    elif form.NAME == "gelu":
        return 0.5 * (1 + tl.erf(x * 0.5**0.5)) + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)  # 1 / sqrt(2 pi)
    elif form.NAME == "gelu_tanh":
        opened = tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
        return opened * (1 + x * (1 - opened) * 1.5957691216057308 * (1 + 3 * 0.044715 * x * x))
    else:
        return tl.where(x < 0, 0.0, 2 * x)


@triton.jit
def slopes_gated(gate: tl.tensor, up: tl.tensor, form: Activation) -> tuple[tl.tensor, tl.tensor]:
    """Returns the derivatives of `activate_gated`. As in torch, a value that is at a limit counts as within it."""
    opened, factor = _gate_factor(gate, form), _capped_up(up, form)
    by_gate, by_up = slope(gate, form) * (factor + form.UP_OFFSET), opened * _slope_of_cap(factor, form.UP_CAP)
    if form.LIMIT is not None:
        by_gate = tl.where((activate(gate, form) if form.CLAMP_AFTER else gate) > form.LIMIT, 0.0, by_gate)
        by_up = tl.where(tl.abs(up) > form.LIMIT, 0.0, by_up)
    return by_gate, by_up


@triton.jit
def _gate_factor(gate: tl.tensor, form: Activation) -> tl.tensor:
    if form.CLAMP_AFTER:
        return _at_most(activate(gate, form), form.LIMIT)
    else:
        return activate(_at_most(gate, form.LIMIT), form)


@triton.jit
def _capped_up(up: tl.tensor, form: Activation) -> tl.tensor:
    if form.LIMIT is not None:
        up = tl.where(up < -form.LIMIT, -form.LIMIT, _at_most(up, form.LIMIT))
    return soft_cap(up, form.UP_CAP)


@triton.jit
def _slope_of_cap(capped: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    if CAP is None:
        return 1.0
    else:
        return 1 - capped * capped * (1 / CAP**2)


@triton.jit
def soft_cap(x: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """Returns CAP * tanh(x / CAP)."""
    if CAP is not None:
        y = x * (1 / CAP)
        square = y * y
        # Near zero the sigmoid form cancels, and the series is exact to fp32.
        series = y * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
        x = CAP * tl.where(square < 1 / 16, series, 2 * tl.sigmoid(2 * y) - 1)
    return x


@triton.jit
def _at_most(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    if LIMIT is not None:
        x = tl.where(x > LIMIT, LIMIT, x)
    return x
