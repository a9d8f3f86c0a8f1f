"""Reads and writes tile tables, which have the file names and keys of vLLM's and SGLang's."""

import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
import torch
from msgspec.structs import replace

from moe_dispatch.backend import Problem, config_folders, read_config, update_config, validate, warn_once
from moe_dispatch.ops.compiler import triton_version

from .gemv import GemvConfig
from .tiles import OPTIONAL_KEYS, GemmConfig, is_4bit

FORMAT_VERSION = 1

Version = tuple[int, ...]
Listed = TypeVar("Listed")
TokenCount = Annotated[str, msgspec.Meta(pattern=r"^[1-9][0-9]{0,17}$")]
Entries = Annotated[dict[str, Any], msgspec.Meta(min_length=1)]


class Strips(msgspec.Struct):
    up: GemvConfig
    down: GemvConfig


class Extras(msgspec.Struct, omit_defaults=True):
    """Holds what an entry may have beside its own config. Other keys, such as those for AMD cards, are ignored."""

    down: GemmConfig | None = None
    strips: Strips | None = None


class Table(NamedTuple):
    path: Path
    up: dict[int, GemmConfig]  # by token count
    down: dict[int, GemmConfig]
    strips: dict[int, tuple[GemvConfig, GemvConfig]]  # up's and down's


def local_tokens(problem: Problem) -> int:
    """Returns the token count that tables know a problem by. They take every slot to be for an expert held here."""
    return max(1, round(problem.tokens * problem.experts / (problem.all_experts or problem.experts)))


def nearest(by_tokens: Mapping[int, Listed], problem: Problem) -> Listed:
    tokens = local_tokens(problem)
    return by_tokens[min(by_tokens, key=lambda listed: (abs(listed - tokens), listed))]


def file_name(problem: Problem) -> str:
    card = (problem.target.card or "").replace(" ", "_")
    name = f"E={problem.experts + problem.shared},N={problem.intermediate},device_name={card}"
    if problem.format and is_4bit(problem):
        kind = {"float": "int4_w4a16", "e4m3": "nvfp4", "e8m0": "mxfp4"}[problem.format.scale]
        name += f",dtype={kind}"
    elif problem.format and problem.format.element == "int8":
        name += ",dtype=int8_w8a8" if problem.activation_format else ",dtype=int8_w8a16"
    elif problem.format and problem.format.element == "e4m7":
        name += ",dtype=w12a16"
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
    """Returns the user's table, else ours; of each, this Triton version's, else the nearest version's."""
    for root in config_folders(user_folder):
        for version, folder in _folders_by_nearness(root):
            for path in (folder / name, folder / name.replace(", ", ",")):  # vLLM's names have no space.
                if os.path.isfile(path):  # Unlike `Path.is_file`, it passes over a folder that we may not enter.
                    if version != triton_version():
                        here = ".".join(map(str, triton_version()))
                        warn_once(f"no tile table for Triton {here}; using the nearest version's, in {folder}")
                    return read(path)
    return None


def read(path: Path) -> Table:
    """Reads a table, and the `_down` table beside it if there is one."""
    up, extras = _read_entries(path, GemmConfig), _read_entries(path, Extras)
    down = {tokens: extra.down or up[tokens] for tokens, extra in extras.items()}
    if _down_table(path).is_file():
        down = _read_entries(_down_table(path), GemmConfig)
    strips = {tokens: (extra.strips.up, extra.strips.down) for tokens, extra in extras.items() if extra.strips}
    return Table(path, up, down, strips)


def entry(up: GemmConfig, down: GemmConfig, strips: tuple[GemvConfig, GemvConfig] | None = None) -> dict[str, Any]:
    listed = strips and Strips(*(replace(config, run=1) for config in strips))  # The format gives the run.
    return dict(msgspec.to_builtins(up) | msgspec.to_builtins(Extras(down, listed)))


def write(folder: Path, name: str, start: Mapping[int, Any], tokens: int, new: dict[str, Any]) -> Path:
    """Puts an entry into this Triton version's table. One that does not exist yet begins with `start`."""

    def merged(table: dict[str, Any]) -> dict[str, Any]:
        table = table or {str(count): listed for count, listed in start.items()}
        kept = {key: value for key, value in table.get(str(tokens), {}).items() if key not in OPTIONAL_KEYS.values()}
        table[str(tokens)] = kept | new
        return dict(sorted(table.items(), key=lambda item: (len(item[0]), item[0])))

    path = folder / f"triton_{'_'.join(map(str, triton_version()))}" / name
    update_config(path, FORMAT_VERSION, merged)
    if _down_table(path).is_file():  # It overrides the entry.
        update_config(_down_table(path), FORMAT_VERSION, lambda table: table | {str(tokens): new["down"]})
    return path


def _down_table(path: Path) -> Path:
    return path.with_stem(f"{path.stem}_down")


def _folders_by_nearness(root: Path) -> list[tuple[Version, Path]]:
    here = triton_version()
    folders = []
    for folder in (*root.glob("triton_*"), *root.glob("configs/triton_*")):  # The second is SGLang's layout.
        if match := re.fullmatch(r"triton_(\d+)_(\d+)_(\d+)", folder.name):
            folders.append((tuple(map(int, match.groups())), folder))
    folders.append((here, root))  # vLLM's tables have no version folder.
    return sorted(folders, key=lambda found: (abs(_ordinal(found[0]) - _ordinal(here)), -_ordinal(found[0])))


def _ordinal(version: Version) -> int:
    return functools.reduce(lambda total, part: 1000 * total + part, version)


def _read_entries(path: Path, schema: type[Listed]) -> dict[int, Listed]:
    table = read_config(path, FORMAT_VERSION)
    table.pop("triton_version", None)  # vLLM's tuner writes it.
    return {
        int(validate(key, TokenCount, f'{path}: the token count "{key}"')): validate(entry, schema, f'{path}: "{key}"')
        for key, entry in validate(table, Entries, f"{path}: the token counts").items()
    }
