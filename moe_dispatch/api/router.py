"""Holds a layer's own router."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..backend.problem import RouterSettings
from ..base.errors import InvalidInputError, check_tensor, summary
from .routing import TopK, route

TENSORS = ("weight", "logit_bias", "bias")
SETTINGS = tuple(field.name for field in fields(RouterSettings))


@dataclass(frozen=True, eq=False, kw_only=True)
class Router(RouterSettings):
    """Maps hidden states to logits linearly, then calls `route` with the other fields."""

    weight: Tensor  # [E, H]
    logit_bias: Tensor | None = None  # [E]
    bias: Tensor | None = None  # [E]

    def __call__(self, hidden: Tensor) -> TopK:
        check_tensor("hidden", hidden, beside=("the router", self.weight.device))
        if hidden.shape[-1:] != self.weight.shape[1:]:
            raise InvalidInputError(f"hidden must be [..., {self.weight.shape[1]}] to be routed, got {summary(hidden)}")
        dtype = torch.promote_types(hidden.dtype, self.weight.dtype)
        logit_bias = None if self.logit_bias is None else self.logit_bias.to(dtype)
        with _without_autocast(hidden.device.type):  # narrower logits would choose other experts
            logits = functional.linear(hidden.to(dtype), self.weight.to(dtype), logit_bias)
        return route(logits, bias=self.bias, **self.settings())

    def check(self, experts: int, hidden: int, device: torch.device) -> None:
        """Raises unless it can route for such a layer: what a call would, and for tensors that it would broadcast."""
        check_tensor("the router's weight", self.weight, shape={"E": experts, "H": hidden}, beside=("weights", device))
        if self.logit_bias is not None:
            check_tensor("logit_bias", self.logit_bias, shape={"E": experts}, beside=("weights", device))
        self(self.weight[:0])

    def to(self, device: torch.device | str | int) -> "Router":
        return self.map_tensors(lambda _, tensor: tensor.to(device=device))

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SETTINGS}

    def named_tensors(self) -> dict[str, Tensor]:
        return {f"router_{name}": getattr(self, name) for name in TENSORS if getattr(self, name) is not None}

    def map_tensors(self, change: Callable[[str, Tensor], Tensor]) -> "Router":
        changed: dict[str, Any] = {name: change(name, tensor) for name, tensor in self.named_tensors().items()}
        return replace(self, **{name.removeprefix("router_"): tensor for name, tensor in changed.items()})

    @classmethod
    def unflatten(cls, settings: RouterSettings, tensors: Mapping[str, Tensor]) -> "Router":
        parts: dict[str, Any] = {name: tensors.get(f"router_{name}") for name in TENSORS}
        return cls(**vars(settings), **parts)


def _without_autocast(device_type: str) -> AbstractContextManager[object]:
    is_on = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return torch.autocast(device_type, enabled=False) if is_on else nullcontext()
