"""The launches that make up one call."""

import functools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from moe_dispatch import Activation, ExpertWeights
from moe_dispatch.backend import Call, Problem
from moe_dispatch.ops import steps
from moe_dispatch.ops.kernels.rows import Rows
from moe_dispatch.ops.kernels.slots import Slots
from moe_dispatch.ops.kernels.sort import SortedRouting
from moe_dispatch.ops.launch import INTERPRETED, Launch, compile_all, constants, pointers, start_all
from moe_dispatch.ops.sizes import ACTIVATION_GROUP, cdiv

from . import hardware, plan, tiles
from .kernels import gemv, grouped, matmul
from .kernels.operands import WeightOperand
from .plan import GemvPlan, Plan
from .projection import Weights, descriptor
from .tiles import GemmConfig, Step

_form_of = functools.lru_cache(maxsize=64)(steps.form_of)


class TritonLayer:
    """The backend's prepared weights."""

    def __init__(self, weights: ExpertWeights) -> None:
        gate, up, down = weights.projections()
        self.gate, self.up, self.down = Weights(gate) if gate else None, Weights(up), Weights(down)
        assert isinstance(weights.activation, Activation)
        self.form = _form_of(weights.activation)
        self.specializations = (
            self.gate and self.gate.specialization,
            self.up.specialization,
            self.down.specialization,
        )
        self.transposed = (self.up.specialization.is_transposed, self.down.specialization.is_transposed)
        self._matrices: dict[str, tuple[WeightOperand | None, WeightOperand, WeightOperand]] = {}

    def run(self, call: Call, cut: Plan | None = None) -> None:
        """cut: in place of the planned one."""
        for chunk, its_cut, launches in self._chunks(call, cut):
            tensors = pointers(chunk.hidden, chunk.topk_weights, chunk.topk_ids, chunk.expert_map, chunk.out)
            start_all(launches, chunk.problem.target, (self.specializations, chunk.problem, its_cut, tensors))

    def build(self, problem: Problem) -> None:
        table = plan.find_table(problem)
        compile_all(self.launches, problem, (*table.up, *table.down) if table else ())

    def launches(self, call: Call, cut: Plan | None = None) -> Iterator[Launch]:
        for _, _, launches in self._chunks(call, cut):
            yield from launches

    def cut(self, problem: Problem) -> Plan:
        return plan.gemv_plan(problem, self.transposed) if plan.is_tiny(problem) else plan.gemm_plan(problem)

    def _chunks(self, call: Call, given: Plan | None) -> Iterator[tuple[Call, Plan, Iterable[Launch]]]:
        if isinstance(cut := given or self.cut(call.problem), GemvPlan):
            yield call, cut, self.gemv_launches(call, cut)
            return
        for chunk in call.chunks(plan.chunk_tokens(call.problem)):
            tiling = cut if given or chunk is call else plan.gemm_plan(chunk.problem)
            yield chunk, tiling, self.grouped_launches(chunk, tiling.up, tiling.down)

    def gemv_launches(self, call: Call, striping: GemvPlan) -> tuple[Launch, Launch]:
        problem, slots, (gate, up, down) = call.problem, steps.slots_of(call), self._operands(call.problem)
        count, terms = problem.tokens * slots.per_token, slots.per_token if call.combine else 1
        wide_enough = torch.float32 if problem.dtype == torch.float16 else problem.dtype  # fp16 ends at 65504
        activated = call.hidden.new_empty(count, problem.intermediate, dtype=wide_enough)

        up_strip, down_strip = _strips(striping)
        up_grid = (cdiv(problem.intermediate, striping.up.n), count)
        down_grid = (cdiv(problem.hidden, striping.down.n), count // terms)
        up_arguments = (call.hidden, up, gate, activated, slots, self.form, up_strip)
        down_arguments = (activated, down, call.out, slots, terms, down_strip)
        return (
            Launch(gemv.gemv_gate_up, up_grid, up_arguments, striping.up.warps),
            Launch(gemv.gemv_down, down_grid, down_arguments, striping.down.warps),
        )

    def grouped_launches(self, call: Call, up_tile: GemmConfig, down_tile: GemmConfig) -> Iterator[Launch]:
        problem, slots, new = call.problem, steps.slots_of(call), call.hidden.new_empty
        count, quantized = problem.tokens * problem.slots_per_token, tiles.multiplies_quantized(problem)

        routing, dtype = (
            steps.new_routing(slots),
            self.down.data.dtype,
        )  # quantized activations are of the weights' kind
        hidden = (
            steps.new_quantized(call.hidden, *call.hidden.shape, dtype=dtype) if quantized else Rows(call.hidden, None)
        )
        yield steps.sort_and_quantize(slots, routing, call.hidden, hidden)

        shape = (count, problem.intermediate)
        activated = steps.new_quantized(call.hidden, *shape, dtype=dtype) if quantized else Rows(new(shape), None)
        if not quantized or up_tile.n == ACTIVATION_GROUP * tiles.weights_per_tile(problem, "up"):
            yield self._up(problem, up_tile, hidden, activated, slots, routing)
        else:  # the tile does not hold one whole scale group, so quantizing takes a pass of its own
            exact = new(shape, dtype=torch.float32)
            yield self._up(problem, up_tile, hidden, Rows(exact, None), slots, routing)
            yield steps.quantize_rows(exact, activated, None)

        rows = new((count, problem.hidden))
        yield self._down(problem, down_tile, activated, rows, routing)
        yield steps.finalize(rows, call.out, slots, None, call.combine)

    def _up(
        self, problem: Problem, tile: GemmConfig, hidden: Rows, out: Rows, slots: Slots, routing: SortedRouting
    ) -> Launch:
        (grid, shape), (gate, up, _) = _cut(problem, tile, "up"), self._operands(problem)
        up_tma, gate_tma = (
            w.descriptor(shape.N.value, tile.k) if w and tile.tma else None for w in (self.up, self.gate)
        )
        arguments = (hidden, up, up_tma, gate, gate_tma, out, slots, routing, self.form, shape)
        return Launch(grouped.grouped_gate_up, grid, arguments, tile.warps, tile.stages)

    def _down(self, problem: Problem, tile: GemmConfig, activated: Rows, out: Tensor, routing: SortedRouting) -> Launch:
        (grid, shape), (_, _, down) = _cut(problem, tile, "down"), self._operands(problem)
        rows_tma = descriptor(activated.data, [tile.m, tile.k]) if tile.tma else None
        down_tma = self.down.descriptor(tile.n, tile.k) if tile.tma else None
        arguments = (activated, rows_tma, down, down_tma, out, routing, shape)
        return Launch(grouped.grouped_down, grid, arguments, tile.warps, tile.stages)

    def _operands(self, problem: Problem) -> tuple[WeightOperand | None, WeightOperand, WeightOperand]:
        if (architecture := problem.target.architecture) not in self._matrices:
            has_fp8 = hardware.has_fp8(problem.target)
            gate = self.gate.matrices(has_fp8) if self.gate else None
            self._matrices[architecture] = (gate, self.up.matrices(has_fp8), self.down.matrices(has_fp8))
        return self._matrices[architecture]


@functools.lru_cache(maxsize=4096)
def _cut(problem: Problem, tile: GemmConfig, step: Step) -> tuple[tuple[int], matmul.Tile]:
    """A grid large enough for any routing, since the counts stay on the device, and the tile as kernels take it."""
    count = problem.tokens * problem.slots_per_token
    row_blocks = (count + min(count, problem.experts + problem.shared) * (tile.m - 1)) // tile.m
    width = tile.n // tiles.weights_per_tile(problem, step)
    columns = cdiv(tiles.matrix_shape(problem, step)[0], width * tile.span)
    run = tiles.scale_run(problem, tile.k)
    drain = tiles.must_drain(tile, problem) and not INTERPRETED
    in_turn = step == "up" and tiles.is_row_scaled(problem.format) and tiles.multiplies_quantized(problem)
    in_turn = in_turn and not INTERPRETED
    shape = constants(tile.m, width, tile.k, run, tile.group_m, tile.span, tile.stages, tile.swap, drain, in_turn)
    return (row_blocks * columns,), matmul.Tile(*shape)


@functools.lru_cache(maxsize=1024)
def _strips(striping: GemvPlan) -> list[gemv.GemvTile]:
    return [gemv.GemvTile(*constants(s.n, s.k, s.run, s.stages)) for s in (striping.up, striping.down)]
