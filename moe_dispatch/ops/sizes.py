"""States sizes and limits. The planning code uses them too, so this must not import Triton."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..backend import Problem

ALLOCATOR_ALIGNMENT = 64  # torch promises no more on a CPU, so a copy could not mend an address beyond this.
ACTIVATION_GROUP = 128  # columns of a quantized row that share a scale
SCRATCH_BYTES = 2 << 30
MAX_CHUNK_SLOTS = 1 << 20  # keeps grids and the sort's indices far inside 32 bits
MAX_PRECOMPILED_SLOTS = 1 << 18  # gives even 2048 experts the largest tiles


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def has_aligned_rows(tensor: Tensor, alignment: int) -> bool:
    """Tells whether its rows are contiguous, are not broadcast, and start at multiples of this many bytes."""
    *outer, inner = tensor.stride()
    if tensor.data_ptr() % math.gcd(alignment, ALLOCATOR_ALIGNMENT):
        return False
    return inner == 1 and all(outer) and not any(stride * tensor.itemsize % alignment for stride in outer)


def zeros_with_aligned_rows(like: Tensor, shape: Sequence[int], alignment: int) -> Tensor:
    """Returns zeros of that tensor's dtype and device, whose rows are padded to multiples of this many bytes."""
    *outer, columns = shape
    width = cdiv(columns * like.itemsize, alignment) * alignment
    return like.new_zeros(*outer, width, dtype=torch.uint8).view(like.dtype)[..., :columns]


def with_padding(tensor: Tensor) -> Tensor:
    """Returns a stack of matrices with the gaps after its rows, if it is laid out as `zeros_with_aligned_rows` does."""
    if tensor.dim() != 3 or tensor.storage_offset():
        return tensor
    (count, rows, columns), width = tensor.shape, tensor.stride(1)
    fills = count * rows * width * tensor.itemsize == tensor.untyped_storage().nbytes()
    return tensor.as_strided((count, rows, width), tensor.stride()) if fills and width > columns else tensor


def tokens_that_fit(problem: Problem, slot_bytes: int, token_bytes: int) -> int:
    """Returns the most tokens whose scratch fits in SCRATCH_BYTES."""
    slots = problem.slots_per_token
    tokens = min(SCRATCH_BYTES // (slots * slot_bytes + token_bytes), MAX_CHUNK_SLOTS // slots)
    return max(1, tokens // 16 * 16 or tokens)  # Chunks then start at aligned addresses, and need no other kernels.


def sort_block(slots: int) -> tuple[int, int, int]:
    """Returns the ids in a step of a sorting program, the groups of a quantizing one, and their warps."""
    return (1024, 32, 4) if slots <= 2048 else (4096, 128, 8)
