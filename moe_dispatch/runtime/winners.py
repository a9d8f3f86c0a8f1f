"""Winner tables: the backend that measured fastest, by card, format, shape and batch size."""

import functools
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..backend.problem import Problem
from ..base import tables
from ..base.devices import Target, names_card
from ..base.errors import InvalidInputError
from ..quant.formats import Format
from .registry import logger

FORMAT_VERSION = 1
SHAPE_KEYS = ("experts", "hidden", "intermediate", "k")


@dataclass(frozen=True)
class Winner:
    backend: str
    reason: str
    path: Path


@dataclass(frozen=True)
class Entry:
    """A measured layer, or a rule for the layers that are not listed."""

    format: Format | None
    shape: tuple[int, ...] | None  # the experts held, H and I
    turns: dict[float, str]  # a backend wins from these rows per expert on


@dataclass(frozen=True)
class Table:
    path: Path
    architecture: str
    entries: list[Entry]


def find(problem: Problem, user_folder: str) -> Winner | None:
    for path, entry in _entries_for(problem, user_folder):
        reached = [rows for rows in entry.turns if rows <= _rows(problem, entry)]
        reason = "measured fastest for this layer" if entry.shape else "the fastest at these rows per expert"
        return Winner(entry.turns[max(reached, default=min(entry.turns))], reason, path)
    return None


def turning_points(problem: Problem) -> list[int]:
    """Token counts that between them meet every winner of this layer."""
    for _, entry in _entries_for(problem, tables.config_dir()):
        return [1, *(math.floor(rows * problem.tokens / _rows(problem, entry)) + 1 for rows in entry.turns)]
    return [1]


def file_name(target: Target) -> str:
    return f"{(target.card or '').replace(' ', '_')}.json"


def forget() -> None:
    _tables.cache_clear()


def _rows(problem: Problem, entry: Entry) -> float:
    """The average for each expert. A listed layer counts the shared ones too."""
    if entry.shape is None or not problem.shared:
        return problem.rows_per_expert
    slots = round(problem.rows_per_expert * problem.experts) + problem.tokens * problem.shared
    return slots / (problem.experts + problem.shared)


def _entries_for(problem: Problem, user_folder: str) -> Iterator[tuple[Path, Entry]]:
    """The best first: this card's layer and rule, in each folder; then the rule of a card of its architecture."""
    shape = (problem.experts + problem.shared, problem.hidden, problem.intermediate)
    own, alike = _tables(problem.target, user_folder)
    searches = [(table, wanted) for table in own for wanted in (shape, None)] + [(table, None) for table in alike]
    for table, wanted in searches:
        yield from ((table.path, e) for e in table.entries if (e.format, e.shape) == (problem.format, wanted))


@functools.cache
def _tables(target: Target, user_folder: str) -> tuple[list[Table], list[Table]]:
    """This card's, the one with its full name first, and those of other cards of its architecture."""
    own, others = [], []
    for root in tables.config_folders(user_folder) if target.card else ():
        for path in sorted(root.glob("winners/[!.]*.json"), key=lambda path: (path.name != file_name(target), path)):
            if names_card(path.stem, target.card or ""):
                own.append(read(path))
                continue
            try:
                others.append(read(path))
            except InvalidInputError as error:
                logger.warning("left out another card's winner table: %s", error)
    return own, [table for table in others if table.architecture == target.architecture]


def read(path: Path) -> Table:
    table = tables.read_config(path, FORMAT_VERSION)
    _check_keys(table, str(path), required=("architecture",), optional=("layers", "rules"))
    if not isinstance(table["architecture"], str) or not re.fullmatch(r"[a-z]+[0-9]*", table["architecture"]):
        raise InvalidInputError(f'{path}: "architecture" must be such as "sm90", got {_shown(table["architecture"])}')
    entries: list[Entry] = []
    for key, parse in (("layers", _layer), ("rules", _rule)):
        if not isinstance(items := table.get(key, []), list):
            raise InvalidInputError(f'{path}: "{key}" must be a list, got {_shown(items)}')
        entries += (parse(item, f'{path}: "{key}"[{index}]') for index, item in enumerate(items))
    if len({(entry.format, entry.shape) for entry in entries}) < len(entries):
        raise InvalidInputError(f"{path}: two entries have the same weights, experts, hidden and intermediate")
    return Table(path, table["architecture"], entries)


def _layer(item: Any, where: str) -> Entry:
    _check_keys(item, where, required=("weights", *SHAPE_KEYS, "from_tokens"))
    for key in SHAPE_KEYS:
        if type(item[key]) is not int or not 0 < item[key] < 1 << 31:
            raise InvalidInputError(f'{where}: "{key}" must be a positive 32-bit integer, got {_shown(item[key])}')
    experts, hidden, intermediate, k = (item[key] for key in SHAPE_KEYS)
    turns = {tokens * k / experts: name for tokens, name in _turns(item, "from_tokens", where).items()}
    return Entry(_format(item["weights"], where), (experts, hidden, intermediate), turns)


def _rule(item: Any, where: str) -> Entry:
    _check_keys(item, where, required=("weights", "from_rows_per_expert"))
    return Entry(_format(item["weights"], where), None, _turns(item, "from_rows_per_expert", where))


def _turns(item: dict[str, Any], key: str, where: str) -> dict[float, str]:
    turns = item[key]
    if not isinstance(turns, dict) or not turns:
        raise InvalidInputError(f'{where}: "{key}" must be such as {{"1": "triton"}}, got {_shown(turns)}')
    for count, name in turns.items():
        if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,20})?", count) or not isinstance(name, str):
            raise InvalidInputError(f'{where}: "{key}" must map numbers to backends, got "{count}": {_shown(name)}')
    if len(set(map(float, turns))) < len(turns):
        raise InvalidInputError(f'{where}: "{key}" has the same number twice, among {", ".join(turns)}')
    return {float(count): name for count, name in turns.items()}


def _format(weights: Any, where: str) -> Format | None:
    if weights is None:
        return None
    _check_keys(weights, f'{where}: "weights"', required=("element", "block"), optional=("scale",))
    try:
        return Format(**weights)
    except InvalidInputError as error:
        raise InvalidInputError(f'{where}: "weights": {error}') from None


def _check_keys(item: Any, where: str, required: tuple[str, ...], optional: tuple[str, ...] = ()) -> None:
    if not isinstance(item, dict):
        raise InvalidInputError(f"{where} must be an object with {', '.join(required)}, got {_shown(item)}")
    for key in item.keys() - {*required, *optional}:
        raise InvalidInputError(f'{where}: "{key}" is not one of {", ".join((*required, *optional))}')
    for key in required:
        if key not in item:
            raise InvalidInputError(f'{where}: "{key}" is missing')


def _shown(value: Any) -> str:
    return json.dumps(value)[:40]
