"""Chooses how a call on sm90 is cut up. It is pure, so `explain` can ask about a card that isn't here."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from moe_dispatch.backend import Problem
from moe_dispatch.ops.sizes import cdiv

MAX_GEMV_SLOTS = 32
MAX_WASTED_BYTES = 24 << 20  # reading more a second time, or waiting as long, takes longer than sorting
WHOLE_BYTES = 128 << 20  # of the down projection's rows; more are made and summed half at a time
CACHED_BYTES = 24 << 20  # of those rows stay in L2 until they are summed
BLOCK_M = 128
SHORT_BLOCK_M = 32  # decoded weights have a kernel of their own for tiles this short
TALL_BLOCK_M = 256  # and e4m7 one for tiles this tall, which decode each weight half as often
BLOCK_N = 256  # outputs of a tile of the down projection


@dataclass(frozen=True, eq=False, kw_only=True)
class Kernels:
    """Holds all that planning knows of one library."""

    weight_bytes: float
    max_gemv_width: int = 0  # the inputs that a block of its GEMV kernels holds
    short_tiles: tuple[tuple[int, int], ...] = ()  # up to so many rows for the average expert, block_m is so many
    max_short_width: float = math.inf  # past this I, down's tiles are too few and long for a short tile's two stages
    tall_from: float = math.inf  # rows for the average expert
    narrow: int = 0  # up to this I, keeping down's rows in L2 is worth more launches
    activated_bytes: int = 2  # of scratch for an activated value, at most


class Schedule(NamedTuple):
    """Holds the fields of the struct in csrc/sm90/arguments.cuh."""

    gemv: bool
    block_m: int = 0
    n_splits: int = 1

    def __str__(self) -> str:
        if self.gemv:
            return "matrix-vector, with no sort"
        splits = f", down in {self.n_splits} splits" if self.n_splits > 1 else ""
        return f"grouped, in tiles of up to {self.block_m} rows{splits}"


@functools.lru_cache(maxsize=4096)
def of(problem: Problem, kernels: Kernels) -> Schedule:
    slots = problem.tokens * problem.slots_per_token
    fits = 0 < slots <= MAX_GEMV_SLOTS and max(problem.hidden, problem.intermediate) <= kernels.max_gemv_width
    matrices = 2 if "ungated" in problem.features else 3
    expert_bytes = matrices * problem.hidden * problem.intermediate * kernels.weight_bytes
    if fits and (_repeats(problem) + _idle(problem)) * expert_bytes <= MAX_WASTED_BYTES:
        return Schedule(gemv=True)
    return grouped(problem, kernels)


def grouped(problem: Problem, kernels: Kernels) -> Schedule:
    short_tiles = kernels.short_tiles if problem.intermediate <= kernels.max_short_width else ()
    short_enough = (rows for limit, rows in short_tiles if problem.rows_per_expert <= limit)
    tallest = TALL_BLOCK_M if problem.rows_per_expert >= kernels.tall_from else BLOCK_M
    return Schedule(gemv=False, block_m=next(short_enough, tallest), n_splits=_n_splits(problem, kernels))


def _n_splits(problem: Problem, kernels: Kernels) -> int:
    down_bytes = 2 * problem.tokens * problem.slots_per_token * problem.hidden
    if down_bytes > WHOLE_BYTES:
        wanted = 2
    elif problem.intermediate <= kernels.narrow:
        wanted = max(1, round(down_bytes / CACHED_BYTES))
    else:
        return 1
    n_blocks = cdiv(problem.hidden, BLOCK_N)
    return cdiv(n_blocks, cdiv(n_blocks, wanted))  # all but the last have equally many N blocks


def _repeats(problem: Problem) -> float:
    """Returns how many slots have an expert that another token has too, if tokens choose at random."""
    tokens, rows = problem.tokens, problem.rows_per_expert
    chosen = 1 - (1 - min(rows / tokens, 1)) ** tokens
    return problem.experts * (rows - chosen) + problem.shared * (tokens - 1)


def _idle(problem: Problem) -> float:
    """Returns how many slots' time a rank's SMs wait. Each token has an equal share of them, whatever it has here."""
    here = min(problem.experts / (problem.all_experts or problem.experts), 1)
    return (problem.tokens - 1) * math.sqrt(problem.k * here * (1 - here))
