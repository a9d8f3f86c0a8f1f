"""Turns a folder or a hub name into `ExpertWeights`."""

import operator
import os
from collections.abc import Iterable
from itertools import islice
from typing import Any

import torch

from ..api.weights import ExpertWeights
from ..base.devices import find_device
from ..base.errors import FLOAT_DTYPES, InvalidInputError, UnsupportedError, check_count, dtype_name, summary
from .config import Config
from .experts import ExpertReader
from .families import find_family, language_config
from .files import Files
from .quantization import Quantization
from .routers import read_router
from .tensors import LayerTensors


def load(
    folder_or_hub_name: str | os.PathLike[str],
    layer: int,
    *,
    device: torch.device | str | int = "cpu",
    experts: Iterable[int] | None = None,
    shared: bool | None = None,
    revision: str | None = None,
) -> ExpertWeights:
    """Reads the experts of one layer of a safetensors checkpoint, still packed, with a `.router` for known families.

    experts: the ids to read, in the order of the local experts. `run` still takes global ids, and skips the others.
    shared: True reads the shared experts too, and False leaves them to the caller. None also leaves them, but
        `MoELayer` then refuses a layer that has any.
    revision: a branch, tag or commit on the hub.
    """
    check_count("layer", layer, 0)
    if not isinstance(shared, int | None):
        raise InvalidInputError(f"shared must be True, False or None, got {summary(shared)}")
    device = find_device(device, 'pass "cpu"')
    files = Files(folder_or_hub_name, revision)
    outer, config = files.config, language_config(files.config)
    quantization = Quantization(files, outer, config)
    tensors = LayerTensors(files, config, layer)
    chosen = list(range(tensors.count)) if experts is None else _check_ids(experts, tensors.count)

    family = find_family(config, outer, tensors.is_fused)
    activation = family.activation(config)
    has_gate = tensors.roles & {"gate", "gate_up"}
    if activation.gated and not has_gate:
        raise InvalidInputError(f"{tensors} have no gate projection, but this family's {activation.name} is gated")
    if has_gate and not activation.gated:
        raise UnsupportedError(f"{tensors} have a gate projection, but this family's activation is ungated")
    if shared:
        family.check_adds_shared(config)
    interleaved = family.interleaved and "gate_up" in tensors.roles
    router = read_router(family.router, config, tensors) if family.router else None

    reader = ExpertReader(tensors, quantization, activation, interleaved, _float_dtype(outer, config))
    weights = reader.read(chosen, bool(shared), device)
    files.check_listed(tensors.is_part)
    family.check_sizes(config, weights.w2.shape[1], weights.w2.shape[2], weights.shared)
    weights.weight_on_input = family.weight_on_input
    weights.shared_undecided = shared is None and tensors.has_shared(config)
    weights.router = router and router.to(device)
    if experts is not None:
        local_expert = {expert: index for index, expert in enumerate(chosen)}
        expert_map = [local_expert.get(expert, -1) for expert in range(tensors.count)]
        weights.expert_map = torch.tensor(expert_map, dtype=torch.int32, device=device)
    return weights.take_ownership()


def read_config(folder_or_hub_name: str | os.PathLike[str], *, revision: str | None = None) -> Config:
    """Returns the language model's config, as `load` reads it. From the hub it downloads only config.json."""
    return language_config(Files(folder_or_hub_name, revision).config)


def _float_dtype(*configs: Config) -> torch.dtype:
    """Returns the dtype that quantized weights stand for."""
    names = [config.values.get(key) for config in configs for key in ("dtype", "torch_dtype")]
    return next((dtype for name in names for dtype in FLOAT_DTYPES if dtype_name(dtype) == name), torch.bfloat16)


def _check_ids(experts: Any, count: int) -> list[int]:
    try:
        given = list(islice(experts.tolist() if isinstance(experts, torch.Tensor) else experts, count + 1))
        ids = [operator.index(expert) for expert in given]
    except TypeError:
        raise InvalidInputError(f"experts must be a sequence of integer ids, got {summary(experts)}") from None
    if any(isinstance(expert, bool) for expert in given):
        raise InvalidInputError("experts must be a sequence of integer ids, got a mask")
    if not ids or len(set(ids)) < len(ids) or min(ids) < 0 or max(ids) >= count:
        raise InvalidInputError(f"experts must be one or more distinct ids from 0 to {count - 1}, got {ids}")
    return ids
