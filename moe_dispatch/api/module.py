"""A layer's router and experts as a `torch.nn.Module`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..backend.derived import not_kept
from ..base.activations import Activation
from ..base.errors import InvalidInputError, check_device, check_dtype, dtype_name, summary
from ..quant.tensor import Matrices, layout_of
from ..runtime import arguments
from . import state
from .router import Router
from .run import run
from .weights import ExpertWeights


class MoELayer(nn.Module):
    """Routes tokens and runs their experts. It holds the tensors that it is given as buffers, and copies none.

    router: by default the weights' own, which `load` sets. Without one, each call must pass `topk`.
    """

    def __init__(self, weights: ExpertWeights | tuple[Matrices, Matrices], router: Router | None = None) -> None:
        super().__init__()
        weights = _rebuilt(arguments.as_weights(weights), lambda _, tensor: tensor.detach(), router)
        if isinstance(weights.activation, nn.Module):
            self.activation = weights.activation  # so that it is moved and saved
        self._held: dict[str, Tensor] = {}
        self._hold(weights)

    @classmethod
    def from_state_dict(cls, state_dict: Mapping[str, Tensor]) -> Self:
        """The layer that gave this `state_dict()`. It holds those tensors, where they are."""
        return cls(state.read(state_dict))

    @property
    def weights(self) -> ExpertWeights:
        """The buffers as `ExpertWeights`, with the router as their `.router`."""
        if assigned := [name for name, tensor in self._held.items() if self._buffers[name] is not tensor]:
            self._hold(_rebuilt(self._weights, lambda name, old: getattr(self, name) if name in assigned else old))
        return self._weights

    def forward(self, hidden: Tensor, topk: tuple[Tensor, Tensor] | None = None, **options: Any) -> Tensor:
        """`topk` replaces the router's choice. The options are those of `run`."""
        weights = self.weights
        if topk is None:
            if weights.router is None:
                raise InvalidInputError("topk must be given, as this layer has no router; or pass one to MoELayer")
            topk = weights.router(hidden)
        return run(hidden, weights, topk, **options)

    def extra_repr(self) -> str:
        weights = self.weights
        return repr(weights) + (f", k={weights.router.k}" if weights.router else "")

    def __setattr__(self, name: str, value: Any) -> None:
        stays_a_buffer = isinstance(value, nn.Parameter) and name in vars(self).get("_held", ())
        super().__setattr__(name, value.detach() if stays_a_buffer else value)

    def __getstate__(self) -> dict[str, Any]:
        plain = _plain(self.weights)
        tensors = state.tensors_of(plain)
        return {**super().__getstate__(), "_weights": plain, "_held": tensors, "_buffers": self._buffers | tensors}

    def _hold(self, weights: ExpertWeights) -> None:
        for name in self._held:
            del self._buffers[name]
        self._weights, self._held = weights, state.tensors_of(weights)
        self._buffers.update(self._held)

    @contextmanager
    def _set_aside(self) -> Iterator[None]:
        """Within it, `nn.Module`'s own methods see only what a subclass has added."""
        ours = {name: self._buffers.pop(name) for name in self._held}
        try:
            yield
        finally:
            self._buffers.update(ours)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """What `.to()`, `.cuda()`, `.half()` and their kind come to."""
        self._hold(_applied(self.weights, fn))
        with self._set_aside():
            super()._apply(fn, recurse)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in state.save(_plain(self.weights)).items()})
        with self._set_aside():
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Mapping[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        self._hold(self.weights)  # their attributes may have been assigned to
        left: list[str] = []
        with self._set_aside():
            super()._load_from_state_dict(state_dict, prefix, local_metadata, True, missing_keys, left, error_msgs)
        ours = {key.removeprefix(prefix): state_dict[key] for key in left}
        if ours.keys() & {state.DESCRIPTION, *self._held}:
            self._load(state.read(ours, _function_of(self.weights)), local_metadata.get("assign_to_params_buffers"))
        else:
            missing_keys += [prefix + name for name in (state.DESCRIPTION, *self._held)]
        unexpected_keys += [prefix + name for name in ours if name not in (state.DESCRIPTION, *self._held)]

    def _load(self, saved: ExpertWeights, assign: bool | None) -> None:
        """All of the layer or none of it."""
        current = self.weights
        _check_router(saved)
        if _outline(saved) != _outline(current):
            raise InvalidInputError(f"state is of {_outline(saved)}, but this layer is of {_outline(current)}")
        if assign:
            self._hold(saved)
        elif _can_overwrite(current, saved):
            for name, tensor in state.tensors_of(saved).items():
                self._held[name].copy_(tensor.detach())
        elif current.device.type == "meta":
            raise InvalidInputError("this layer is on the meta device, so pass assign=True to load_state_dict")
        else:
            copied = _rebuilt(saved, lambda _, tensor: tensor.detach().to(current.device, copy=True))
            copied = _applied(copied, lambda tensor: tensor.to(current.dtype))
            self._hold(copied.prepare() if current.layout_owner() else copied)


def _rebuilt(
    weights: ExpertWeights,
    change: Callable[[str, Tensor], Tensor],
    router: Router | None = None,
    dtype: torch.dtype | None = None,
) -> ExpertWeights:
    """The same layer, of other tensors."""
    if router is not None:
        if not isinstance(router, Router):
            raise InvalidInputError(f"router must be a moe_dispatch.Router, got {summary(router)}")
        weights = weights.with_matrices(weights.matrices())
        weights.router = router
    _check_router(weights)
    description = state.describe(weights) | {"dtype": dtype_name(dtype or weights.dtype)}
    tensors = {name: change(name, tensor) for name, tensor in state.tensors_of(weights).items()}
    return state.assemble(description, tensors, _function_of(weights), tuple(map(layout_of, weights.matrices())))


def _applied(weights: ExpertWeights, fn: Callable[[Tensor], Tensor]) -> ExpertWeights:
    """A cast reaches only unquantized matrices and the experts' biases. Everything moves."""
    target = fn(torch.empty(0, dtype=weights.dtype, device=weights.device))
    check_dtype("the dtype of a MoELayer", target.dtype)
    castable = ("bias13", "bias2") if weights.format else ("bias13", "bias2", "w13", "gate", "up", "w2")

    def apply(name: str, tensor: Tensor) -> Tensor:
        is_cast = fn(tensor.new_empty(0)).dtype != tensor.dtype
        return tensor.to(target.device) if is_cast and name not in castable else fn(tensor)

    return _rebuilt(weights if target.device == weights.device else _plain(weights), apply, dtype=target.dtype)


def _plain(weights: ExpertWeights) -> ExpertWeights:
    """Out of any backend's own layout."""
    with not_kept():
        return weights.restored() if weights.layout_owner() else weights


def _function_of(weights: ExpertWeights) -> Callable[[Tensor], Tensor] | None:
    return None if isinstance(weights.activation, Activation) else weights.activation


def _check_router(weights: ExpertWeights) -> None:
    if weights.router is None:
        return
    weights.router._check()
    check_device("router", weights.router.weight.device, "weights", weights.device)
    held, hidden, _ = weights.w2.shape
    wanted = [held - weights.shared if weights.expert_map is None else len(weights.expert_map), hidden]
    if list(weights.router.weight.shape) != wanted:
        raise InvalidInputError(f"router: weight must be [E, H] = {wanted}, got {list(weights.router.weight.shape)}")


def _outline(weights: ExpertWeights) -> str:
    """What a state must have in common with the layer that loads it."""
    held, hidden, intermediate = weights.w2.shape
    sizes = f"E={held - weights.shared}, shared={weights.shared}, H={hidden}, I={intermediate}"
    return f"{sizes} {'with' if weights.router else 'without'} a router"


def _can_overwrite(current: ExpertWeights, saved: ExpertWeights) -> bool:
    ours, theirs = state.tensors_of(current), state.tensors_of(saved)
    if state.describe(current) != state.describe(saved) or current.layout_owner() or state.entangled(ours):
        return False
    return all(
        (tensor.shape, tensor.dtype) == (theirs[name].shape, theirs[name].dtype)
        and not tensor.is_meta
        and not tensor.is_inference()
        for name, tensor in ours.items()
    )
