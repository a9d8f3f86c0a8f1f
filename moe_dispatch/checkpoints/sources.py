"""Where a checkpoint's files come from: a folder or the Hugging Face Hub."""

import os
import re
from pathlib import Path
from typing import Any, Protocol

from ..base.errors import InvalidInputError, UnsupportedError, summary

HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


class Source(Protocol):
    def find(self, file: str) -> Path | None:
        """The file on this machine, or None if the checkpoint has none of that name."""

    def shard(self, file: str) -> Path:
        """The same for a file that the index lists, and so must be there."""

    def pickles(self) -> list[str]:
        """The files of pickled weights."""


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def __str__(self) -> str:
        return str(self._path)

    def find(self, file: str) -> Path | None:
        return self._path / file if os.path.isfile(self._path / file) else None

    def shard(self, file: str) -> Path:
        if (path := self.find(file)) is None:
            raise InvalidInputError(f"{self._path / file}, a shard that the index lists, is missing")
        return path

    def pickles(self) -> list[str]:
        return sorted(path.name for pattern in ("*model*.bin", "*.pt", "*.pth") for path in self._path.glob(pattern))


class Hub:
    """Downloads a file when it is asked for, into huggingface_hub's cache."""

    def __init__(self, name: str) -> None:
        try:
            import huggingface_hub.errors
        except ImportError:
            raise UnsupportedError(
                f"{name} is no folder, and a hub name needs huggingface_hub: pip install 'moe-dispatch[hub]'"
            ) from None
        self._hub, self._name = huggingface_hub, name
        self._commit: str | None = None
        self._paths: dict[str, Path] = {}

    def __str__(self) -> str:
        return self._name

    def find(self, file: str) -> Path | None:
        try:
            return self._download(file)
        except Exception as error:  # its HTTP client, and so the errors' base class, varies by version
            if self._commit and isinstance(error, self._hub.errors.EntryNotFoundError):
                return None
            raise InvalidInputError(
                f"{self._name} is no folder, and the Hugging Face Hub did not give its {file}: {error}"
            ) from error

    def shard(self, file: str) -> Path:
        try:
            return self._download(file)
        except Exception as error:
            raise InvalidInputError(f"{self._name}: the shard {file} could not be downloaded: {error}") from error

    def pickles(self) -> list[str]:
        return []  # not worth a download

    def _download(self, file: str) -> Path:
        if file not in self._paths:
            self._paths[file] = Path(self._hub.hf_hub_download(self._name, file, revision=self._commit))
            self._commit = self._commit or self._paths[file].parent.name  # so that all files are of one revision
        return self._paths[file]


def open_source(folder_or_hub_name: Any) -> Source:
    if not isinstance(folder_or_hub_name, str | os.PathLike) or folder_or_hub_name == "":
        raise InvalidInputError(f"folder_or_hub_name must be a path or a name, got {summary(folder_or_hub_name)}")
    path = os.path.expanduser(folder_or_hub_name)
    if os.path.isdir(path):
        return Folder(Path(path))
    if os.path.exists(path):
        raise InvalidInputError(f"{path} is a file; pass the folder that holds config.json and the safetensors files")
    if isinstance(folder_or_hub_name, str) and HUB_NAME.fullmatch(folder_or_hub_name):
        return Hub(folder_or_hub_name)
    raise InvalidInputError(f"there is no folder {path}")
