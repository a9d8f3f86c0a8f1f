"""Which kernels a problem takes, and with which tiles. Pure, so `explain` can ask about a card that isn't here."""

import functools
from dataclasses import dataclass

from moe_dispatch.backend import Problem, config_dir
from moe_dispatch.ops.sizes import tokens_that_fit

from . import strips, tables, tiles
from .strips import Strip
from .tiles import STEPS, Tile

MOST_VECTOR_SLOTS = 32
FORMULA = "the formula"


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


Cut = Tiling | Striping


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
    up, down = listed_tiles(problem, table := tables.find(tables.file_name(problem), user_folder))
    source = str(table.path) if table else FORMULA
    return Tiling(tiles.legalize(up, problem, "up"), tiles.legalize(down, problem, "down"), source)


def listed_tiles(problem: Problem, table: tables.Table | None) -> tuple[Tile, Tile]:
    """Up's and down's, before they are made legal."""
    if table:
        return tables.nearest(table.up, problem.tokens), tables.nearest(table.down, problem.tokens)
    return tiles.by_formula(problem, "up"), tiles.by_formula(problem, "down")


def striping(problem: Problem, transposed: tuple[bool, bool]) -> Striping:
    return _striping(problem, transposed, config_dir())


@functools.lru_cache(maxsize=1024)
def _striping(problem: Problem, transposed: tuple[bool, bool], user_folder: str) -> Striping:
    table = tables.find(tables.file_name(problem), user_folder)
    if table and table.strips and not any(transposed):
        up, down = tables.nearest(table.strips, problem.tokens)
        return Striping(strips.legalize(up, problem, "up"), strips.legalize(down, problem, "down"), str(table.path))
    up, down = (strips.by_formula(problem, *of_step) for of_step in zip(STEPS, transposed, strict=True))
    return Striping(up, down, FORMULA)


def reread_tables() -> None:
    for cached in (tables.find, _tiling, _striping):
        cached.cache_clear()


def describe(problem: Problem) -> list[str]:
    if not is_tiny(problem):
        return _described("tiles", tiling(problem))
    # The problem does not say whether strided weights are transposed.
    of_strips = [] if "strided_weights" in problem.features else _described("strips", striping(problem, (False, False)))
    return ["kernels: matrix-vector, with no sort", *of_strips]


def _described(kind: str, cut: Cut) -> list[str]:
    return [f"{kind}: from {cut.source}", f"  up: {cut.up}", f"  down: {cut.down}"]
