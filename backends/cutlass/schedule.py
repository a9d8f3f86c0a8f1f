"""How a call on sm90 is cut up. Pure, so `explain` can ask about a card that isn't here."""

import functools
from typing import NamedTuple

from moe_dispatch.backend import Problem
from moe_dispatch.ops.sizes import cdiv

MAX_GEMV_SLOTS = 32
MAX_REPEATED_BYTES = 24 << 20  # reading more a second time takes longer than sorting
WHOLE_BYTES = 128 << 20  # of the down projection's rows; more are made and summed half at a time
CACHED_BYTES = 24 << 20  # of those rows stay in L2 until they are summed
MAX_BLOCK_M = 128
BLOCK_N = 256  # outputs of a tile of the down projection


class Kind(NamedTuple):
    weight_bytes: float
    max_gemv_width: int  # the inputs that a block of the matrix-vector kernels holds
    short_tiles: dict[int, int]  # up to so many rows for the average expert, tiles have at most so many
    narrow: int = 0  # up to this I, keeping down's rows in L2 is worth more launches


KINDS = {
    "w16a16": Kind(2, 8192, {10: 32, 24: 64}),
    "fp8": Kind(1, 16384, {}, narrow=512),
    "w4a8": Kind(0.5, 0, {36: 64}),
    "w4a16": Kind(0.5, 16384, {32: 32}),
}


class Schedule(NamedTuple):
    """The fields of the struct in csrc/sm90/arguments.cuh."""

    gemv: bool
    block_m: int = 0
    n_splits: int = 1

    def __str__(self) -> str:
        if self.gemv:
            return "matrix-vector, with no sort"
        in_slabs = f", down in {self.n_splits} slabs" if self.n_splits > 1 else ""
        return f"grouped, in tiles of up to {self.block_m} rows{in_slabs}"


@functools.lru_cache(maxsize=4096)
def of(problem: Problem, library: str) -> Schedule:
    kind, slots = KINDS[library], problem.tokens * problem.slots_per_token
    fits = 0 < slots <= MAX_GEMV_SLOTS and max(problem.hidden, problem.intermediate) <= kind.max_gemv_width
    expert_bytes = 3 * problem.hidden * problem.intermediate * kind.weight_bytes
    if fits and _repeats(problem) * expert_bytes <= MAX_REPEATED_BYTES:
        return Schedule(gemv=True)
    return grouped(problem, library)


def grouped(problem: Problem, library: str) -> Schedule:
    short_enough = (rows for most, rows in KINDS[library].short_tiles.items() if problem.rows_per_expert <= most)
    return Schedule(gemv=False, block_m=next(short_enough, MAX_BLOCK_M), n_splits=_n_splits(problem, library))


def _n_splits(problem: Problem, library: str) -> int:
    down_bytes = 2 * problem.tokens * problem.slots_per_token * problem.hidden
    if down_bytes > WHOLE_BYTES:
        wanted = 2
    elif problem.intermediate <= KINDS[library].narrow:
        wanted = max(1, round(down_bytes / CACHED_BYTES))
    else:
        return 1
    columns = cdiv(problem.hidden, BLOCK_N)
    return cdiv(columns, cdiv(columns, wanted))  # all but the last have equally many whole columns


def _repeats(problem: Problem) -> float:
    """The slots whose expert another token has too, if tokens choose at random."""
    tokens, rows = problem.tokens, problem.rows_per_expert
    chosen = 1 - (1 - min(rows / tokens, 1)) ** tokens
    return problem.experts * (rows - chosen) + problem.shared * (tokens - 1)
