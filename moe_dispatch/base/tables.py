"""Finds, reads and writes tables of measurements, whatever their kind."""

import importlib.resources
import json
import os
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .errors import InvalidInputError
from .validation import validate

VARIABLE = "MOE_DISPATCH_CONFIG_DIR"
SHIPPED_VARIABLE = "MOE_DISPATCH_SHIPPED_TABLES"
MAX_BYTES = 1 << 20


def config_dir() -> str:
    """Returns the variable's value: what `config_folders` takes, and what a cache of tables should be keyed by."""
    return os.environ.get(VARIABLE, "")


def config_folders(user_folder: str) -> list[Path]:
    """Returns the user's folder, which is the default one if the variable's value is empty, and then ours."""
    folder = _user_path(user_folder)
    if user_folder and not os.path.isdir(folder):
        raise InvalidInputError(f"{VARIABLE} must name a folder, got {user_folder!r}")
    if (switch := os.environ.get(SHIPPED_VARIABLE) or "1") not in ("0", "1"):
        raise InvalidInputError(f"{SHIPPED_VARIABLE} must be 0 or 1, got {switch!r}")
    shipped = Path(str(importlib.resources.files("moe_dispatch_configs")))
    return [folder] * os.path.isdir(folder) + [shipped] * (switch == "1")


def writable_folder() -> Path:
    """Returns the user's folder, made if need be."""
    folder = _user_path(config_dir())
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InvalidInputError(f"can't write tables to {folder}: {error.strerror}; set {VARIABLE}") from error
    return folder


def _user_path(user_folder: str) -> Path:
    default = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "moe_dispatch")
    return Path(os.path.expanduser(user_folder or default))


def read_config(path: Path, version: int) -> dict[str, Any]:
    """Reads a JSON object, less its "format_version", which must be `version` if it is there."""
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise ValueError(f"a table is at most {MAX_BYTES} bytes, got {size}")
        decoded = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidInputError(f"{path}: can't read it as JSON: {error}") from error
    table = validate(decoded, dict[str, Any], path)
    if (found := table.pop("format_version", version)) != version:
        raise InvalidInputError(f'{path}: "format_version" must be {version} for this release, got {found!r}')
    return table


def update_config(path: Path, version: int, change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Replaces a table by `change(table)`; a missing one is empty. Writers take turns, and readers see it whole."""
    from filelock import FileLock  # slow to import, and `run` never writes

    path = path.resolve()
    partial = path.with_name(".partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(".lock")):
            table = change(read_config(path, version) if path.exists() else {})
            text = _in_lines({"format_version": version} | table)
            if len(text) > MAX_BYTES:
                raise InvalidInputError(f"{path}: a table is at most {MAX_BYTES} bytes, and this one is full")
            with partial.open("w") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    except OSError as error:
        raise InvalidInputError(f"{path}: can't write it: {error}") from error


def _in_lines(table: dict[str, Any]) -> str:
    """Writes JSON with a line for each member, and for each item of one that is a list."""

    def shown(value: Any) -> str:
        is_list = value and isinstance(value, list)
        return "[\n    " + ",\n    ".join(map(json.dumps, value)) + "\n  ]" if is_list else json.dumps(value)

    return "{\n" + ",\n".join(f"  {json.dumps(key)}: {shown(value)}" for key, value in table.items()) + "\n}\n"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f'"{key}" appears {count} times in one object')
    return dict(pairs)
