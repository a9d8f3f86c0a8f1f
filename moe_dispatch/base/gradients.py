"""Lets tensors that require grad through, and makes backward say that it is not supported."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch import Tensor

from .errors import UnsupportedError

Result = TypeVar("Result")


def needs_grad(*tensors: Tensor | None) -> list[Tensor]:
    """Returns those of the tensors that autograd would track."""
    return [t for t in tensors if t is not None and t.requires_grad] if torch.is_grad_enabled() else []


def forward_only(compute: Callable[[], Result], tracked: list[Tensor]) -> Result:
    """Joins `compute()` to `tracked` in the autograd graph, so that their gradients can't silently be missing."""
    return cast(Result, _ForwardOnly.apply(compute, *tracked)) if tracked else compute()


def refuse_backward_of(op: Any) -> None:
    """Does the same for a custom op. It raises when run, not when traced, so a trainable model compiles."""

    def setup(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.inputs = [[_shape_of(t) for t in x] if _is_tensors(x) else _shape_of(x) for x in inputs]

    def backward(ctx: Any, gradient: Tensor, *others: Tensor) -> tuple[Any, ...]:
        def refusal(like: tuple[torch.Size, torch.dtype] | None) -> Tensor | None:
            return None if like is None else _refusal(gradient, *like)

        return tuple([refusal(t) for t in x] if isinstance(x, list) else refusal(x) for x in ctx.inputs)

    op.register_autograd(backward, setup_context=setup)


def _is_tensors(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, Tensor) for item in value)


def _shape_of(value: Any) -> tuple[torch.Size, torch.dtype] | None:
    return (value.shape, value.dtype) if isinstance(value, Tensor) and value.requires_grad else None


@torch.library.custom_op("moe_dispatch::refuse_backward", mutates_args=())
def _refusal(gradient: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    _refuse_backward()


@_refusal.register_fake
def _(gradient: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return gradient.new_empty(shape, dtype=dtype)


def _refuse_backward() -> NoReturn:
    raise UnsupportedError("moe_dispatch is for inference: backward through run, route or ops is not supported")


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Any], *tracked: Tensor) -> Any:
        return compute()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        _refuse_backward()
