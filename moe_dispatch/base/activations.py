"""Defines the function between an expert's two projections."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor
from torch.nn import functional

from .errors import InvalidInputError, check_choice, check_number

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: functional.relu(x).square(),
}


@dataclass(frozen=True)
class Activation:
    """Computes `f(gate) * (up + up_offset)`, or `f(up)` without a gate, where `name` is f.

    gated: by default True, except for relu2.
    alpha: silu becomes x * sigmoid(alpha * x).
    limit: the gate is clamped from above and up from both sides.
    clamp_after: the limit applies to f(gate), not to the gate.
    gate_cap: silu becomes cap * tanh(x / cap) * sigmoid(alpha * x).
    up_cap: up becomes cap * tanh(up / cap).
    """

    name: str = "silu"
    _: KW_ONLY
    gated: bool | None = None
    alpha: float = 1.0
    limit: float | None = None
    clamp_after: bool = False
    up_offset: float = 0.0
    gate_cap: float | None = None
    up_cap: float | None = None

    def __post_init__(self) -> None:
        check_choice("activation", self.name, FUNCTIONS)
        if self.gated is None:
            object.__setattr__(self, "gated", self.name != "relu2")
        check_number("alpha", self.alpha)
        check_number("up_offset", self.up_offset)
        for name, bound in (("limit", self.limit), ("gate_cap", self.gate_cap), ("up_cap", self.up_cap)):
            if bound is not None:
                check_number(name, bound, positive=True)
        if self.name != "silu" and (self.alpha != 1 or self.gate_cap is not None):
            raise InvalidInputError(f"alpha and gate_cap are forms of silu, but the activation is {self.name}")
        if self.is_modified and not self.gated:
            raise InvalidInputError("an activation with alpha, a limit, an offset or a cap must be gated")

    @property
    def is_modified(self) -> bool:
        """Tells whether it is more than the named function."""
        return (self.alpha, self.limit, self.up_offset, self.gate_cap, self.up_cap) != (1, None, 0, None, None)

    def apply(self, gate: Tensor | None, up: Tensor) -> Tensor:
        if gate is None:
            return FUNCTIONS[self.name](up)
        if self.limit is not None and not self.clamp_after:
            gate = gate.clamp(max=self.limit)
        if self.name == "silu":
            gate = _soft_cap(gate, self.gate_cap) * torch.sigmoid(self.alpha * gate)
        else:
            gate = FUNCTIONS[self.name](gate)
        if self.limit is not None:
            gate = gate.clamp(max=self.limit) if self.clamp_after else gate
            up = up.clamp(-self.limit, self.limit)
        return gate * (_soft_cap(up, self.up_cap) + self.up_offset)


def _soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else cap * torch.tanh(x / cap)
