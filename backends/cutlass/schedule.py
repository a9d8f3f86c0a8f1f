"""How a call on sm90 is cut up. Pure, so `explain` can ask about a card that isn't here."""

import functools
from typing import NamedTuple

from moe_dispatch.backend import Problem

MOST_VECTOR_SLOTS = 32
WIDEST_VECTOR = {"w16a16": 8192, "fp8": 16384, "w4a16": 16384}  # that a block keeps in registers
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
    is_tiny = 0 < slots <= min(MOST_VECTOR_SLOTS, max(problem.slots_per_token, problem.experts // 2))
    if is_tiny and max(problem.hidden, problem.intermediate) <= WIDEST_VECTOR.get(kind, 0):
        return Schedule(True, 0, False, 0, 4)
    return Schedule(
        matrix_vector=False,
        tile_rows=32 if rows <= 10 else 64 if rows <= 24 else 128,
        fused=True,
        flags=57 if "w4" in kind else 17,
        slabs=1 if 2 * slots * problem.hidden <= WHOLE_BYTES else 2,
    )
