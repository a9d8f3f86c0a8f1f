"""Reads the tensors of a checkpoint, from one safetensors file or in shards."""

from collections.abc import Callable
from pathlib import PureWindowsPath
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..base.errors import InvalidInputError, UnsupportedError
from .config import Config
from .sources import Source

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
PICKLES = ("*model*.bin", "*.pt", "*.pth")


class Files:
    """Opens a file only when one of its tensors is read."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._opened: dict[str, Any] = {}
        self.file_of: dict[str, str]  # by tensor
        if source.find(SINGLE):  # It wins over an index, as in transformers.
            self.file_of = dict.fromkeys(self._open(SINGLE).keys(), SINGLE)
        elif index := source.find(INDEX):
            self.file_of = _read_index(Config.read(index))
        elif pickles := [path.name for pattern in PICKLES for path in source.folder.glob(pattern)]:
            raise _pickled(f"{source} has only {min(pickles)}")
        else:
            raise InvalidInputError(f"{source} has neither {SINGLE} nor {INDEX}; pickled weights are never read")

    def read(self, name: str) -> Tensor:
        """Returns a view of the mapped file, so that only what the caller then copies is read from disk."""
        if name not in self.file_of:
            raise InvalidInputError(f"{self.source}: the tensor {name} is missing")
        file = self.file_of[name]
        try:
            tensor: Tensor = self._open(file).get_tensor(name)
        except SafetensorError as error:
            raise InvalidInputError(f"{self.source}: {file} does not give the tensor {name}: {error}") from error
        return tensor

    def check_listed(self, matters: Callable[[str], bool]) -> None:
        """Raises for a tensor that a shard on this machine holds and the index omits. transformers would read it."""
        for file in filter(self.source.is_local, sorted(set(self.file_of.values()))):
            try:
                names = self._open(file).keys()
            except InvalidInputError:  # No tensor was needed from it.
                continue
            self.release()
            if name := next((name for name in names if name not in self.file_of and matters(name)), None):
                raise InvalidInputError(f"{self.source}: {file} holds {name}, which {INDEX} does not list")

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
    file_of = index.need("weight_map", dict[str, str])
    for file in sorted(set(file_of.values())):
        # Links are not resolved, since the hub's cache is made of them. This class knows both separators.
        path = PureWindowsPath(file)
        if path.anchor or ".." in path.parts:
            raise InvalidInputError(f"{index.where}the shard {file} is outside the checkpoint's folder")
        if path.suffix != ".safetensors":
            raise _pickled(f"{index.where}the shard {file} is no safetensors file")
    return file_of


def _pickled(found: str) -> UnsupportedError:
    return UnsupportedError(f"{found}; pickled weights can run code and are never read, so convert them to safetensors")
