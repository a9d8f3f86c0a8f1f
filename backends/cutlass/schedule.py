"""How a call on sm90 is cut up. Pure, so `explain` can ask about a card that isn't here."""

import functools
from typing import NamedTuple

from moe_dispatch.backend import Problem

MOST_VECTOR_SLOTS = 32
WHOLE_BYTES = 128 << 20  # of the down projection's rows; more are made and summed half at a time


class Schedule(NamedTuple):
    """The fields of the struct in csrc/sm90/arguments.cuh."""

    matrix_vector: bool
    tile_rows: int
    fused: bool
    slabs: int
    flags: int = 0


@functools.lru_cache(maxsize=4096)
def of(problem: Problem, kind: str) -> Schedule:
    slots, rows = problem.tokens * problem.slots_per_token, problem.rows_per_expert
    if kind != "w4a8" and 0 < slots <= min(MOST_VECTOR_SLOTS, max(problem.slots_per_token, problem.experts // 2)):
        return Schedule(True, 0, False, 0, 0)
    return Schedule(
        matrix_vector=False,
        tile_rows=32 if rows <= 10 else 64 if rows <= 24 else 128,
        fused=True,
        flags=25 if "w4" in kind else 17,
        slabs=1 if 2 * slots * problem.hidden <= WHOLE_BYTES else 2,
    )
