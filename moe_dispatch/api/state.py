"""Writes and reads a layer's `state_dict`. This is a stored format: every later release must read each version."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..backend.problem import RouterSettings
from ..base.errors import InvalidInputError, UnsupportedError, summary
from ..base.validation import validate
from ..layer.checks import check_experts
from ..layer.spec import LayerSpec, plain
from .router import Router
from .weights import ExpertWeights

VERSIONS = (1, 2)  # 2 adds weight_on_input, and is written only where that is set
DESCRIPTION = "description"  # JSON in a uint8 tensor, since safetensors holds nothing but tensors


@dataclass(frozen=True, kw_only=True)
class SavedSpec(LayerSpec):
    router: RouterSettings | None


def tensors_of(weights: ExpertWeights) -> dict[str, Tensor]:
    return weights.named_tensors() | (weights.router.named_tensors() if weights.router else {})


def describe(weights: ExpertWeights) -> dict[str, Any]:
    """Returns all that the tensors don't tell, as plain values. It lists them, so that a lost bias is noticed."""
    unsaved = ("layout", "prepared") if weights.weight_on_input else ("layout", "prepared", "weight_on_input")
    spec = {name: value for name, value in plain(weights.spec()).items() if name not in unsaved}
    router = weights.router and weights.router.settings()
    return {"version": 1 + weights.weight_on_input, **spec, "tensors": list(tensors_of(weights)), "router": router}


def save(weights: ExpertWeights) -> dict[str, Tensor]:
    """Returns the state, in the plain layout. Only a tensor that safetensors would refuse is copied."""
    weights = weights.restored()
    tensors = {name: tensor.detach() for name, tensor in tensors_of(weights).items()}
    for name in entangled(tensors):
        tensors[name] = tensors[name].clone(memory_format=torch.contiguous_format)
    text = bytearray(json.dumps(describe(weights)).encode())
    return {DESCRIPTION: torch.frombuffer(text, dtype=torch.uint8).clone(), **tensors}


def read(state: Mapping[str, Tensor], function: Callable[[Tensor], Tensor] | None = None) -> ExpertWeights:
    """Undoes `save`, and holds the tensors of `state`. `function` is the activation, if that is a callable."""
    spec = _read_spec(state)
    if missing := [name for name in spec.tensors if name not in state]:
        raise InvalidInputError(f"state lacks {', '.join(missing)}, which its description lists")
    if spec.activation is None and function is None:
        raise UnsupportedError(
            "state is of a layer whose activation is a callable, which is not saved; "
            "make a MoELayer with that activation, and call its load_state_dict"
        )
    tensors = {name: state[name] for name in spec.tensors}
    try:
        weights = ExpertWeights.unflatten(spec, tensors, function)
    except KeyError as error:
        raise InvalidInputError(f"state has a damaged {DESCRIPTION}: it does not list {error}") from None
    weights.router = Router.unflatten(spec.router, tensors) if spec.router else None
    check_experts(weights)
    weights.scheme(None)  # refuses a quant that doesn't fit the format
    return weights


def entangled(tensors: Mapping[str, Tensor]) -> list[str]:
    """Returns the names of the tensors that are not the whole of a storage of their own, in order."""
    names, seen = [], set()
    for name, tensor in tensors.items():
        storage = tensor.untyped_storage()
        if not tensor.is_contiguous() or tensor.nbytes != storage.nbytes() or storage in seen:
            names.append(name)
        seen.add(storage)
    return names


def _read_spec(state: Mapping[str, Tensor]) -> SavedSpec:
    if not isinstance(state, Mapping) or DESCRIPTION not in state:
        raise InvalidInputError(
            f"state must be a MoELayer's state_dict(), which has the key {DESCRIPTION!r}; got {summary(state)} without"
        )
    try:
        description = json.loads(bytes(state[DESCRIPTION].tolist()))
        version = description["version"]
    except (AttributeError, ValueError, TypeError, KeyError, RuntimeError):
        raise InvalidInputError(
            f"state's {DESCRIPTION} must be the uint8 JSON that state_dict() gave, got {summary(state[DESCRIPTION])}"
        ) from None
    if version not in VERSIONS:
        raise UnsupportedError(
            f"state has version {version!r}, but this release reads up to {VERSIONS[-1]}; upgrade moe_dispatch"
        )
    return validate(description, SavedSpec, f"state has a damaged {DESCRIPTION}", strict=False)
