"""Sizes, for the planning code too, which must not import Triton."""

from ..backend import Problem

ACTIVATION_GROUP = 128  # columns of a quantized row that share a scale
SCRATCH_BYTES = 2 << 30
MAX_CHUNK_SLOTS = 1 << 20  # keeps grids and the sort's indices far inside 32 bits
MAX_PRECOMPILED_TOKENS = 1 << 17  # one slot a token then gives 1024 experts the largest tiles


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def next_power_of_2(size: int) -> int:
    """The next power of two."""
    return 1 << (size - 1).bit_length()


def tokens_that_fit(problem: Problem, slot_bytes: int, token_bytes: int) -> int:
    """The most tokens whose scratch fits in SCRATCH_BYTES."""
    slots = problem.slots_per_token
    return max(1, min(SCRATCH_BYTES // (slots * slot_bytes + token_bytes), MAX_CHUNK_SLOTS // slots))


def sort_block(slots: int) -> tuple[int, int, int]:
    """The ids that a sorting program reads at a step, the groups that a quantizing one does, and their warps."""
    return (1024, 32, 4) if slots <= 2048 else (4096, 128, 8)
