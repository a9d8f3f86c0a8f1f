"""Reads a checkpoint's files, from a folder or the Hugging Face Hub."""

import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..base.errors import InvalidInputError, UnsupportedError, summary
from .config import Config
from .source import Source

CONFIG, SINGLE, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
MODELOPT = "hf_quant_config.json"
HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
PICKLES = ("*model*.bin", "*.pt", "*.pth")
WEIGHT_FILES = ("*.safetensors", "*.index.json", "*.bin", "*.pt", "*.pth", "*.gguf", "*.h5", "*.msgpack", "*.onnx*")
NO_PICKLES = "pickled weights can run code and are never read, so convert them to safetensors"


class Files(Source, Mapping[str, Tensor]):
    """Downloads and opens a file only when it is needed. On the hub, `folder` is one commit's in the cache."""

    def __init__(self, folder_or_hub_name: Any, revision: Any) -> None:
        if not isinstance(folder_or_hub_name, str | os.PathLike) or folder_or_hub_name == "":
            raise InvalidInputError(f"folder_or_hub_name must be a path or a name, got {summary(folder_or_hub_name)}")
        self.name = name = os.path.expanduser(folder_or_hub_name)
        self.folder, self._is_on_hub = Path(name), not os.path.exists(name)
        self._opened: dict[str, Any] = {}
        if not isinstance(revision, str | None if self._is_on_hub else type(None)):
            raise InvalidInputError(f"revision must be text for a hub name, else None; got {summary(revision)}")
        if os.path.isfile(name):
            raise InvalidInputError(f"{name} is a file; pass the folder that holds {CONFIG} and the safetensors files")
        if self._is_on_hub:
            if not (isinstance(folder_or_hub_name, str) and HUB_NAME.fullmatch(name)):
                raise InvalidInputError(f"there is no folder {name}")
            self.folder = Path(self._download(CONFIG, revision)).parent
        if not self.has(CONFIG):
            raise InvalidInputError(f"{name} has no {CONFIG}, which tells the activation and the quantization")
        super().__init__(name, Config.read(self.folder / CONFIG), self)

    def __iter__(self) -> Iterator[str]:
        return iter(self.file_of)

    def __len__(self) -> int:
        return len(self.file_of)

    def __contains__(self, name: object) -> bool:
        return name in self.file_of

    def has(self, file: str, is_optional: bool = True) -> bool:
        """Tells whether the checkpoint has this file, which is then in `folder`."""
        if self._is_on_hub and not os.path.isfile(self.folder / file):
            self._download(file, self.folder.name, is_optional)
        return os.path.isfile(self.folder / file)

    @cached_property
    def file_of(self) -> dict[str, str]:
        """Maps each tensor to its file. As in transformers, a single file wins over an index."""
        if self.has(SINGLE):
            return dict.fromkeys(self._open(SINGLE).keys(), SINGLE)
        if self.has(INDEX):
            return _read_index(Config.read(self.folder / INDEX))
        if pickles := [path.name for pattern in PICKLES for path in self.folder.glob(pattern)]:
            raise UnsupportedError(f"{self} has only {min(pickles)}; {NO_PICKLES}")
        raise InvalidInputError(f"{self} has neither {SINGLE} nor {INDEX}; pickled weights are never read")

    def __getitem__(self, name: str) -> Tensor:
        """Returns a view of the mapped file, so that only what the caller then copies is read from disk."""
        file = self.file_of[name]
        try:
            tensor: Tensor = self._open(file).get_tensor(name)
        except SafetensorError as error:
            raise InvalidInputError(f"{self}: {file} does not give the tensor {name}: {error}") from error
        return tensor

    def modelopt_config(self) -> Config | None:
        return Config.read(self.folder / MODELOPT) if self.has(MODELOPT) else None

    def check_listed(self, matters: Callable[[str], bool]) -> None:
        """Raises for a tensor that a shard on this machine holds and the index omits. transformers would read it."""
        for file in sorted(set(self.file_of.values())):
            try:
                names = self._open(file).keys() if os.path.isfile(self.folder / file) else ()
            except InvalidInputError:  # No tensor was needed from it.
                continue
            self.release()
            if name := next((name for name in names if name not in self.file_of and matters(name)), None):
                raise InvalidInputError(f"{self}: {file} holds {name}, which {INDEX} does not list")

    def copy_others(self, target: Path) -> None:
        """Copies the files that hold no weights and aren't hidden, such as the tokenizer's."""
        if self._is_on_hub:
            import huggingface_hub

            try:
                huggingface_hub.snapshot_download(self.name, revision=self.folder.name, ignore_patterns=[*WEIGHT_FILES])
            except Exception as error:  # as in `_download`
                raise InvalidInputError(f"the hub did not give the other files of {self}: {error}") from error
        for path in sorted(self.folder.rglob("*")):
            name = path.relative_to(self.folder)
            is_hidden = any(part.startswith(".") for part in name.parts)
            if path.is_file() and not is_hidden and not any(map(name.match, WEIGHT_FILES)):
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target / name)

    def release(self) -> None:
        """Unmaps the files, whose pages count as this process's memory once they have been read."""
        self._opened.clear()

    def _open(self, file: str) -> Any:
        if file not in self._opened:
            path = self.folder / file
            if not self.has(file, is_optional=False):
                raise InvalidInputError(f"{path}, a shard that the index lists, is missing")
            try:
                self._opened[file] = safe_open(path, "pt")
            except SafetensorError as error:
                raise InvalidInputError(
                    f"{path} is truncated or no safetensors file (such as a Git LFS pointer): {error}"
                ) from error
            except (OSError, RuntimeError, MemoryError) as error:
                raise InvalidInputError(f"{path} can't be opened: {error}") from error
        return self._opened[file]

    def _download(self, file: str, revision: str | None, is_optional: bool = False) -> str:
        try:
            import huggingface_hub.errors
        except ImportError:
            raise UnsupportedError(f"{self} is no folder, and the hub needs: pip install 'moe-dispatch[hub]'") from None
        try:
            return huggingface_hub.hf_hub_download(self.name, file, revision=revision)
        except Exception as error:  # Its HTTP client, and so the errors' base class, varies by version.
            if is_optional and isinstance(error, huggingface_hub.errors.EntryNotFoundError):
                return ""
            raise InvalidInputError(f"{self} is no folder, and the hub gave no {file}: {error}") from error


def _read_index(index: Config) -> dict[str, str]:
    file_of = index.need("weight_map", dict[str, str])
    for file in sorted(set(file_of.values())):
        # Links are not resolved, since the hub's cache is made of them. This class knows both separators.
        path = PureWindowsPath(file)
        if path.anchor or ".." in path.parts:
            raise InvalidInputError(f"{index.where}the shard {file} is outside the checkpoint's folder")
        if path.suffix != ".safetensors":
            raise UnsupportedError(f"{index.where}the shard {file} is no safetensors file; {NO_PICKLES}")
    return file_of
