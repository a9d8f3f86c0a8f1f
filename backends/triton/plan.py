"""Which kernels a problem takes, and with which tiles. Pure, so `explain` can ask about a card that isn't here."""

import functools
from dataclasses import dataclass

from moe_dispatch.backend import Problem, config_dir
from moe_dispatch.ops.sizes import tokens_that_fit

from . import gemv, tables, tiles
from .gemv import GemvConfig
from .tiles import STEPS, GemmConfig

MAX_GEMV_SLOTS = 32
FORMULA = "the formula"


@dataclass(frozen=True, eq=False)
class GemmPlan:
    up: GemmConfig
    down: GemmConfig
    source: str


@dataclass(frozen=True, eq=False)
class GemvPlan:
    up: GemvConfig
    down: GemvConfig
    source: str


Plan = GemmPlan | GemvPlan


def is_tiny(problem: Problem) -> bool:
    """Whether slots seldom share an expert, so that sorting them would save no reading."""
    slots = problem.tokens * problem.slots_per_token
    return problem.tokens <= 1 or slots <= min(MAX_GEMV_SLOTS, problem.experts // 4)


def quantizes_activations(problem: Problem) -> bool:
    return tiles.multiplies_quantized(problem) and not is_tiny(problem)


def chunk_tokens(problem: Problem) -> int:
    slot_bytes = problem.hidden * problem.dtype.itemsize + 4
    slot_bytes += problem.intermediate * (6 if tiles.multiplies_quantized(problem) else problem.dtype.itemsize)
    return tokens_that_fit(problem, slot_bytes, 2 * problem.hidden * tiles.multiplies_quantized(problem))


def find_table(problem: Problem) -> tables.Table | None:
    return tables.find(tables.file_name(problem), config_dir())


def gemm_plan(problem: Problem) -> GemmPlan:
    return _gemm_plan(problem, config_dir())


@functools.lru_cache(maxsize=4096)
def _gemm_plan(problem: Problem, user_folder: str) -> GemmPlan:
    up, down = listed_tiles(problem, table := tables.find(tables.file_name(problem), user_folder))
    source = str(table.path) if table else FORMULA
    return GemmPlan(tiles.legalize(up, problem, "up"), tiles.legalize(down, problem, "down"), source)


def listed_tiles(problem: Problem, table: tables.Table | None) -> tuple[GemmConfig, GemmConfig]:
    """Up's and down's, before they are made legal."""
    if table:
        return tables.nearest(table.up, problem.tokens), tables.nearest(table.down, problem.tokens)
    return tiles.default_config(problem, "up"), tiles.default_config(problem, "down")


def gemv_plan(problem: Problem, transposed: tuple[bool, bool]) -> GemvPlan:
    return _gemv_plan(problem, transposed, config_dir())


@functools.lru_cache(maxsize=1024)
def _gemv_plan(problem: Problem, transposed: tuple[bool, bool], user_folder: str) -> GemvPlan:
    table = tables.find(tables.file_name(problem), user_folder)
    if table and table.strips and not any(transposed):
        up, down = tables.nearest(table.strips, problem.tokens)
        return GemvPlan(gemv.legalize(up, problem, "up"), gemv.legalize(down, problem, "down"), str(table.path))
    up, down = (gemv.default_config(problem, *of_step) for of_step in zip(STEPS, transposed, strict=True))
    return GemvPlan(up, down, FORMULA)


def reread_tables() -> None:
    for cached in (tables.find, _gemm_plan, _gemv_plan):
        cached.cache_clear()


def describe(problem: Problem) -> list[str]:
    if not is_tiny(problem):
        return _described("tiles", gemm_plan(problem))
    # The problem does not say whether strided weights are transposed.
    of_strips = (
        [] if "strided_weights" in problem.features else _described("strips", gemv_plan(problem, (False, False)))
    )
    return ["kernels: matrix-vector, with no sort", *of_strips]


def _described(kind: str, cut: Plan) -> list[str]:
    return [f"{kind}: from {cut.source}", f"  up: {cut.up}", f"  down: {cut.down}"]
