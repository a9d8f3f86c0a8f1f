"""The tensors of a checkpoint, in one safetensors file or in shards."""

from collections.abc import KeysView
from pathlib import PureWindowsPath
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..base.errors import InvalidInputError, UnsupportedError
from .config import Config
from .sources import Source

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


class Files:
    """Opens a file only when one of its tensors is read."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._opened: dict[str, Any] = {}
        self._file_of: dict[str, str]
        if source.find(SINGLE):  # it wins over an index, as in transformers
            self._file_of = dict.fromkeys(self._open(SINGLE).keys(), SINGLE)
        elif index := source.find(INDEX):
            self._file_of = _read_index(Config.read(index))
        elif pickles := source.pickles():
            raise _pickled(f"{source} has only {pickles[0]}")
        else:
            raise InvalidInputError(f"{source} has neither {SINGLE} nor {INDEX}; pickled weights are never read")

    @property
    def names(self) -> KeysView[str]:
        return self._file_of.keys()

    def read(self, name: str) -> Tensor:
        """A view of the mapped file: only what the caller then copies is read from disk."""
        if name not in self._file_of:
            raise InvalidInputError(f"{self.source}: the tensor {name} is missing")
        file = self._file_of[name]
        try:
            tensor: Tensor = self._open(file).get_tensor(name)
        except SafetensorError as error:
            raise InvalidInputError(f"{self.source}: {file} does not give the tensor {name}: {error}") from error
        return tensor

    def release(self) -> None:
        """Unmaps the files, whose pages count as this process's memory once they have been read."""
        self._opened.clear()

    def _open(self, file: str) -> Any:
        if file not in self._opened:
            path = self.source.shard(file)
            try:
                self._opened[file] = safe_open(path, "pt")
            except SafetensorError as error:
                raise InvalidInputError(
                    f"{path} is truncated or no safetensors file (such as a Git LFS pointer): {error}"
                ) from error
            except (OSError, RuntimeError, MemoryError) as error:
                raise InvalidInputError(f"{path} can't be opened: {error}") from error
        return self._opened[file]


def _read_index(index: Config) -> dict[str, str]:
    shards = Config(index.need("weight_map", dict), f"{index.where}weight_map.")
    file_of = {name: shards.need(name, str) for name in shards.values}
    for file in sorted(set(file_of.values())):
        # By name and not by resolving, since the hub's cache is made of links. This class knows both separators.
        path = PureWindowsPath(file)
        if path.anchor or ".." in path.parts:
            raise InvalidInputError(f"{index.where}the shard {file} is outside the checkpoint's folder")
        if path.suffix != ".safetensors":
            raise _pickled(f"{index.where}the shard {file} is no safetensors file")
    return file_of


def _pickled(found: str) -> UnsupportedError:
    return UnsupportedError(f"{found}; pickled weights can run code and are never read, so convert them to safetensors")
