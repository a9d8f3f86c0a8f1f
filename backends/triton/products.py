"""Makes the launches of the products that serve both the backward pass and low-rank factors."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from moe_dispatch import QuantizedTensor
from moe_dispatch.backend import Problem, Projection
from moe_dispatch.ops.kernels.sort import SortedRouting
from moe_dispatch.ops.launch import INTERPRETED, Launch, constants
from moe_dispatch.ops.sizes import cdiv

from . import backward_tiles, hardware, tiles
from .backward_tiles import Config, Step
from .kernels import backward
from .kernels.operands import LowRank, Strided
from .kernels.schedule import Indexed, Tile
from .projection import ProjectionViews, descriptor


def indexed(rows: Tensor, slots_per_row: int = 0) -> Indexed:
    """Describes [rows, width], each for so many consecutive slots. By default they are in the sorted order."""
    return Indexed(rows, *constants(rows.stride(0), rows.shape[1], slots_per_row))


def low_rank(rows: Tensor, factor: Tensor) -> LowRank:
    """Describes sorted [slots, rank] times the transpose of [experts, outputs, rank]."""
    return LowRank(rows, strided(factor), *constants(rows.shape[1]))


def strided(matrices: Tensor) -> Strided:
    return Strided(matrices, *constants(*matrices.stride()))


def plain(matrices: Tensor | QuantizedTensor) -> ProjectionViews:
    return ProjectionViews(Projection(weight=matrices, bias=None))


@dataclass(frozen=True)
class Products:
    """Holds what a call's products share."""

    problem: Problem
    routing: SortedRouting

    def back(self, x: Indexed, parts: Sequence[ProjectionViews], out: Indexed, update: LowRank | None = None) -> Launch:
        """Multiplies x by one matrix of each expert, or by two that lie one below the other."""
        config, grid, tile = self.plan("back", parts[0], update)
        arguments: list[object] = [None] * 6
        for index, part in enumerate(parts):
            own = x.start[:, index * part.shape[0] :][:, : part.shape[0]]
            is_dense = config.tma and not x.SLOTS_PER_ROW.value
            arguments[3 * index : 3 * index + 3] = (
                descriptor(own, [config.m, config.n]) if is_dense else None,
                part.operand(hardware.has_fp8(self.problem.target)),
                part.descriptor(config.n, config.k) if config.tma else None,
            )
        return launch(backward.grouped_back, grid, (x, *arguments, update, out, self.routing, tile), config)

    def outer(self, left: Indexed, right: Indexed, out: Tensor) -> Launch:
        """Fills `out` [experts, left's width, right's]."""
        if out.stride(2) > out.stride(1):  # Its transpose is stored faster.
            left, right, out = right, left, out.mT
        config, grid, tile = _plan(self.problem, "outer", *out.shape[1:], False)
        return launch(backward.grouped_outer, grid, (left, right, strided(out), self.routing, tile), config)

    def plan(self, step: Step, weights: ProjectionViews, update: LowRank | None) -> tuple[Config, int, Tile]:
        rows, columns = weights.shape
        columns = max(columns, tiles.MIN_LOW_RANK_WIDTH) if update else columns
        return _plan(self.problem, step, rows, columns, weights.is_packed)


def launch(kernel: object, programs: int, arguments: tuple[object, ...], config: Config) -> Launch:
    return Launch(kernel, (programs,), arguments, config.warps, config.stages, config.registers)


@functools.lru_cache(maxsize=4096)
def _plan(problem: Problem, step: Step, rows: int, columns: int, is_packed: bool) -> tuple[Config, int, Tile]:
    config = backward_tiles.choose(problem, step, rows, columns, is_packed)
    if step == "outer":
        blocks = (problem.experts + problem.shared) * cdiv(rows, config.n)
    else:
        blocks = tiles.most_row_blocks(problem, config.m)
    drains = config.swap and is_packed and problem.target.architecture == "sm90" and not INTERPRETED
    sizes = (config.m, config.n, config.k, backward_tiles.run_of(config, problem, is_packed), config.group)
    tile = Tile(
        *constants(*sizes, config.pieces if step == "down" else 1, config.stages, config.swap, 0, drains, False)
    )
    return config, blocks * cdiv(columns, config.k), tile
