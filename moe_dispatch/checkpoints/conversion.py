"""Quantizes a checkpoint's routed experts from folder to folder, a layer at a time."""

import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ..api.weights import ExpertWeights
from ..base.errors import InvalidInputError
from .checkpoint import Checkpoint
from .files import CONFIG, INDEX, Files
from .stock import GUARD_KEY, guard, with_entry
from .writer import name_experts, quantization_config, quantize_to_save

Shard = dict[str, Tensor]
SHARD_BYTES = 256 << 20  # of the tensors that are only copied


@dataclass(frozen=True)
class Conversion:
    checkpoint: Checkpoint  # of files
    layers: Sequence[int]
    quant: str
    group_size: int | None
    device: torch.device  # where to quantize

    def write(self, target: Path, begin: Callable[[str], None]) -> dict[str, Any]:
        """Makes the folder, whole or not at all, and returns what its config.json holds.

        begin: called before each layer, and once more before the rest.
        """
        source = self.checkpoint.source
        if self.checkpoint.is_quantized:
            raise InvalidInputError(f"{source} has a quantization_config already; start from the model in floats")
        try:
            target = target.expanduser().resolve()
            if target.exists() and (not target.is_dir() or any(target.iterdir())):
                raise InvalidInputError(f"{target} exists and is no empty folder; remove it, or name another")
            target.parent.mkdir(parents=True, exist_ok=True)
            is_new = not target.exists()  # Otherwise it may be a mount point or a shell's folder, and must stay.
            with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent if is_new else target) as top:
                folder = Path(top, "model")  # Unlike its parent, it gets the user's usual permissions.
                folder.mkdir()
                config = self._fill(folder, begin)
                for path in [folder] if is_new else list(folder.iterdir()):
                    path.replace(target / path.relative_to(folder))
        except (OSError, SafetensorError) as error:
            raise InvalidInputError(f"{target} can't be written: {error}") from error
        return config

    def _fill(self, folder: Path, begin: Callable[[str], None]) -> dict[str, Any]:
        files, shards, layers = cast(Files, self.checkpoint.source), Shards(folder), {}
        files.copy_others(folder)
        for layer in self.layers:
            begin(f"quantizing layer {layer}")
            layers[self.checkpoint.blocks[layer]] = self._convert(layer, shards)
        begin("copying the other tensors")
        for shard in self._others():
            shards.add(shard)
        files.check_listed(lambda name: True)
        values = {key: value for key, value in files.config.values.items() if key != GUARD_KEY}  # It names a file.
        config = guard(
            with_entry(values, "quantization_config", quantization_config(layers, values)),
            is_fused=self.checkpoint.is_fused(self.layers[0]),
            has_floats=len(layers) < len(self.checkpoint.blocks),
        )
        _write_json(folder / CONFIG, config)
        shards.finish()
        return config

    def _convert(self, layer: int, shards: "Shards") -> ExpertWeights:
        """Writes one layer, and returns its weights on the meta device."""
        checkpoint, block = self.checkpoint, self.checkpoint.blocks[layer]
        # Only fused tensors need a known family, for the order of their rows. Any activation does for the others.
        activation = None if checkpoint.is_fused(layer) else torch.clone
        convert = partial(quantize_to_save, quant=self.quant, group_size=self.group_size)
        weights = checkpoint.convert_experts(layer, convert, device=self.device, activation=activation).to("cpu")
        is_short = any(".w2." in name for name in checkpoint.expert_names(layer))
        shards.add(name_experts(weights, block, checkpoint.source.config.values, is_short))
        return weights.to("meta")

    def _others(self) -> Iterator[Shard]:
        """Yields the tensors that stay as they are, as views of the mapped files."""
        converted = {name for layer in self.layers for name in self.checkpoint.expert_names(layer)}
        shard: Shard = {}
        nbytes = 0
        for name in sorted(self.checkpoint.tensors.keys() - converted):
            if shard and nbytes + self.checkpoint.tensors[name].nbytes > SHARD_BYTES:
                yield shard
                shard.clear()
                self.checkpoint.source.release()
                nbytes = 0
            shard[name] = self.checkpoint.tensors[name]
            nbytes += shard[name].nbytes
        if shard:
            yield shard


class Shards:
    """Writes safetensors files and their index."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._nbytes = folder, 0
        self._names: dict[Path, list[str]] = {}

    def add(self, shard: Shard) -> None:
        path = self._folder / f"model-{len(self._names) + 1:05}"
        save_file(shard, path, {"format": "pt"})
        path.chmod(self._folder.stat().st_mode & 0o666)  # safetensors leaves it for its owner alone.
        self._names[path] = list(shard)
        self._nbytes += sum(tensor.nbytes for tensor in shard.values())

    def finish(self) -> None:
        """Names the files as transformers does, which removes only such shards when it saves over them."""
        file_of: dict[str, str] = {}
        for path, names in self._names.items():
            file_of |= dict.fromkeys(names, path.replace(f"{path}-of-{len(self._names):05}.safetensors").name)
        _write_json(self._folder / INDEX, {"metadata": {"total_size": self._nbytes}, "weight_map": file_of})


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")
