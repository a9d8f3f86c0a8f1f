"""Which kernels a problem takes, and with which tiles. Pure, so `explain` can ask about a card that isn't here."""

import functools
from dataclasses import dataclass

from moe_dispatch.backend import Problem, config_dir

from ..common.sizes import tokens_that_fit
from . import strips, tables, tiles
from .strips import Strip
from .tiles import Tile

MOST_VECTOR_SLOTS = 16


@dataclass(frozen=True, eq=False)
class Tiling:
    up: Tile
    down: Tile
    source: str


@dataclass(frozen=True, eq=False)
class Striping:
    up: Strip
    down: Strip
    source: str


def is_tiny(problem: Problem) -> bool:
    """Whether slots seldom share an expert, so that sorting them would save no reading."""
    slots = problem.tokens * problem.slots_per_token
    return problem.tokens <= 1 or slots <= min(MOST_VECTOR_SLOTS, problem.experts // 4)


def quantizes_activations(problem: Problem) -> bool:
    return tiles.multiplies_quantized(problem) and not is_tiny(problem)


def chunk_tokens(problem: Problem) -> int:
    slot_bytes = problem.hidden * problem.dtype.itemsize + 4
    slot_bytes += problem.intermediate * (6 if tiles.multiplies_quantized(problem) else problem.dtype.itemsize)
    return tokens_that_fit(problem, slot_bytes, 2 * problem.hidden * tiles.multiplies_quantized(problem))


def find_table(problem: Problem) -> tables.Table | None:
    return tables.find(tables.file_name(problem), config_dir())


def tiling(problem: Problem) -> Tiling:
    return _tiling(problem, config_dir())


@functools.lru_cache(maxsize=4096)
def _tiling(problem: Problem, user_folder: str) -> Tiling:
    if table := tables.find(tables.file_name(problem), user_folder):
        up, down = tables.nearest(table.up, problem.tokens), tables.nearest(table.down, problem.tokens)
    else:
        up, down = tiles.by_formula(problem, "up"), tiles.by_formula(problem, "down")
    source = str(table.path) if table else "the formula"
    return Tiling(tiles.legalize(up, problem, "up"), tiles.legalize(down, problem, "down"), source)


@functools.lru_cache(maxsize=1024)
def striping(problem: Problem, up_is_transposed: bool, down_is_transposed: bool) -> Striping:
    up, down = (
        strips.by_formula(problem, "up", up_is_transposed),
        strips.by_formula(problem, "down", down_is_transposed),
    )
    return Striping(up, down, "the formula")


def describe(problem: Problem) -> list[str]:
    if is_tiny(problem):
        return ["kernels: matrix-vector, with no sort"]
    chosen = tiling(problem)
    return [f"tiles: from {chosen.source}", f"  up: {chosen.up}", f"  down: {chosen.down}"]
