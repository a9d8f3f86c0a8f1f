"""Where tables of measurements are found, and what they all have in common."""

import importlib.resources
import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

from .errors import InvalidInputError

VARIABLE = "MOE_DISPATCH_CONFIG_DIR"
MOST_BYTES = 1 << 20


def config_dir() -> str:
    """The variable's value now: what `config_folders` takes, and what a cache of tables should be keyed by."""
    return os.environ.get(VARIABLE, "")


def config_folders(user_folder: str) -> list[Path]:
    """The user's folder, if the variable's value names one, and then ours."""
    if user_folder and not Path(user_folder).expanduser().is_dir():
        raise InvalidInputError(f"{VARIABLE} must name a folder, got {user_folder!r}")
    shipped = Path(str(importlib.resources.files("moe_dispatch_configs")))
    return [Path(user_folder).expanduser(), shipped] if user_folder else [shipped]


def read_config(path: Path, version: int) -> dict[str, Any]:
    """A JSON object, less its "format_version", which must be `version` if it is there."""
    if path.stat().st_size > MOST_BYTES:
        raise InvalidInputError(f"{path}: a table is at most {MOST_BYTES} bytes, got {path.stat().st_size}")
    try:
        table = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidInputError(f"{path}: can't read it as JSON: {error}") from error
    if not isinstance(table, dict):
        raise InvalidInputError(f"{path}: must be an object, got {json.dumps(table)[:40]}")
    if (found := table.pop("format_version", version)) != version:
        raise InvalidInputError(f'{path}: "format_version" must be {version} for this release, got {found!r}')
    return table


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f'"{key}" appears {count} times in one object')
    return dict(pairs)
