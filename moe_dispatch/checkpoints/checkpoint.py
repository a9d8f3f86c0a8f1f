"""Reads a model's experts, and its other quantized linears, from named tensors."""

import operator
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any, Self, cast

import torch
from torch import Tensor

from ..api.weights import ExpertWeights
from ..base.activations import Activation
from ..base.devices import find_device
from ..base.errors import (
    FLOAT_DTYPES,
    InvalidInputError,
    UnsupportedError,
    check_count,
    check_dtype,
    dtype_name,
    summary,
)
from ..quant.tensor import QuantizedTensor
from .config import Config
from .experts import ExpertReader
from .families import Family, find_family, language_config, listed_family
from .files import Files
from .quantization import Quantization
from .routers import read_router
from .source import Source
from .tensors import Index, LayerTensors, Stored, find_linears

RELEASE_BYTES = 64 << 20  # The files are unmapped each time that this much has been decoded.
PIECES = 4  # A layer of floats is converted in this many, each a run of experts.


class Checkpoint:
    """Reads a model from what its config.json holds and its tensors, under the names that its files give them.

    tensors: a tensor may be asked for many times, so a lazy mapping should give views, as safetensors does.
    name: what errors call the checkpoint.
    """

    def __init__(self, config: Mapping[str, Any], tensors: Mapping[str, Tensor], name: str = "the checkpoint") -> None:
        for argument, value in (("config", config), ("tensors", tensors)):
            if not isinstance(value, Mapping):
                raise InvalidInputError(f"{argument} must be a mapping, got {summary(value)}")
        self._use(Source(name, Config(dict(config), f"{name}'s config: "), tensors))

    @classmethod
    def open(cls, folder_or_hub_name: str | os.PathLike[str], *, revision: str | None = None) -> Self:
        """Opens safetensors files. Each is downloaded and mapped only when it is needed."""
        checkpoint = cls.__new__(cls)
        Checkpoint._use(checkpoint, Files(folder_or_hub_name, revision))
        return checkpoint

    def _use(self, source: Source) -> None:
        self.source, self.tensors = source, source.tensors
        self._config = language_config(source.config)
        self._quantization = Quantization(source, source.config, self._config)
        self.is_quantized = self._quantization.is_described
        self._dtype = _float_dtype(source.config, self._config)
        self._layers: dict[int, LayerTensors] = {}
        self._decoded_bytes = 0

    @cached_property
    def blocks(self) -> dict[int, str]:
        """Maps each layer that has experts to the prefix of their names, such as "model.layers.3.mlp."."""
        return {layer: self._index.block(layer) for layer in self._index.blocks}

    def expert_names(self, layer: int) -> list[str]:
        """Returns the names of the tensors that `read_experts` reads."""
        return self._layer(layer).routed_names()

    def is_packed(self, layer: int) -> bool:
        return not self._layer(layer).routed(0, "down").holds_floats()

    def is_fused(self, layer: int) -> bool:
        return self._layer(layer).is_fused

    def read_experts(
        self,
        layer: int,
        *,
        device: torch.device | str | int = "cpu",
        activation: Activation | Callable[[Tensor], Tensor] | None = None,
        interleaved: bool | None = None,
    ) -> ExpertWeights:
        """Reads a layer's routed experts, still packed. The meta device gives their sizes, from the first expert's.

        activation, interleaved: what the model's code says, in place of what its family is known for. The caller then
            also answers for the sizes, and for any tensor of the experts' module that is no projection.
        """
        return self.convert_experts(layer, None, device=device, activation=activation, interleaved=interleaved)

    def convert_experts(
        self,
        layer: int,
        convert: Callable[[ExpertWeights], ExpertWeights] | None,
        *,
        device: torch.device | str | int = "cpu",
        activation: Activation | Callable[[Tensor], Tensor] | None = None,
        interleaved: bool | None = None,
    ) -> ExpertWeights:
        """Returns `convert` of what `read_experts` gives. Floats go through it a few experts at a time."""
        device, tensors = find_device(device, 'pass "cpu"'), self._layer(layer)
        family = self._family(tensors) if activation is None else listed_family(self._config)
        family = family if interleaved is None else replace(family, interleaved=interleaved)

        def read(experts: range) -> ExpertWeights:
            weights = self._read(tensors, family, experts, device, activation=activation).take_ownership()
            return convert(weights) if convert else weights

        def for_all(_: str, part: Tensor) -> Tensor:
            return part.new_empty(tensors.count, *part.shape[1:]) if part.dim() else part

        experts, size = range(tensors.count), -(-tensors.count // PIECES)
        if device.type == "meta":
            return read(experts[:1]).map_tensors(for_all)
        if convert is None or self.is_packed(layer):
            return read(experts)
        whole = None
        for some in (experts[first : first + size] for first in experts[::size]):
            piece = read(some)
            if (expert := _first_not_finite(piece)) is not None:
                raise InvalidInputError(f"{tensors}.{some[expert]} holds a weight that is not finite")
            whole = whole or piece.map_tensors(for_all).take_ownership()
            if (shapes := _expert_shapes(piece)) != _expert_shapes(whole):
                raise InvalidInputError(f"{tensors}.{some[0]} has {shapes}, but the first has {_expert_shapes(whole)}")
            for target, part in zip(whole.named_tensors().values(), piece.named_tensors().values(), strict=True):
                target[some.start : some.stop] = part
        return cast(ExpertWeights, whole)

    def read_layer(
        self,
        layer: int,
        *,
        device: torch.device | str | int = "cpu",
        experts: Iterable[int] | None = None,
        shared: bool | None = None,
    ) -> ExpertWeights:
        """Reads what `load` returns: these experts with their router, and the shared ones if asked."""
        if not isinstance(shared, int | None):
            raise InvalidInputError(f"shared must be True, False or None, got {summary(shared)}")
        device, tensors = find_device(device, 'pass "cpu"'), self._layer(layer)
        chosen = list(range(tensors.count)) if experts is None else _check_ids(experts, tensors.count)
        family = self._family(tensors)
        if shared:
            family.check_adds_shared(self._config)
        router = read_router(family.router, self._config, tensors) if family.router else None
        weights = self._read(tensors, family, chosen, device, with_shared=bool(shared))
        self.source.check_listed(tensors.is_part)
        weights.shared_undecided = shared is None and tensors.has_shared(self._config)
        weights.router = router and router.to(device)
        if experts is not None:
            local_expert = {expert: index for index, expert in enumerate(chosen)}
            expert_map = [local_expert.get(expert, -1) for expert in range(tensors.count)]
            weights.expert_map = torch.tensor(expert_map, dtype=torch.int32, device=device)
        return weights.take_ownership()

    def quantized_linears(self) -> dict[str, list[str]]:
        """Maps each quantized linear that is no routed expert to the tensors that `decode` reads. A bias is none."""
        return {module: list(stored.names.values()) for module, stored in self._linears.items()}

    def decode(self, module: str, dtype: torch.dtype | None = None) -> Tensor:
        """Returns the weight of one of `quantized_linears` as floats of [outputs, inputs], by default the config's."""
        check_dtype("dtype", dtype or self._dtype)
        if module not in self._linears:
            raise InvalidInputError(f"{self.source} has no quantized linear {summary(module)} beside its experts")
        weight = self._quantization.read(self._linears[module]).decode().to(dtype or self._dtype).contiguous()
        self._decoded_bytes += weight.nbytes
        if self._decoded_bytes > RELEASE_BYTES:
            self.source.release()
            self._decoded_bytes = 0
        return weight

    @cached_property
    def _index(self) -> Index:
        return Index(self.source)

    @cached_property
    def _linears(self) -> dict[str, Stored]:
        return find_linears(self.source)

    def _layer(self, layer: int) -> LayerTensors:
        check_count("layer", layer, 0)
        if layer not in self._layers:
            self._layers[layer] = LayerTensors(self.source, self._config, self._index, layer)
        return self._layers[layer]

    def _family(self, tensors: LayerTensors) -> Family:
        tensors.check_all_known()
        return find_family(self._config, self.source.config, tensors.is_fused)

    def _read(
        self,
        tensors: LayerTensors,
        family: Family,
        experts: Iterable[int],
        device: torch.device,
        *,
        with_shared: bool = False,
        activation: Activation | Callable[[Tensor], Tensor] | None = None,
    ) -> ExpertWeights:
        is_by_family = activation is None
        activation = family.activation_in(self._config, tensors.layer) if activation is None else activation
        if isinstance(activation, Activation) and activation.gated and not tensors.has_gate:
            tensors.check_all_known()  # The gate may be under a name that we don't know.
            raise InvalidInputError(f"{tensors} have no gate projection, but this family's {activation.name} is gated")
        if isinstance(activation, Activation) and tensors.has_gate and not activation.gated:
            raise UnsupportedError(f"{tensors} have a gate projection, but this family's activation is ungated")
        interleaved = family.interleaved and "gate_up" in tensors.roles
        reader = ExpertReader(tensors, self._quantization, activation, interleaved, self._dtype)
        weights = reader.read(list(experts), with_shared, device)
        self.source.release()
        if is_by_family:
            family.check_sizes(self._config, weights.w2.shape[1], weights.w2.shape[2], weights.shared)
        weights.weight_on_input = family.weight_on_input
        return weights


def _first_not_finite(weights: ExpertWeights) -> int | None:
    """Returns the first expert whose scales show that it was quantized from such a weight."""
    grids = [matrices.scales for matrices in weights.matrices() if isinstance(matrices, QuantizedTensor)]
    return min((int(e) for grid in grids for e in (~grid.float().isfinite()).flatten(1).any(1).nonzero()), default=None)


def _expert_shapes(weights: ExpertWeights) -> dict[str, list[int]]:
    return {name: list(tensor.shape[1:]) for name, tensor in weights.named_tensors().items()}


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
