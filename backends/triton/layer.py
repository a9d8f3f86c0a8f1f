"""The launches that make up one call."""

from collections.abc import Iterator

import torch
from torch import Tensor

from moe_dispatch import Activation, ExpertWeights
from moe_dispatch.backend import Call, Problem

from ..common import steps
from ..common.kernels.rows import Rows
from ..common.kernels.slots import Slots
from ..common.kernels.sort import Sorted
from ..common.launch import Launch, compile_all, constants
from ..common.sizes import ACTIVATION_GROUP, blocks
from . import plan, strips, tiles
from .kernels import grouped, matmul, vector
from .projection import Weights, descriptor
from .strips import Strip
from .tiles import Step, Tile


class Layer:
    """The backend's prepared weights."""

    def __init__(self, weights: ExpertWeights) -> None:
        gate, up, down = weights.projections()
        self.gate, self.up, self.down = Weights(gate) if gate else None, Weights(up), Weights(down)
        assert isinstance(weights.activation, Activation)
        self.form = steps.form_of(weights.activation)

    def run(self, call: Call) -> None:
        for launch in self.launches(call):
            launch.start(call.problem.target)

    def build(self, problem: Problem) -> None:
        table = plan.find_table(problem)
        compile_all(self.launches, problem, (*table.up, *table.down) if table else ())

    def launches(self, call: Call) -> Iterator[Launch]:
        if plan.is_tiny(call.problem):
            yield from self.vector_launches(
                call,
                strips.by_formula(call.problem, "up", self.up.is_transposed),
                strips.by_formula(call.problem, "down", self.down.is_transposed),
            )
        else:
            for chunk in call.chunks(plan.chunk_tokens(call.problem)):
                tiling = plan.tiling(chunk.problem)
                yield from self.grouped_launches(chunk, tiling.up, tiling.down)

    def vector_launches(self, call: Call, up_strip: Strip, down_strip: Strip) -> Iterator[Launch]:
        problem, slots = call.problem, steps.slots_of(call)
        count, target = problem.tokens * problem.slots_per_token, problem.target
        wide_enough = torch.float32 if problem.dtype == torch.float16 else problem.dtype  # fp16 ends at 65504
        activated = call.hidden.new_empty((count, problem.intermediate), dtype=wide_enough)

        gate = self.gate.matrices(target) if self.gate else None
        arguments = (call.hidden, self.up.matrices(target), gate, activated, slots, self.form, _strip(up_strip))
        yield Launch(vector.vector_up, (blocks(problem.intermediate, up_strip.n), count), arguments, up_strip.warps)

        terms = problem.slots_per_token if call.combine else 1
        grid = (blocks(problem.hidden, down_strip.n), count // terms)
        operands = (activated, self.down.matrices(target), call.out, slots, terms, _strip(down_strip))
        yield Launch(vector.vector_down, grid, operands, down_strip.warps)

    def grouped_launches(self, call: Call, up_tile: Tile, down_tile: Tile) -> Iterator[Launch]:
        problem, slots, new = call.problem, steps.slots_of(call), call.hidden.new_empty
        count, quantized = problem.tokens * problem.slots_per_token, tiles.multiplies_quantized(problem)

        order, dtype = steps.new_order(slots), self.down.data.dtype  # quantized activations are of the weights' kind
        hidden = (
            steps.new_quantized(call.hidden, *call.hidden.shape, dtype=dtype) if quantized else Rows(call.hidden, None)
        )
        yield steps.sort_and_quantize(slots, order, call.hidden, hidden)

        shape = (count, problem.intermediate)
        activated = steps.new_quantized(call.hidden, *shape, dtype=dtype) if quantized else Rows(new(shape), None)
        if not quantized or up_tile.n == ACTIVATION_GROUP * tiles.weights_per_tile(problem, "up"):
            yield self._up(problem, up_tile, hidden, activated, slots, order)
        else:  # the tile does not hold one whole scale group, so quantizing takes a pass of its own
            exact = new(shape, dtype=torch.float32)
            yield self._up(problem, up_tile, hidden, Rows(exact, None), slots, order)
            yield steps.quantize_rows(exact, activated, None)

        rows = new((count, problem.hidden))
        yield self._down(problem, down_tile, activated, rows, order)
        yield steps.finalize(rows, call.out, slots, None, call.combine)

    def _up(self, problem: Problem, tile: Tile, hidden: Rows, out: Rows, slots: Slots, order: Sorted) -> Launch:
        grid, shape = _cut(problem, tile, "up")
        operands = []
        for weights in (self.up, self.gate):
            tma = (
                descriptor(weights.data, [1, shape.N.value, tile.k // weights.per_item])
                if weights and tile.tma
                else None
            )
            operands += [weights.matrices(problem.target) if weights else None, tma]
        arguments = (hidden, *operands, out, slots, order, self.form, shape)
        return Launch(grouped.grouped_up, grid, arguments, tile.warps, tile.stages)

    def _down(self, problem: Problem, tile: Tile, activated: Rows, out: Tensor, order: Sorted) -> Launch:
        grid, shape = _cut(problem, tile, "down")
        rows_tma = descriptor(activated.data, [tile.m, tile.k]) if tile.tma else None
        weights_tma = descriptor(self.down.data, [1, tile.n, tile.k // self.down.per_item]) if tile.tma else None
        arguments = (activated, rows_tma, self.down.matrices(problem.target), weights_tma, out, order, shape)
        return Launch(grouped.grouped_down, grid, arguments, tile.warps, tile.stages)


def _cut(problem: Problem, tile: Tile, step: Step) -> tuple[tuple[int], matmul.Tile]:
    """A grid large enough for any routing, since the counts stay on the device, and the tile as kernels take it."""
    count = problem.tokens * problem.slots_per_token
    row_blocks = (count + min(count, problem.experts + problem.shared) * (tile.m - 1)) // tile.m
    width = tile.n // tiles.weights_per_tile(problem, step)
    columns = blocks(tiles.matrix_shape(problem, step)[0], width * tile.span)
    run = tiles.scale_run(problem, tile.k)
    shape = matmul.Tile(*constants(tile.m, width, tile.k, run, tile.group_m, tile.span, tile.stages, tile.swap))
    return (row_blocks * columns,), shape


def _strip(strip: Strip) -> vector.Strip:
    return vector.Strip(*constants(strip.n, strip.k, strip.run, strip.stages))
