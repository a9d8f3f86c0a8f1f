"""Reads winner tables, which name the fastest backend by card, format, shape and batch size."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct

from ..backend import Problem
from ..base import tables
from ..base.devices import Target, names_card
from ..base.errors import InvalidInputError
from ..base.log import warn_once
from ..base.validation import validate
from ..quant.formats import Format

FORMAT_VERSION = 1
SHAPE_KEYS = ("experts", "hidden", "intermediate", "k")

Size = Annotated[int, Meta(gt=0, lt=1 << 31)]
Turns = Annotated[dict[Annotated[str, Meta(pattern=r"^[0-9]{1,9}(\.[0-9]{1,20})?$")], str], Meta(min_length=1)]


class StoredLayer(Struct, forbid_unknown_fields=True):
    weights: Format | None
    experts: Size
    hidden: Size
    intermediate: Size
    k: Size
    from_tokens: Turns


class StoredRule(Struct, forbid_unknown_fields=True):
    weights: Format | None
    from_rows_per_expert: Turns


class StoredTable(Struct, forbid_unknown_fields=True):
    architecture: Annotated[str, Meta(pattern=r"^[a-z]+[0-9]*$")]
    layers: tuple[StoredLayer, ...] = ()
    rules: tuple[StoredRule, ...] = ()


@dataclass(frozen=True)
class Entry:
    """Holds a measured layer, or a rule for the layers that are not listed."""

    path: Path
    format: Format | None
    shape: tuple[int, ...] | None  # the experts held, H and I
    turns: dict[float, str]  # a backend wins from these rows per expert on

    def rows(self, problem: Problem) -> float:
        """Returns the average for each expert. A listed layer counts the shared ones too."""
        if self.shape is None or not problem.shared:
            return problem.rows_per_expert
        slots = round(problem.rows_per_expert * problem.experts) + problem.tokens * problem.shared
        return slots / (problem.experts + problem.shared)


class Winner(NamedTuple):
    backend: str
    reason: str
    path: Path


class Table(NamedTuple):
    architecture: str
    entries: list[Entry]  # the layers, then the rules


def find(problem: Problem, user_folder: str) -> Winner | None:
    if (entry := _entry_for(problem, user_folder)) is None:
        return None
    reached = [rows for rows in entry.turns if rows <= entry.rows(problem)]
    reason = "measured fastest for this layer" if entry.shape else "the fastest at these rows per expert"
    return Winner(entry.turns[max(reached, default=min(entry.turns))], reason, entry.path)


def turning_points(problem: Problem) -> list[int]:
    """Returns token counts that between them meet every winner of this layer."""
    entry = _entry_for(problem, tables.config_dir())
    return [1, *(math.floor(rows * problem.tokens / entry.rows(problem)) + 1 for rows in entry.turns)] if entry else [1]


def file_name(target: Target) -> str:
    return f"{(target.card or '').replace(' ', '_')}.json"


def _entry_for(problem: Problem, user_folder: str) -> Entry | None:
    shapes = ((problem.experts + problem.shared, problem.hidden, problem.intermediate), None)
    entries = entries_for(problem.target, user_folder)
    return next((entry for entry in entries if entry.shape in shapes and entry.format == problem.format), None)


@functools.cache
def entries_for(target: Target, user_folder: str) -> list[Entry]:
    """Lists the best first: this card's tables, beginning with that of its full name; then its architecture's rules."""
    own, rules = [], []
    for root in tables.config_folders(user_folder) if target.card else ():
        for path in sorted(root.glob("winners/[!.]*.json"), key=lambda path: (path.name != file_name(target), path)):
            if names_card(path.stem, target.card or ""):
                own += read(path).entries
                continue
            try:
                architecture, entries = read(path)
                rules += [entry for entry in entries if architecture == target.architecture and not entry.shape]
            except InvalidInputError as error:
                warn_once(f"left out another card's winner table: {error}")
    return own + rules


def read(path: Path) -> Table:
    stored = validate(tables.read_config(path, FORMAT_VERSION), StoredTable, path)

    def entry(weights: Format | None, shape: Any, turns: Turns, k: int = 1, experts: int = 1) -> Entry:
        by_rows = {float(count) * k / experts: name for count, name in turns.items()}
        return Entry(path, weights, shape, by_rows)

    entries = [
        entry(e.weights, (e.experts, e.hidden, e.intermediate), e.from_tokens, e.k, e.experts) for e in stored.layers
    ]
    entries += (entry(rule.weights, None, rule.from_rows_per_expert) for rule in stored.rules)
    if len({(entry.format, entry.shape) for entry in entries}) < len(entries):
        raise InvalidInputError(f"{path}: two entries have the same weights, experts, hidden and intermediate")
    return Table(stored.architecture, entries)
