"""Wraps a layer's router and experts as a `torch.nn.Module`."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..base.activations import Activation
from ..base.errors import InvalidInputError, check_dtype, summary
from ..layer.checks import check_experts
from ..layer.experts import MATRICES
from ..quant.tensor import Matrices
from . import state
from .router import Router
from .run import as_weights, run
from .weights import ExpertWeights


class MoELayer(nn.Module):
    """Routes tokens and runs their experts. It holds the tensors that it is given as buffers, and copies none.

    router: by default the weights' own, which `load` sets. Without one, each call must pass `topk`.
    """

    _weights: ExpertWeights

    def __init__(self, weights: ExpertWeights | tuple[Matrices, Matrices], router: Router | None = None) -> None:
        super().__init__()
        weights = copy.copy(as_weights(weights))
        if weights.shared_undecided:
            raise InvalidInputError(
                "weights: this layer of the model also has shared experts, which load() left out. "
                "Pass it shared=True to run them here, or shared=False if you add them yourself"
            )
        weights.router = router or weights.router
        self._held: dict[str, Tensor] = {}
        self._hold(weights)

    @classmethod
    def from_state_dict(cls, state_dict: Mapping[str, Tensor]) -> Self:
        """Returns the layer that gave this `state_dict()`, with its own copy of the tensors."""
        return cls(state.read(state_dict).map_tensors(lambda _, tensor: tensor.detach().clone()).take_ownership())

    @property
    def weights(self) -> ExpertWeights:
        """Returns the buffers as `ExpertWeights`, with the router as their `.router`."""
        if assigned := [name for name, tensor in self._held.items() if self._buffers[name] is not tensor]:
            self._hold(self._weights.map_tensors(lambda name, old: getattr(self, name) if name in assigned else old))
        return self._weights

    def forward(self, hidden: Tensor, topk: tuple[Tensor, Tensor] | None = None, **options: Any) -> Tensor:
        """Runs the layer. `topk` replaces the router's choice, and the options are those of `run`."""
        weights = self.weights
        if topk is None:
            if weights.router is None:
                raise InvalidInputError("topk must be given, as this layer has no router; or pass one to MoELayer")
            topk = weights.router(hidden)
        return run(hidden, weights, topk, **options)

    def extra_repr(self) -> str:
        weights = self.weights
        return repr(weights) + (f", k={weights.router.k}" if weights.router else "")

    def __getattr__(self, name: str) -> Any:
        if _is_setting(self, name) and name not in self._buffers:
            return getattr(self.weights, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Passes on what is assigned to a tensor or a setting of the layer, which would otherwise have no effect."""
        if name in vars(self).get("_held", ()):
            self._buffers[name] = value  # even a Parameter
        elif name in ("router_bias", "router_logit_bias") and self.weights.router:
            self.router = replace(self.weights.router, **{name.removeprefix("router_"): value})
        elif _is_setting(self, name, value):
            changed = copy.copy(self.weights)
            setattr(changed, name, Activation(value) if name == "activation" and isinstance(value, str) else value)
            if name == "quant" and changed.scheme(value) and not changed.format:
                raise InvalidInputError("quant needs packed weights, but these are floats; use .weights.quantize(name)")
            self._hold(changed)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        weights = self.weights
        others = {name: tensor for name, tensor in self._buffers.items() if name not in self._held}
        return {**super().__getstate__(), "_weights": weights, "_held": {}, "_buffers": others}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        self._hold(self._weights)

    def _hold(self, weights: ExpertWeights) -> None:
        """Makes these the layer. The buffers don't persist, so `nn.Module` saves and loads only what others add."""
        check_experts(weights)
        _check_router(weights)
        tensors = state.tensors_of(weights)
        self._buffers.update(tensors)
        self._non_persistent_buffers_set.update(tensors)
        dropped = self._held.keys() - tensors.keys()
        vars(self).update(_weights=weights, _held=tensors)
        for name in dropped:
            delattr(self, name)
        self._modules.pop("activation", None)
        if isinstance(weights.activation, nn.Module):
            self._modules["activation"] = weights.activation  # so that it is moved and saved

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Does the work of `.to()`, `.cuda()`, `.half()` and their kind."""
        self._hold(_applied(self.weights, fn))
        done = {id(tensor) for tensor in self._held.values()}
        super()._apply(lambda tensor: tensor if id(tensor) in done else fn(tensor), recurse)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in state.save(self.weights).items()})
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
        super()._load_from_state_dict(state_dict, prefix, local_metadata, True, missing_keys, left, error_msgs)
        ours = {key.removeprefix(prefix): state_dict[key] for key in left}
        if ours.keys() & {state.DESCRIPTION, *self._held}:
            activation = self._weights.activation
            saved = state.read(ours, None if isinstance(activation, Activation) else activation)
            self._load(saved, local_metadata.get("assign_to_params_buffers"))
        else:
            missing_keys += [prefix + name for name in (state.DESCRIPTION, *self._held)]
        unexpected_keys += [prefix + name for name in ours if name not in (state.DESCRIPTION, *self._held)]

    def _load(self, saved: ExpertWeights, assign: bool | None) -> None:
        """Takes all of the saved layer, or none of it."""
        current = self._weights
        _check_router(saved)
        if _outline(saved) != _outline(current):
            raise InvalidInputError(f"state is of {_outline(saved)}, but this layer is of {_outline(current)}")
        if assign:
            self._hold(saved)
        elif _can_overwrite(current, saved):
            for name, tensor in state.tensors_of(saved).items():
                self._held[name].detach().copy_(tensor.detach())
        elif current.device.type == "meta":
            raise InvalidInputError("this layer is on the meta device, so pass assign=True to load_state_dict")
        else:
            copied = saved.map_tensors(lambda _, tensor: tensor.detach().to(current.device, copy=True))
            copied = _applied(copied, lambda tensor: tensor.to(current.dtype)).take_ownership()
            self._hold(copied.prepare() if current.prepared else copied)


def _is_setting(layer: MoELayer, name: str, value: Any = None) -> bool:
    """Tells a setting of the layer from a subclass's own attribute, such as a module called `shared` or `router`."""
    if "_weights" not in vars(layer) or name not in ("router", *vars(vars(layer)["_weights"])):
        return False
    return name == "activation" or not (isinstance(value, nn.Module) or name in vars(layer)["_modules"])


@torch.no_grad()
def _applied(weights: ExpertWeights, fn: Callable[[Tensor], Tensor]) -> ExpertWeights:
    """Moves every tensor as `fn` does, but casts only unquantized matrices and the experts' biases."""
    target = fn(torch.empty(0, dtype=weights.dtype, device=weights.device))
    check_dtype("the dtype of a MoELayer", target.dtype)
    castable, moves = ("bias13", "bias2", *(() if weights.format else MATRICES)), target.device != weights.device

    def apply(name: str, tensor: Tensor) -> Tensor:
        is_cast = fn(tensor.new_empty(0)).dtype != tensor.dtype
        result = tensor.to(target.device) if is_cast and name not in castable else fn(tensor)
        return result.requires_grad_() if tensor.requires_grad and result is not tensor else result

    result = (weights.restored() if moves else weights).map_tensors(apply, target.dtype)
    return result.take_ownership() if moves else result


def _check_router(weights: ExpertWeights) -> None:
    if weights.router is None:
        return
    if not isinstance(weights.router, Router):
        raise InvalidInputError(f"router must be a moe_dispatch.Router, got {summary(weights.router)}")
    held, hidden, _ = weights.w2.shape
    experts = held - weights.shared if weights.expert_map is None else len(weights.expert_map)
    weights.router.check(experts, hidden, weights.device)


def _outline(weights: ExpertWeights) -> str:
    """Describes what a state must have in common with the layer that loads it."""
    return f"{weights.sizes()} {'with' if weights.router else 'without'} a router"


def _can_overwrite(current: ExpertWeights, saved: ExpertWeights) -> bool:
    ours, theirs = state.tensors_of(current), state.tensors_of(saved)
    if state.describe(current) != state.describe(saved) or current.layout_owner():
        return False
    padded = [name for name in ours if current.prepared and name.endswith("_scales") and all(ours[name].stride())]
    return set(state.entangled(ours)) <= set(padded) and all(
        (tensor.shape, tensor.dtype) == (theirs[name].shape, theirs[name].dtype)
        and not tensor.is_meta
        and not tensor.is_inference()
        for name, tensor in ours.items()
    )
