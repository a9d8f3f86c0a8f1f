"""Makes autograd raise where there is no gradient to give, so that none is silently missing."""

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .errors import UnsupportedError

Result = TypeVar("Result")
TWICE = "double backward through run or route is not supported: their gradients have no gradients"


def needs_grad(*tensors: Tensor | None) -> list[Tensor]:
    """Returns those of the tensors that autograd would track."""
    return [t for t in tensors if t is not None and t.requires_grad] if torch.is_grad_enabled() else []


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def refuse_tangents(*tensors: Tensor | None) -> None:
    """Raises for a dual tensor. Kernels would drop its tangent, which torch then takes to be zero."""
    if any(tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise UnsupportedError("forward-mode differentiation through run or route is not supported; use backward")


def forward_only(compute: Callable[[], Result], tracked: list[Tensor], refusal: str = TWICE) -> Result:
    """Joins `compute()` to `tracked` in the autograd graph, by a step whose backward raises."""
    return cast(Result, _ForwardOnly.apply(compute, refusal, *tracked)) if tracked else compute()


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Any], refusal: str, *tracked: Tensor) -> Any:
        ctx.refusal = refusal
        return compute()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise UnsupportedError(ctx.refusal)
