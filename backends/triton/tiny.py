"""Makes the two launches of a tiny call."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from moe_dispatch.backend import Bound, Call
from moe_dispatch.ops import steps
from moe_dispatch.ops.kernels.activation import Activation
from moe_dispatch.ops.kernels.slots import Slots
from moe_dispatch.ops.launch import Launch, Starter, constants
from moe_dispatch.ops.sizes import cdiv

from .kernels.gemv import GemvTile, gemv_down, gemv_gate_up
from .kernels.operands import Operand
from .plan import GemvPlan

Operands = tuple[Operand | None, Operand, Operand]  # gate, up and down


class TinyCall:
    """Holds a call that lacks only its batch and `out`."""

    def __init__(self, call: Call, configs: GemvPlan, operands: Operands, form: Activation) -> None:
        problem, slots = call.problem, steps.slots_of(call)
        self.configs, self.operands, self.form, self.tiles = configs, operands, form, _tiles(configs)
        self.slot_settings = slots[2:]  # all but the ids and weights
        count, self.terms = problem.tokens * slots.per_token, slots.per_token if call.combine else 1
        self.activated_values = count * problem.intermediate
        self.activated_dtype = torch.float32 if problem.dtype == torch.float16 else problem.dtype  # fp16 ends at 65504.
        self.up_grid = (cdiv(problem.intermediate, configs.up.n), count)
        self.down_grid = (cdiv(problem.hidden, configs.down.n), count // self.terms)

    def launches(self, hidden: Tensor, weights: Tensor, ids: Tensor, out: Tensor) -> tuple[Launch, Launch]:
        return self._launches(self.operands, hidden, weights, ids, self._new_activated(hidden), out)

    def bind(self, starter: Starter) -> Bound:
        # Triton takes longer to check a kernel's tensors than to start it, and does not check addresses.
        addresses = tree_map_only(Tensor, Tensor.data_ptr, self.operands)

        def start(hidden: Tensor, weights: Tensor, ids: Tensor, out: Tensor) -> None:
            if not (shortcut := starter.shortcut()):
                return starter.start(self.launches(hidden, weights, ids, out))
            tensors = (hidden, weights, ids, self._new_activated(hidden), out)
            shortcut(self._launches(addresses, *map(Tensor.data_ptr, tensors)))

        return start

    def _new_activated(self, like: Tensor) -> Tensor:
        return like.new_empty(self.activated_values, dtype=self.activated_dtype)

    def _launches(self, operands: Operands, *pointers: Any) -> tuple[Launch, Launch]:
        (gate, up, down), (hidden, weights, ids, activated, out) = operands, pointers
        slots, (up_tile, down_tile), configs = Slots(ids, weights, *self.slot_settings), self.tiles, self.configs
        up_arguments = (hidden, up, gate, activated, slots, self.form, up_tile)
        return (
            Launch(gemv_gate_up, self.up_grid, up_arguments, configs.up.warps),
            Launch(gemv_down, self.down_grid, (activated, down, out, slots, self.terms, down_tile), configs.down.warps),
        )


@functools.lru_cache(maxsize=1024)
def _tiles(configs: GemvPlan) -> list[GemvTile]:
    return [GemvTile(*constants(one.n, one.k, one.run, one.stages)) for one in (configs.up, configs.down)]
