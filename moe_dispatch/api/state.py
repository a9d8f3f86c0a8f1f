"""A layer as named tensors and a description. This is a stored format: every later release must read each version."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, fields
from typing import Any

import torch
from torch import Tensor

from ..base.activations import Activation
from ..base.errors import FLOAT_DTYPES, InvalidInputError, UnsupportedError, check_tensor, dtype_name, summary
from ..quant.formats import Format
from ..quant.tensor import Layout, Matrices, QuantizedTensor
from .router import Router
from .weights import ExpertWeights

VERSION = 1
DESCRIPTION = "description"  # JSON in a uint8 tensor, since safetensors holds nothing but tensors
ROUTER_TENSORS = ("weight", "logit_bias", "bias")
DTYPES = {dtype_name(dtype): dtype for dtype in FLOAT_DTYPES}


def tensors_of(weights: ExpertWeights) -> dict[str, Tensor]:
    named: dict[str, Tensor | None] = {}
    for name, matrices in zip(_matrix_names(isinstance(weights.w13, tuple)), weights.matrices(), strict=True):
        parts = {"data": matrices} if isinstance(matrices, Tensor) else matrices.parts()
        named |= {name if part == "data" else f"{name}_{part}": tensor for part, tensor in parts.items()}
    scale13, scale2 = weights.input_scales or (None, None)
    named |= {"bias13": weights.bias13, "bias2": weights.bias2, "input_scale13": scale13, "input_scale2": scale2}
    named["expert_map"] = weights.expert_map
    if weights.router is not None:
        named |= {f"router_{name}": getattr(weights.router, name) for name in ROUTER_TENSORS}
    return {name: tensor for name, tensor in named.items() if tensor is not None}


def describe(weights: ExpertWeights) -> dict[str, Any]:
    """All that the tensors don't tell, as plain values."""
    rule = [field.name for field in fields(Router) if field.name not in ROUTER_TENSORS]
    return {
        "version": VERSION,
        "tensors": list(tensors_of(weights)),  # so that a lost bias is noticed
        "dtype": dtype_name(weights.dtype),
        "format": weights.format and asdict(weights.format),
        "quant": weights._quant,
        "activation": asdict(weights.activation) if isinstance(weights.activation, Activation) else None,
        "interleaved": weights.interleaved,
        "shared": weights.shared,
        "router": weights.router and {name: getattr(weights.router, name) for name in rule},
    }


def assemble(
    description: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    function: Callable[[Tensor], Tensor] | None,
    layouts: tuple[Layout | None, ...] = (None, None, None),
) -> ExpertWeights:
    """The inverse of `describe` and `tensors_of`. `function` is the activation, if the description has none."""

    def read_matrices(name: str, layout: Layout | None) -> Matrices:
        if description["format"] is None:
            return tensors[name]
        return QuantizedTensor(
            tensors[name],
            tensors[f"{name}_scales"],
            Format(**description["format"]),
            dtype=DTYPES[description["dtype"]],
            zero_points=tensors.get(f"{name}_zero_points"),
            global_scales=tensors.get(f"{name}_global_scales"),
            layout=layout,
        )

    activation = function if description["activation"] is None else Activation(**description["activation"])
    if activation is None:
        raise UnsupportedError(
            "state is of a layer whose activation is a callable, which is not saved; "
            "make a MoELayer with that activation, and call its load_state_dict"
        )
    *w13, w2 = map(read_matrices, _matrix_names("gate" in tensors), layouts)
    weights = ExpertWeights(
        (w13[0], w13[1]) if len(w13) == 2 else w13[0],
        w2,
        activation=activation,
        bias13=tensors.get("bias13"),
        bias2=tensors.get("bias2"),
        interleaved=description["interleaved"],
        shared=description["shared"],
        input_scales=(tensors["input_scale13"], tensors["input_scale2"]) if "input_scale13" in tensors else None,
        expert_map=tensors.get("expert_map"),
    )
    weights._quant = description["quant"]
    if description["router"] is not None:
        parts: dict[str, Any] = {name: tensors.get(f"router_{name}") for name in ROUTER_TENSORS}
        weights.router = Router(**parts, **description["router"])
    return weights


def save(weights: ExpertWeights) -> dict[str, Tensor]:
    """Takes weights in the plain layout. Only a tensor that safetensors would refuse is copied."""
    tensors = tensors_of(weights)
    for name in entangled(tensors):
        tensors[name] = tensors[name].clone(memory_format=torch.contiguous_format)
    text = bytearray(json.dumps(describe(weights)).encode())
    return {DESCRIPTION: torch.frombuffer(text, dtype=torch.uint8).clone(), **tensors}


def read(state: Mapping[str, Tensor], function: Callable[[Tensor], Tensor] | None = None) -> ExpertWeights:
    """The inverse of `save`. It holds the tensors of `state`."""
    description = _read_description(state)
    try:
        if missing := [name for name in description["tensors"] if name not in state]:
            raise InvalidInputError(f"state lacks {', '.join(missing)}, which its description lists")
        weights = assemble(description, {name: state[name] for name in description["tensors"]}, function)
    except (KeyError, TypeError) as error:
        raise InvalidInputError(f"state has a damaged {DESCRIPTION}: {error!r}") from None
    weights.scheme(None)  # refuses a quant that doesn't fit the format
    return weights


def entangled(tensors: Mapping[str, Tensor]) -> list[str]:
    """The names of the tensors that are not the whole of a storage of their own, in order."""
    names, seen = [], set()
    for name, tensor in tensors.items():
        storage = tensor.untyped_storage()
        if not tensor.is_contiguous() or tensor.nbytes != storage.nbytes() or storage in seen:
            names.append(name)
        seen.add(storage)
    return names


def _read_description(state: Mapping[str, Tensor]) -> dict[str, Any]:
    if not isinstance(state, Mapping) or DESCRIPTION not in state:
        raise InvalidInputError(
            f"state must be a MoELayer's state_dict(), which has the key {DESCRIPTION!r}; got {summary(state)} without"
        )
    check_tensor(DESCRIPTION, state[DESCRIPTION])
    try:
        description: dict[str, Any] = json.loads(bytes(state[DESCRIPTION].tolist()))
        version = description["version"]
    except (ValueError, TypeError, KeyError, NotImplementedError):
        raise InvalidInputError(
            f"state's {DESCRIPTION} must be the uint8 JSON that state_dict() gave, got {summary(state[DESCRIPTION])}"
        ) from None
    if version != VERSION:
        raise UnsupportedError(f"state has version {version!r}, but this release reads {VERSION}; upgrade moe_dispatch")
    return description


def _matrix_names(is_pair: bool) -> tuple[str, ...]:
    return ("gate", "up", "w2") if is_pair else ("w13", "w2")
