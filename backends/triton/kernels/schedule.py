"""Cuts each expert's run of sorted rows into tiles."""

import triton
import triton.language as tl

from moe_dispatch.ops.kernels.sort import SortedRouting


@triton.jit
def find_expert(routing: SortedRouting, BLOCK_M: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns this program's expert (EXPERTS or more for a spare one), and its number among that expert's programs.

    Each expert's rows are aligned to blocks here, so each GEMM can have its own BLOCK_M.
    """
    experts = tl.arange(0, routing.EXPERTS_PADDED)
    bounds = routing.expert_offsets + tl.minimum(experts, routing.EXPERTS - 1)
    rows = tl.where(experts < routing.EXPERTS, tl.load(bounds + 1) - tl.load(bounds), 0)
    programs = tl.cdiv(rows, BLOCK_M) * COLUMNS
    before = tl.cumsum(programs) <= tl.program_id(0)
    packed = tl.sum(tl.where(before, (1 << 32) + programs.to(tl.int64), 0))  # One reduction counts both.
    return (packed >> 32).to(tl.int32), tl.program_id(0) - packed.to(tl.int32)


@triton.jit
def find_tile(
    routing: SortedRouting,
    expert: tl.tensor,
    program: tl.tensor,
    BLOCK_M: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the tile's first row, the end of the expert's rows, and the tile's column.

    GROUP_M row blocks in turn take each column, so that they share its weights in L2.
    """
    start, end = tl.load(routing.expert_offsets + expert), tl.load(routing.expert_offsets + expert + 1)
    first = program // (GROUP_M * COLUMNS) * GROUP_M
    height = tl.minimum(tl.cdiv(end - start, BLOCK_M) - first, GROUP_M)
    place = program % (GROUP_M * COLUMNS)
    return start + (first + place % height) * BLOCK_M, end, place // height
