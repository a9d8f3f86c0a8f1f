"""Chooses a problem's kernels and their configs. It is pure, so `explain` can ask about a card that isn't here."""

import functools
from dataclasses import dataclass

from moe_dispatch.backend import Problem, config_dir
from moe_dispatch.ops.sizes import cdiv, tokens_that_fit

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
    """Tells whether slots seldom share an expert, so that sorting them would save no reading."""
    return problem.tokens <= max(1, _max_gemv_tokens(problem)) and "lora" not in problem.features


def _max_gemv_tokens(problem: Problem) -> int:
    return min(MAX_GEMV_SLOTS, (problem.all_experts or problem.experts) // 4) // problem.slots_per_token


def chunk_tokens(problem: Problem) -> int:
    quantized, itemsize = tiles.multiplies_quantized(problem), problem.dtype.itemsize
    slot_bytes = problem.hidden * itemsize + 4 + problem.intermediate * (6 if quantized else itemsize)
    return tokens_that_fit(problem, slot_bytes, 2 * problem.hidden * quantized)


def turning_points(problem: Problem) -> list[int]:
    """Returns token counts that, with the powers of two, meet every plan of this layer at this k."""
    table, all_experts = find_table(problem), problem.all_experts or problem.experts
    listed = [cdiv(tokens * all_experts, problem.experts) for tokens in {*table.up, *table.down}] if table else []
    return [*listed, _max_gemv_tokens(problem), _max_gemv_tokens(problem) + 1, chunk_tokens(problem)]


def find_table(problem: Problem) -> tables.Table | None:
    return tables.find(tables.file_name(problem), config_dir())


def gemm_plan(problem: Problem) -> GemmPlan:
    return _gemm_plan(problem, config_dir())


@functools.lru_cache(maxsize=4096)
def _gemm_plan(problem: Problem, user_folder: str) -> GemmPlan:
    up, down = listed_configs(problem, table := tables.find(tables.file_name(problem), user_folder))
    source = str(table.path) if table else FORMULA
    return GemmPlan(tiles.legalize(up, problem, "up"), tiles.legalize(down, problem, "down"), source)


def listed_configs(problem: Problem, table: tables.Table | None) -> tuple[GemmConfig, GemmConfig]:
    """Returns up's and down's configs, before they are made legal."""
    if table:
        return tables.nearest(table.up, problem), tables.nearest(table.down, problem)
    return tiles.default_config(problem, "up"), tiles.default_config(problem, "down")


def gemv_plan(problem: Problem, transposed: tuple[bool, bool]) -> GemvPlan:
    return _gemv_plan(problem, transposed, config_dir())


@functools.lru_cache(maxsize=1024)
def _gemv_plan(problem: Problem, transposed: tuple[bool, bool], user_folder: str) -> GemvPlan:
    table = tables.find(tables.file_name(problem), user_folder)
    if table and table.strips and not any(transposed):
        up, down = tables.nearest(table.strips, problem)
        return GemvPlan(gemv.legalize(up, problem, "up"), gemv.legalize(down, problem, "down"), str(table.path))
    up, down = (gemv.default_config(problem, *of_step) for of_step in zip(STEPS, transposed, strict=True))
    return GemvPlan(up, down, FORMULA)


def reread_tables() -> None:
    for cached in (tables.find, _gemm_plan, _gemv_plan):
        cached.cache_clear()


def describe(problem: Problem) -> list[str]:
    def lines(kind: str, plan: Plan) -> list[str]:
        return [f"{kind}: from {plan.source}", f"  up: {plan.up}", f"  down: {plan.down}"]

    if not is_tiny(problem):
        return lines("tiles", gemm_plan(problem))
    # The problem does not say whether strided weights are transposed.
    configs = [] if "strided_weights" in problem.features else lines("strips", gemv_plan(problem, (False, False)))
    return ["kernels: matrix-vector, with no sort", *configs]
