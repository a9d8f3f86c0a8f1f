"""Makes the two launches of a tiny call."""

import functools

import torch
from torch import Tensor

from moe_dispatch.backend import Call
from moe_dispatch.ops import steps
from moe_dispatch.ops.kernels.activation import Activation
from moe_dispatch.ops.kernels.slots import Slots
from moe_dispatch.ops.launch import Launch, constants
from moe_dispatch.ops.sizes import cdiv

from .kernels.gemv import GemvTile, gemv_down, gemv_gate_up
from .kernels.operands import Operand
from .plan import GemvPlan


class TinyCall:
    """Holds a call that lacks only its batch and `out`."""

    def __init__(
        self, call: Call, configs: GemvPlan, operands: tuple[Operand | None, Operand, Operand], form: Activation
    ) -> None:
        problem, slots = call.problem, steps.slots_of(call)
        self.configs, self.operands, self.form, self.tiles = configs, operands, form, _tiles(configs)
        _, _, *self.slot_settings = slots
        count, self.terms = problem.tokens * slots.per_token, slots.per_token if call.combine else 1
        self.activated_values = count * problem.intermediate
        self.activated_dtype = torch.float32 if problem.dtype == torch.float16 else problem.dtype  # fp16 ends at 65504.
        self.up_grid = (cdiv(problem.intermediate, configs.up.n), count)
        self.down_grid = (cdiv(problem.hidden, configs.down.n), count // self.terms)

    def launches(self, hidden: Tensor, weights: Tensor, ids: Tensor, out: Tensor) -> tuple[Launch, Launch]:
        (gate, up, down), (up_tile, down_tile), configs = self.operands, self.tiles, self.configs
        slots = Slots(ids, weights, *self.slot_settings)
        activated = hidden.new_empty(self.activated_values, dtype=self.activated_dtype)
        up_arguments = (hidden, up, gate, activated, slots, self.form, up_tile)
        return (
            Launch(gemv_gate_up, self.up_grid, up_arguments, configs.up.warps),
            Launch(gemv_down, self.down_grid, (activated, down, out, slots, self.terms, down_tile), configs.down.warps),
        )


@functools.lru_cache(maxsize=1024)
def _tiles(configs: GemvPlan) -> list[GemvTile]:
    return [GemvTile(*constants(one.n, one.k, one.run, one.stages)) for one in (configs.up, configs.down)]
