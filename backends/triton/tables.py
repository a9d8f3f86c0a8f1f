"""Tile tables, with the file names and keys of vLLM's and SGLang's."""

import functools
import importlib.metadata
import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from moe_dispatch import InvalidInputError
from moe_dispatch.backend import Problem, config_folders, read_config, update_config

from .gemv import GemvConfig
from .tiles import STEPS, GemmConfig, is_packed

FORMAT_VERSION = 1
SIZE_KEYS = {
    "BLOCK_SIZE_M": "m",
    "BLOCK_SIZE_N": "n",
    "BLOCK_SIZE_K": "k",
    "GROUP_SIZE_M": "group_m",
    "num_warps": "warps",
    "num_stages": "stages",
}
OPTIONAL_KEYS = {"SWAP_AB": "swap", "USE_TMA": "tma", "TILES_PER_PROGRAM": "span"}
STRIP_KEYS = {key: field for key, field in SIZE_KEYS.items() if field not in ("m", "group_m")}

logger = logging.getLogger("moe_dispatch")
Version = tuple[int, ...]
Listed = TypeVar("Listed")


@dataclass(frozen=True)
class Table:
    path: Path
    up: dict[int, GemmConfig]  # by token count
    down: dict[int, GemmConfig]
    strips: dict[int, tuple[GemvConfig, GemvConfig]]  # up's and down's


def nearest(by_tokens: Mapping[int, Listed], tokens: int) -> Listed:
    return by_tokens[min(by_tokens, key=lambda listed: (abs(listed - tokens), listed))]


def file_name(problem: Problem) -> str:
    card = (problem.target.card or "").replace(" ", "_")
    name = f"E={problem.experts + problem.shared},N={problem.intermediate},device_name={card}"
    if problem.format and is_packed(problem):
        kind = {"float": "int4_w4a16", "e4m3": "nvfp4", "e8m0": "mxfp4"}[problem.format.scale]
        name += f",dtype={kind}"
    elif problem.format and problem.format.element == "int8":
        name += ",dtype=int8_w8a8" if problem.activation_format else ",dtype=int8_w8a16"
    elif problem.format:
        height, width = problem.format.block
        name += ",dtype=fp8_w8a8"
        if height and width:
            name += f",block_shape=[{height}, {width}]"
        elif height == 1:
            name += ",per_channel_quant=True"
    elif problem.dtype == torch.float32:
        name += ",dtype=float32"
    return f"{name}.json"


@functools.cache
def find(name: str, user_folder: str) -> Table | None:
    """The user's table, else ours; of each, this Triton version's, else the nearest version's."""
    for root in config_folders(user_folder):
        for version, folder in _folders_by_nearness(root):
            for path in (folder / name, folder / name.replace(", ", ",")):  # vLLM's names have no space
                if path.is_file():
                    if version != triton_version():
                        _log_other_version(folder)
                    return read(path)
    return None


def read(path: Path) -> Table:
    """Reads a table, and the `_down` table beside it if there is one."""
    entries = _read_entries(path)
    up = {tokens: _tile(entry, f'{path}: "{tokens}"') for tokens, entry in entries.items()}
    down = {
        tokens: _tile(entry["down"], f'{path}: "{tokens}": "down"') if "down" in entry else up[tokens]
        for tokens, entry in entries.items()
    }
    if (second := _down_table(path)).is_file():
        down = {tokens: _tile(entry, f'{second}: "{tokens}"') for tokens, entry in _read_entries(second).items()}
    strips = {
        n: _strips(entry["strips"], f'{path}: "{n}": "strips"') for n, entry in entries.items() if "strips" in entry
    }
    return Table(path, up, down, strips)


def entry(up: GemmConfig, down: GemmConfig, strips: tuple[GemvConfig, GemvConfig] | None = None) -> dict[str, Any]:
    def of_tile(tile: GemmConfig) -> dict[str, Any]:
        optional = {
            key: field for key, field in OPTIONAL_KEYS.items() if getattr(tile, field) != getattr(GemmConfig, field)
        }
        return _values(tile, SIZE_KEYS | optional)

    of_strips = {step: _values(strip, STRIP_KEYS) for step, strip in zip(STEPS, strips or (), strict=False)}
    return of_tile(up) | {"down": of_tile(down)} | ({"strips": of_strips} if strips else {})


def write(folder: Path, name: str, start: Mapping[int, Any], tokens: int, new: dict[str, Any]) -> Path:
    """Puts an entry into this Triton version's table. One that does not exist yet begins with `start`."""

    def merged(table: dict[str, Any]) -> dict[str, Any]:
        table = table or {str(count): listed for count, listed in start.items()}
        kept = {key: value for key, value in table.get(str(tokens), {}).items() if key not in OPTIONAL_KEYS}
        table[str(tokens)] = kept | new
        return dict(sorted(table.items(), key=lambda item: (len(item[0]), item[0])))

    path = folder / f"triton_{'_'.join(map(str, triton_version()))}" / name
    update_config(path, FORMAT_VERSION, merged)
    if _down_table(path).is_file():  # it overrides the entry
        update_config(_down_table(path), FORMAT_VERSION, lambda table: table | {str(tokens): new["down"]})
    return path


def _down_table(path: Path) -> Path:
    return path.with_stem(f"{path.stem}_down")


def _values(record: GemmConfig | GemvConfig, keys: Mapping[str, str]) -> dict[str, Any]:
    return {key: getattr(record, field) for key, field in keys.items()}


@functools.cache
def triton_version() -> Version:
    try:
        return tuple(map(int, re.findall(r"\d+", importlib.metadata.version("triton"))[:3]))
    except importlib.metadata.PackageNotFoundError:  # explain answers without Triton
        return (0, 0, 0)


def _folders_by_nearness(root: Path) -> list[tuple[Version, Path]]:
    here = triton_version()
    folders = []
    for folder in (*root.glob("triton_*"), *root.glob("configs/triton_*")):  # the second is SGLang's layout
        if match := re.fullmatch(r"triton_(\d+)_(\d+)_(\d+)", folder.name):
            folders.append((tuple(map(int, match.groups())), folder))
    folders.append((here, root))  # vLLM's tables have no version folder
    return sorted(folders, key=lambda found: (abs(_ordinal(found[0]) - _ordinal(here)), -_ordinal(found[0])))


def _ordinal(version: Version) -> int:
    return functools.reduce(lambda total, part: 1000 * total + part, version)


@functools.cache
def _log_other_version(folder: Path) -> None:
    here = ".".join(map(str, triton_version()))
    logger.warning("no tile table for Triton %s; using the nearest version's, in %s", here, folder)


def _read_entries(path: Path) -> dict[int, Any]:
    table = read_config(path, FORMAT_VERSION)
    table.pop("triton_version", None)  # vLLM's tuner writes it
    for key in table:
        if not re.fullmatch(r"[1-9][0-9]{0,17}", key):
            raise InvalidInputError(f'{path}: "{key}" must be a token count, such as "16"')
    if not table:
        raise InvalidInputError(f"{path}: must list at least one token count")
    return {int(key): entry for key, entry in table.items()}


def _tile(entry: Any, where: str) -> GemmConfig:
    return GemmConfig(**_fields(entry, where, SIZE_KEYS, OPTIONAL_KEYS))


def _strips(entry: Any, where: str) -> tuple[GemvConfig, GemvConfig]:
    if not isinstance(entry, dict):
        raise InvalidInputError(f"{where} must be an object with up, down")
    up, down = (GemvConfig(**_fields(entry.get(step), f'{where}: "{step}"', STRIP_KEYS, {})) for step in STEPS)
    return up, down


def _fields(entry: Any, where: str, required: dict[str, str], optional: dict[str, str]) -> dict[str, Any]:
    """Other keys, such as those for AMD cards, are ignored."""
    if not isinstance(entry, dict):
        raise InvalidInputError(f"{where} must be an object with {', '.join(required)}")
    fields: dict[str, Any] = {}
    for key, field in (required | optional).items():
        if key in entry:
            value, is_flag = entry[key], field in ("swap", "tma")
            if not (isinstance(value, bool) if is_flag else type(value) is int and value > 0):
                wanted = "true or false" if is_flag else "a positive integer"
                raise InvalidInputError(f'{where}: "{key}" must be {wanted}, got {json.dumps(value)}')
            fields[field] = value
        elif key in required:
            raise InvalidInputError(f'{where}: "{key}" is missing')
    return fields
