"""Lets tensors that require grad through, and makes backward say that it is not supported."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from .errors import UnsupportedError

Result = TypeVar("Result")
REFUSAL = "moe_dispatch is for inference: backward through run, route or ops is not supported"


def needs_grad(*tensors: Tensor | None) -> list[Tensor]:
    """Returns those of the tensors that autograd would track."""
    return [t for t in tensors if t is not None and t.requires_grad] if torch.is_grad_enabled() else []


def forward_only(compute: Callable[[], Result], tracked: list[Tensor]) -> Result:
    """Joins `compute()` to `tracked` in the autograd graph, so that their gradients can't silently be missing."""
    return cast(Result, _ForwardOnly.apply(compute, *tracked)) if tracked else compute()


def refuse_backward_of(op: Any) -> None:
    """Does the same for a custom op. It raises when run, not when traced, so a trainable model compiles."""

    def setup(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.refusals = tree_map(_refusal_for, inputs)

    def backward(ctx: Any, gradient: Tensor, *others: Tensor) -> Any:
        return tree_map(lambda refusal: refusal and refusal(gradient), ctx.refusals)

    op.register_autograd(backward, setup_context=setup)


def _refusal_for(value: Any) -> Callable[[Tensor], Tensor] | None:
    is_tracked = isinstance(value, Tensor) and value.requires_grad
    return partial(_refusal, shape=value.shape, dtype=value.dtype) if is_tracked else None


@torch.library.custom_op("moe_dispatch::refuse_backward", mutates_args=())
def _refusal(gradient: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    raise UnsupportedError(REFUSAL)


@_refusal.register_fake
def _(gradient: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return gradient.new_empty(shape, dtype=dtype)


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Any], *tracked: Tensor) -> Any:
        return compute()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise UnsupportedError(REFUSAL)
