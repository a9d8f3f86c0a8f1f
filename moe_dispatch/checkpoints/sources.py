"""Finds a checkpoint's files in a folder or on the Hugging Face Hub."""

import os
import re
from pathlib import Path
from typing import Any

from ..base.errors import InvalidInputError, UnsupportedError, summary

HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


class Source:
    """Gives the files of a folder."""

    def __init__(self, name: str) -> None:
        self.name, self.folder = name, Path(name)

    def __str__(self) -> str:
        return self.name

    def is_local(self, file: str) -> bool:
        return os.path.isfile(self.folder / file)

    def find(self, file: str) -> Path | None:
        """Returns the file's path on this machine, or None if the checkpoint has none of that name."""
        return self.folder / file if self.is_local(file) else None

    def shard(self, file: str) -> Path:
        if (path := self.find(file)) is None:
            raise InvalidInputError(f"{self.folder / file}, a shard that the index lists, is missing")
        return path


class Hub(Source):
    """Gives the files of one commit's folder in huggingface_hub's cache, and downloads each when it is asked for."""

    def __init__(self, name: str, revision: str | None) -> None:
        try:
            import huggingface_hub.errors
        except ImportError:
            raise UnsupportedError(
                f"{name} is no folder, and a hub name needs huggingface_hub: pip install 'moe-dispatch[hub]'"
            ) from None
        self._hub, self.name = huggingface_hub, name
        try:
            self.folder = Path(self._hub.hf_hub_download(name, "config.json", revision=revision)).parent
        except Exception as error:  # Its HTTP client, and so the errors' base class, varies by version.
            raise InvalidInputError(f"{name} is no folder, and the hub gave no config.json: {error}") from error
        self._paths = {"config.json": self.folder / "config.json"}

    def is_local(self, file: str) -> bool:
        return file in self._paths

    def find(self, file: str) -> Path | None:
        try:
            return self.shard(file)
        except InvalidInputError as error:
            if isinstance(error.__cause__, self._hub.errors.EntryNotFoundError):
                return None
            raise

    def shard(self, file: str) -> Path:
        if file not in self._paths:
            try:
                self._paths[file] = Path(self._hub.hf_hub_download(self.name, file, revision=self.folder.name))
            except Exception as error:
                raise InvalidInputError(f"{self.name}: {file} could not be downloaded: {error}") from error
        return self._paths[file]


def open_source(folder_or_hub_name: Any, revision: Any) -> Source:
    if not isinstance(folder_or_hub_name, str | os.PathLike) or folder_or_hub_name == "":
        raise InvalidInputError(f"folder_or_hub_name must be a path or a name, got {summary(folder_or_hub_name)}")
    path = os.path.expanduser(folder_or_hub_name)
    if revision is not None and (os.path.isdir(path) or not isinstance(revision, str)):
        raise InvalidInputError(f"revision must be text for a hub name and None for a folder, got {summary(revision)}")
    if os.path.isdir(path):
        return Source(path)
    if os.path.exists(path):
        raise InvalidInputError(f"{path} is a file; pass the folder that holds config.json and the safetensors files")
    if isinstance(folder_or_hub_name, str) and HUB_NAME.fullmatch(folder_or_hub_name):
        return Hub(folder_or_hub_name, revision)
    raise InvalidInputError(f"there is no folder {path}")
