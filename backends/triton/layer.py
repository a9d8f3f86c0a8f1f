"""Lists the launches that make up one call."""

import functools
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace

import torch

from moe_dispatch import Activation
from moe_dispatch.backend import Bound, Call, Experts, Problem
from moe_dispatch.ops import steps
from moe_dispatch.ops.kernels.rows import Rows
from moe_dispatch.ops.kernels.slots import Slots
from moe_dispatch.ops.kernels.sort import SortedRouting
from moe_dispatch.ops.launch import INTERPRETED, Launch, Starter, compile_all, constants, pointers, starter_for
from moe_dispatch.ops.sizes import ACTIVATION_GROUP, cdiv

from . import hardware, plan, tiles
from .kernels import grouped
from .kernels.operands import LowRank
from .kernels.schedule import Tile
from .plan import GemmPlan, GemvPlan, Plan
from .products import Products, indexed, low_rank, plain
from .projection import ProjectionViews, descriptor
from .tiles import GemmConfig, Step
from .tiny import Operands, TinyCall


class TritonLayer:
    """Holds the backend's prepared weights, and launches calls on them."""

    def __init__(self, weights: Experts) -> None:
        gate, up, down = weights.projections()
        self.gate, self.up, self.down = gate and ProjectionViews(gate), ProjectionViews(up), ProjectionViews(down)
        assert isinstance(weights.activation, Activation)
        self.form, self.expert_map = steps.form_of(weights.activation), weights.expert_map
        self.specs = (self.gate and self.gate.spec, self.up.spec, self.down.spec)
        self.transposed = (self.up.spec.is_transposed, self.down.spec.is_transposed)
        self.weights, self.halves = weights, weights.halves()
        self._operands_for: dict[str, Operands] = {}

    def run(self, call: Call, forced: Plan | None = None) -> None:
        """Runs a call by its own plan, or by the one that the tuner forces."""
        for chunk, its_plan, launches in self._chunks(call, forced):
            self._starter(chunk, its_plan).start(launches)

    def bind(self, call: Call) -> Bound:
        """Plans a tiny call once. The launches of any other take the host far longer than its plan."""
        call = replace(call, expert_map=self.expert_map)
        if isinstance(configs := self.plan(call.problem), GemvPlan):
            return self._tiny(call, configs).bind(self._starter(call, configs))
        options = {name: getattr(call, name) for name in ("expert_map", "routed_scaling_factor", "weight_on_input")}
        call_on = functools.partial(Call, problem=call.problem, **options)
        return lambda hidden, weights, ids, out: self.run(
            call_on(hidden=hidden, topk_weights=weights, topk_ids=ids, out=out)
        )

    def _starter(self, call: Call, its_plan: Plan) -> Starter:
        tensors = pointers(call.hidden, call.topk_weights, call.topk_ids, call.expert_map, call.out)
        signature = (self.specs, call.problem, its_plan, tensors, self.training_signature(call))
        return starter_for(call.problem.target, signature)

    def training_signature(self, call: Call) -> Hashable:
        """Returns what else the kernels are compiled for, in a call that has factors or keeps something."""
        if call.kept is None and "lora" not in call.problem.features:
            return None
        return pointers(call.kept, *call.lora), *(None if factor is None else factor.shape for factor in call.lora)

    def recompute(self, call: Call, routing: SortedRouting) -> Iterator[Launch]:
        """Fills `call.kept`, and nothing else."""
        config, hidden = plan.gemm_plan(call.problem).up, Rows(call.hidden, None)
        return self._gate_up_launches(call, config, hidden, Rows(None, None), steps.slots_of(call), routing)

    @functools.cached_property
    def w13_parts(self) -> list[ProjectionViews]:
        """Returns matrices that, one below the other, have gate's rows and then up's."""
        if isinstance(w13 := self.weights.w13, tuple) or self.weights.interleaved:
            return [side for side in (self.gate, self.up) if side]
        return [plain(w13)]

    def build(self, problem: Problem) -> None:
        # The kernels depend on the dtype of the layer's own map.
        compile_all(lambda call: self.launches(replace(call, expert_map=self.expert_map)), problem, plan.turning_points)

    def launches(self, call: Call, forced: Plan | None = None) -> Iterator[Launch]:
        for _, _, launches in self._chunks(call, forced):
            yield from launches

    def plan(self, problem: Problem) -> Plan:
        return plan.gemv_plan(problem, self.transposed) if plan.is_tiny(problem) else plan.gemm_plan(problem)

    def _chunks(self, call: Call, forced: Plan | None) -> Iterator[tuple[Call, Plan, Iterable[Launch]]]:
        if isinstance(whole := forced or self.plan(call.problem), GemvPlan):
            yield call, whole, self._tiny(call, whole).launches(call.hidden, call.topk_weights, call.topk_ids, call.out)
            return
        for chunk in call.chunks(plan.chunk_tokens(call.problem)):
            its_plan = whole if forced or chunk is call else plan.gemm_plan(chunk.problem)
            yield chunk, its_plan, self._gemm_launches(chunk, its_plan)

    def _tiny(self, call: Call, configs: GemvPlan) -> TinyCall:
        return TinyCall(call, configs, self._operands(call.problem), self.form)

    def _gemm_launches(self, call: Call, configs: GemmPlan) -> Iterator[Launch]:
        problem, slots, (_, _, down) = call.problem, steps.slots_of(call), self._operands(call.problem)
        count, quantized = problem.tokens * slots.per_token, tiles.multiplies_quantized(problem)
        new, shape = call.hidden.new_empty, (count, problem.intermediate)
        if quantized:  # The activations take the weights' kind of number.
            hidden = steps.new_quantized(call.hidden, *call.hidden.shape, dtype=self.down.data.dtype)
            activated = steps.new_quantized(call.hidden, *shape, dtype=self.down.data.dtype)
        else:
            hidden, activated = Rows(call.hidden, None), Rows(new(shape), None)
        routing = steps.new_routing(slots)
        yield steps.sort_and_quantize(slots, routing, call.hidden, hidden)

        # Unless a tile holds one whole scale group, quantizing takes a pass of its own.
        is_fused = not quantized or configs.up.n // tiles.weights_per_tile(problem, "up") == ACTIVATION_GROUP
        out = activated if is_fused else Rows(new(shape, dtype=torch.float32), None)
        yield from self._gate_up_launches(call, configs.up, hidden, out, slots, routing)
        if not is_fused:
            yield steps.quantize_rows(out.data, activated)

        update, (_, _, a, b) = None, call.lora
        if a is not None and b is not None:
            update = low_rank(new(count, a.shape[1]), b)
            yield Products(problem, routing).back(indexed(activated.data), [plain(a.mT)], indexed(update.rows))
        config, (grid, tile) = configs.down, _grid_and_tile(problem, configs.down, "down")
        rows = new((count, problem.hidden))
        rows_tma = descriptor(activated.data, [config.m, config.k]) if config.tma else None
        down_tma = self.down.descriptor(config.n, config.k) if config.tma else None
        down_arguments = (activated, rows_tma, down, down_tma, update, rows, routing, tile)
        yield Launch(grouped.grouped_down, grid, down_arguments, config.warps, config.stages)
        yield steps.finalize(rows, call.out, slots, None, call.combine)

    def _gate_up_launches(
        self, call: Call, config: GemmConfig, hidden: Rows, out: Rows, slots: Slots, routing: SortedRouting
    ) -> Iterator[Launch]:
        problem, (gate, up, _), (a, b, _, _) = call.problem, self._operands(call.problem), call.lora
        updates: list[LowRank | None] = [None, None]  # of up and of gate
        if a is not None and b is not None:
            rows = call.hidden.new_empty(len(routing.slot_of_row), a.shape[1])
            yield Products(problem, routing).back(indexed(call.hidden, slots.per_token), [plain(a.mT)], indexed(rows))
            updates = [low_rank(rows, b[:, half]) for half in self.halves[::-1]] if gate else [low_rank(rows, b), None]
        grid, tile = _grid_and_tile(problem, config, "up")
        up_tma, gate_tma = (
            w.descriptor(tile.N.value, config.k) if w and config.tma else None for w in (self.up, self.gate)
        )
        shapes = (tile, tile._replace(M=tile.M // 2)) if tiles.halves_last_tile(config, problem) else (tile,)
        arguments = (hidden, up, up_tma, gate, gate_tma, *updates, out, call.kept, slots, routing, self.form, shapes)
        yield Launch(grouped.grouped_gate_up, grid, arguments, config.warps, config.stages)

    def _operands(self, problem: Problem) -> Operands:
        if (architecture := problem.target.architecture) not in self._operands_for:
            has_fp8 = hardware.has_fp8(problem.target)
            gate = self.gate.operand(has_fp8) if self.gate else None
            self._operands_for[architecture] = (gate, self.up.operand(has_fp8), self.down.operand(has_fp8))
        return self._operands_for[architecture]


@functools.lru_cache(maxsize=4096)
def _grid_and_tile(problem: Problem, config: GemmConfig, step: Step) -> tuple[tuple[int], Tile]:
    """Returns the grid and the kernel's constants."""
    row_blocks = tiles.most_row_blocks(problem, config.m)
    width = config.n // tiles.weights_per_tile(problem, step)
    columns = cdiv(tiles.matrix_shape(problem, step)[0], width * config.span)
    sizes = (config.m, width, config.k, tiles.run_of(config, problem), config.group_m, config.span, config.stages)
    in_turn = step == "up" and tiles.is_row_scaled(problem.format) and tiles.multiplies_quantized(problem)
    assembly = (False, False) if INTERPRETED else (tiles.must_drain(config, problem), in_turn)
    return (row_blocks * columns,), Tile(*constants(*sizes, config.swap, tiles.deal(config, problem, width), *assembly))
