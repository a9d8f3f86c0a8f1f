"""Winner tables: the backend that measured fastest, by card, format, shape and batch size."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from ..backend.problem import Problem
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


class StoredFormat(Struct, forbid_unknown_fields=True):
    element: str
    block: tuple[int | None, int | None]
    scale: str = "float"

    def __post_init__(self) -> None:
        self.format()

    def format(self) -> Format:
        return Format(self.element, self.block, self.scale)


class StoredLayer(Struct, forbid_unknown_fields=True):
    weights: StoredFormat | None
    experts: Size
    hidden: Size
    intermediate: Size
    k: Size
    from_tokens: Turns


class StoredRule(Struct, forbid_unknown_fields=True):
    weights: StoredFormat | None
    from_rows_per_expert: Turns


class StoredTable(Struct, forbid_unknown_fields=True):
    architecture: Annotated[str, Meta(pattern=r"^[a-z]+[0-9]*$")]
    layers: tuple[StoredLayer, ...] = ()
    rules: tuple[StoredRule, ...] = ()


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
    """Returns token counts that between them meet every winner of this layer."""
    for _, entry in _entries_for(problem, tables.config_dir()):
        return [1, *(math.floor(rows * problem.tokens / _rows(problem, entry)) + 1 for rows in entry.turns)]
    return [1]


def file_name(target: Target) -> str:
    return f"{(target.card or '').replace(' ', '_')}.json"


def _rows(problem: Problem, entry: Entry) -> float:
    """Returns the average for each expert. A listed layer counts the shared ones too."""
    if entry.shape is None or not problem.shared:
        return problem.rows_per_expert
    slots = round(problem.rows_per_expert * problem.experts) + problem.tokens * problem.shared
    return slots / (problem.experts + problem.shared)


def _entries_for(problem: Problem, user_folder: str) -> Iterator[tuple[Path, Entry]]:
    """Yields the best first: this card's layer and rule, in each folder; then a rule of its architecture."""
    shape = (problem.experts + problem.shared, problem.hidden, problem.intermediate)
    own, alike = tables_for(problem.target, user_folder)
    searches = [(table, wanted) for table in own for wanted in (shape, None)] + [(table, None) for table in alike]
    for table, wanted in searches:
        yield from ((table.path, e) for e in table.entries if (e.format, e.shape) == (problem.format, wanted))


@functools.cache
def tables_for(target: Target, user_folder: str) -> tuple[list[Table], list[Table]]:
    """Reads this card's tables, the one with its full name first, and those of other cards of its architecture."""
    own, others = [], []
    for root in tables.config_folders(user_folder) if target.card else ():
        for path in sorted(root.glob("winners/[!.]*.json"), key=lambda path: (path.name != file_name(target), path)):
            if names_card(path.stem, target.card or ""):
                own.append(read(path))
                continue
            try:
                others.append(read(path))
            except InvalidInputError as error:
                warn_once(f"left out another card's winner table: {error}")
    return own, [table for table in others if table.architecture == target.architecture]


def read(path: Path) -> Table:
    stored = validate(tables.read_config(path, FORMAT_VERSION), StoredTable, path)

    def entry(weights: StoredFormat | None, shape: Any, turns: Turns, k: int = 1, experts: int = 1) -> Entry:
        if len(set(map(float, turns))) < len(turns):
            raise InvalidInputError(f"{path}: an entry has the same number twice, among {', '.join(turns)}")
        by_rows = {float(count) * k / experts: name for count, name in turns.items()}
        return Entry(weights.format() if weights else None, shape, by_rows)

    entries = [
        entry(e.weights, (e.experts, e.hidden, e.intermediate), e.from_tokens, e.k, e.experts) for e in stored.layers
    ]
    entries += (entry(rule.weights, None, rule.from_rows_per_expert) for rule in stored.rules)
    if len({(entry.format, entry.shape) for entry in entries}) < len(entries):
        raise InvalidInputError(f"{path}: two entries have the same weights, experts, hidden and intermediate")
    return Table(path, stored.architecture, entries)
