"""Holds low-rank updates of a layer's matrices."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.errors import InvalidInputError, check_number, check_tensor, summary
from .experts import Experts


@dataclass(frozen=True, eq=False)
class LoRA:
    """Stands for adding `scale * b[e] @ a[e]` to each expert's matrix. That product is never formed."""

    a: Tensor  # [experts, rank, inputs]
    b: Tensor  # [experts, outputs, rank]
    scale: float = 1.0


class Factors(NamedTuple):
    """Holds a call's `LoRA`s as backends take them: contiguous, in `hidden`'s dtype, and with the scale in b."""

    a13: Tensor | None = None
    b13: Tensor | None = None  # in the order of w13's rows
    a2: Tensor | None = None
    b2: Tensor | None = None


NO_FACTORS = Factors()


def as_factors(lora: Any, weights: Experts, dtype: torch.dtype) -> Factors:
    """Checks the `lora` argument of `run`, and converts it in steps that autograd follows."""
    if lora is None:
        return NO_FACTORS
    if not isinstance(lora, tuple | list) or len(lora) != 2 or not all(x is None or isinstance(x, LoRA) for x in lora):
        raise InvalidInputError(f"lora must be a pair, for w13 and w2, of LoRA or None, got {summary(lora)}")
    experts, hidden, intermediate = weights.w2.shape
    shapes = {"w13": (weights.w13_rows(), hidden), "w2": (hidden, intermediate)}
    factors: list[Tensor | None] = []
    for one, (name, (outputs, inputs)) in zip(lora, shapes.items(), strict=True):
        if one is None:
            factors += [None, None]
            continue
        check_tensor(f"{name}'s lora.a", one.a, beside=("weights", weights.device))
        if one.a.dim() != 3 or not one.a.shape[1]:
            raise InvalidInputError(f"{name}'s lora.a must be [E, rank, inputs], got {summary(one.a)}")
        rank = one.a.shape[1]
        check_tensor(f"{name}'s lora.a", one.a, shape={"E": experts, "rank": rank, "inputs": inputs})
        shape = {"E": experts, "outputs": outputs, "rank": rank}
        check_tensor(f"{name}'s lora.b", one.b, shape=shape, beside=("weights", weights.device))
        check_number(f"{name}'s lora.scale", one.scale)
        factors += [one.a.to(dtype).contiguous(), (one.b * one.scale).to(dtype).contiguous()]
    return Factors(*factors)
