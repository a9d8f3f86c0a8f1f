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
from ..ops.sizes import with_padding
from ..quant.tensor import Matrices
from . import state
from .router import Router
from .run import as_weights, run
from .weights import ExpertWeights


class MoELayer(nn.Module):
    """Routes tokens and runs their experts. It holds the tensors that it is given, and copies none.

    Those that are `nn.Parameter`s become its parameters, and the others its buffers.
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
        """Returns the tensors as `ExpertWeights`, with the router as their `.router`."""
        if assigned := [name for name, tensor in self._held.items() if self._home(name)[name] is not tensor]:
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
        if _is_setting(self, name) and name not in self._home(name):
            return getattr(self.weights, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Passes on what is assigned to a tensor or a setting of the layer, which would otherwise have no effect."""
        if name in vars(self).get("_held", ()) and state.tensors_of(self._weights).get(name) is not self._held[name]:
            self._hold(self.weights)  # An earlier assignment to `.weights` must not outlast this one.
        if name in vars(self).get("_held", ()) and isinstance(value, Tensor | None):
            self._register(name, value)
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
        others = {
            kind: {name: tensor for name, tensor in vars(self)[kind].items() if name not in self._held}
            for kind in ("_parameters", "_buffers")
        }
        return {**super().__getstate__(), "_weights": weights, "_held": {}, **others}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        self._hold(self._weights)

    def _hold(self, weights: ExpertWeights) -> None:
        """Makes these the layer. The buffers don't persist, since `state` saves and loads them."""
        check_experts(weights)
        _check_router(weights)
        tensors = state.tensors_of(weights)
        for name, tensor in tensors.items():
            if self._home(name).get(name) is not tensor:  # functional_call puts plain tensors among the parameters
                self._register(name, tensor)
        self._non_persistent_buffers_set.update(tensors)
        self._non_persistent_buffers_set.difference_update(self._parameters)  # torch.export would drop them
        dropped = self._held.keys() - tensors.keys()
        vars(self).update(_weights=weights, _held=tensors)
        for name in dropped:
            delattr(self, name)
        self._modules.pop("activation", None)
        if isinstance(weights.activation, nn.Module):
            self._modules["activation"] = weights.activation  # so that it is moved and saved

    def _home(self, name: str) -> dict[str, Any]:
        return self._parameters if name in self._parameters else self._buffers

    def _register(self, name: str, tensor: Any) -> None:
        home: dict[str, Any] = self._parameters if isinstance(tensor, nn.Parameter) else self._buffers
        if home is not self._home(name):
            self._home(name).pop(name, None)
        home[name] = tensor

    def _held_parameters(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self._held.items() if name in self._parameters}

    def _replace(self, weights: ExpertWeights, *, in_place: bool) -> None:
        """Holds these tensors for the present ones. Parameters stay parameters, and `in_place` the same objects."""

        def like_old(name: str, new: Tensor) -> Tensor:
            if not isinstance(old := self._held.get(name), nn.Parameter) or new is old:
                return new
            if not (in_place and torch._has_compatible_shallow_copy_type(old, new)):
                return nn.Parameter(new, old.requires_grad and not (weights.format and name.startswith(MATRICES)))
            gradient, old.grad, old.data = old.grad, None, new.detach()
            old.grad = None if gradient is None else gradient.to(new)
            return old

        self._hold(weights.map_tensors(like_old) if self._held_parameters() else weights)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Does the work of `.to()`, `.cuda()`, `.half()` and their kind."""
        self._replace(_applied(self.weights, fn), in_place=True)
        gradients = [parameter.grad for parameter in self._held_parameters().values()]
        done = {id(tensor) for tensor in (*self._held.values(), *gradients)}
        super()._apply(lambda tensor: tensor if id(tensor) in done else fn(tensor), recurse)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        saved = state.save(self.weights)
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if keep_vars and not self.weights.layout_owner():
            saved |= self._held_parameters()
        destination.update({prefix + name: tensor for name, tensor in saved.items()})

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
        # `nn.Module` would write the parameters before anything is checked.
        withheld = [prefix + name for name in self._held_parameters()]
        ours = {key.removeprefix(prefix): state_dict.pop(key) for key in withheld if key in state_dict}
        missing: list[str] = []
        left: list[str] = []
        super()._load_from_state_dict(state_dict, prefix, local_metadata, True, missing, left, error_msgs)
        missing_keys += [key for key in missing if key not in withheld]
        ours |= {key.removeprefix(prefix): state_dict[key] for key in left}
        known = [state.DESCRIPTION, *self._held]
        if ours.keys() & known:
            activation = self._weights.activation
            saved = state.read(ours, None if isinstance(activation, Activation) else activation)
            self._load(saved, local_metadata.get("assign_to_params_buffers"))
            known = [state.DESCRIPTION, *state.tensors_of(saved)]  # `prepare` may have split w13 since
        else:
            missing_keys += [prefix + name for name in known]
        unexpected_keys += [prefix + name for name in ours if name not in known]

    def _load(self, saved: ExpertWeights, assign: bool | None) -> None:
        """Takes all of the saved layer, or none of it."""
        current = self._weights
        _check_router(saved)
        if _outline(saved) != _outline(current):
            raise InvalidInputError(f"state is of {_outline(saved)}, but this layer is of {_outline(current)}")
        if assign:
            self._replace(saved, in_place=False)
        elif _can_overwrite(current, saved):
            for name, tensor in state.tensors_of(saved).items():
                self._held[name].detach().copy_(tensor.detach())
        elif current.device.type == "meta":
            raise InvalidInputError("this layer is on the meta device, so pass assign=True to load_state_dict")
        else:
            copied = saved.map_tensors(lambda _, tensor: tensor.detach().to(current.device, copy=True))
            copied = _applied(copied, lambda tensor: tensor.to(current.dtype)).take_ownership()
            self._replace(copied.prepare() if current.prepared else copied, in_place=saved.format == current.format)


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
    whole = {name: with_padding(tensor) if current.prepared else tensor for name, tensor in ours.items()}
    return not state.entangled(whole) and all(
        (tensor.shape, tensor.dtype) == (theirs[name].shape, theirs[name].dtype)
        and not tensor.is_meta
        and not tensor.is_inference()
        for name, tensor in ours.items()
    )
