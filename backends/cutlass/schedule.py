"""How a call on sm90 is cut up. Pure, so `explain` can ask about a card that isn't here."""

import functools
from typing import NamedTuple

from moe_dispatch.backend import Problem

MOST_VECTOR_SLOTS = 32
WIDEST_VECTOR = {"w16a16": 8192, "fp8": 16384, "w4a16": 16384}  # that a block keeps in registers
# Up to so many rows for the average expert, tiles have at most so many.
SHORT_TILES = {"w16a16": ((10, 32), (24, 64)), "fp8": ((10, 32), (24, 64)), "w4a8": ((36, 64),), "w4a16": ((32, 32),)}
WHOLE_BYTES = 128 << 20  # of the down projection's rows; more are made and summed half at a time


class Schedule(NamedTuple):
    """The fields of the struct in csrc/sm90/arguments.cuh."""

    matrix_vector: bool
    tile_rows: int
    slabs: int
    flags: int = 0


@functools.lru_cache(maxsize=4096)
def of(problem: Problem, kind: str) -> Schedule:
    slots, rows = problem.tokens * problem.slots_per_token, problem.rows_per_expert
    is_tiny = 0 < slots <= min(MOST_VECTOR_SLOTS, max(problem.slots_per_token, problem.experts // 2))
    if is_tiny and max(problem.hidden, problem.intermediate) <= WIDEST_VECTOR.get(kind, 0):
        return Schedule(True, 0, 0, 0x205)
    return Schedule(
        matrix_vector=False,
        tile_rows=next((tile for most, tile in SHORT_TILES[kind] if rows <= most), 128),
        slabs=1 if 2 * slots * problem.hidden <= WHOLE_BYTES else 2,
    )
