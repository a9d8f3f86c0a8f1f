"""Computes the activations, in fp32. A NaN goes through every clamp."""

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
    if form.CLAMP_AFTER:
        gate = _at_most(activate(gate, form), form.LIMIT)
    else:
        gate = activate(_at_most(gate, form.LIMIT), form)
    if form.LIMIT is not None:
        up = tl.where(up < -form.LIMIT, -form.LIMIT, _at_most(up, form.LIMIT))
    up = soft_cap(up, form.UP_CAP)
    if form.UP_OFFSET != 0:
        up += form.UP_OFFSET
    return gate * up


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
