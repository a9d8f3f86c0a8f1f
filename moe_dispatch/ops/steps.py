"""Makes the launches of the shared steps. Nothing is checked here: `moe_dispatch.ops` does that for plugins."""

import torch
from torch import Tensor

from ..backend import Call
from ..base.activations import Activation
from .kernels import activation, combine, permute, quantize, sort
from .kernels.quantize import Scaling
from .kernels.rows import Rows
from .kernels.slots import Slots
from .kernels.sort import SortedRouting
from .launch import Launch, constants
from .sizes import ACTIVATION_GROUP, cdiv, next_power_of_2, sort_block

YES, NO = constants(True, False)
GROUPS_PER_PROGRAM = 32


def make_slots(
    ids: Tensor,
    weights: Tensor,
    experts: int,
    shared: int,
    expert_map: Tensor | None = None,
    scaling_factor: float = 1.0,
    weight_on_input: bool = False,
) -> Slots:
    k, known_ids = ids.shape[1], 0 if expert_map is None else len(expert_map)
    flags = (YES if shared else NO, YES if weight_on_input else NO)
    return Slots(ids, weights, expert_map, known_ids, experts, k, k + shared, scaling_factor, *flags)


def slots_of(call: Call) -> Slots:
    options = (call.expert_map, call.routed_scaling_factor, call.weight_on_input)
    return make_slots(call.topk_ids, call.topk_weights, call.problem.experts, call.problem.shared, *options)


def form_of(form: Activation) -> activation.Activation:
    numbers = (form.alpha, form.limit, form.clamp_after, form.up_offset, form.gate_cap, form.up_cap)
    return activation.Activation(*constants(form.name, form.gated, *numbers))


def new_routing(slots: Slots, *, inverse: bool = False) -> SortedRouting:
    count, experts = len(slots.ids) * slots.per_token, slots.routed_experts + slots.per_token - slots.k
    new = slots.ids.new_empty
    rows = new(count, dtype=torch.int32), new(experts + 1, dtype=torch.int32)
    row_of_slot = new(count, dtype=torch.int32) if inverse else None
    return SortedRouting(*rows, row_of_slot, *constants(experts, next_power_of_2(experts)))


def new_quantized(
    like: Tensor, rows: int, width: int, *, whole_row: bool = False, dtype: torch.dtype = torch.float8_e4m3fn
) -> Rows:
    scales = like.new_empty((rows, 1 if whole_row else cdiv(width, ACTIVATION_GROUP)), dtype=torch.float32)
    return Rows(like.new_empty((rows, width), dtype=dtype), scales)


def sort_and_quantize(slots: Slots, routing: SortedRouting, hidden: Tensor, out: Rows) -> Launch:
    """Sorts the slots and, if `out` has scales, quantizes `hidden` into it."""
    block, groups, warps = sort_block(len(routing.slot_of_row))
    scaling, programs = _scaling(out, False, groups)
    arguments = (slots, routing, hidden, out, len(hidden), scaling, block)
    return Launch(sort.sort_and_quantize, (routing.EXPERTS.value + programs,), arguments, warps)


def quantize_rows(source: Tensor, out: Rows, *, whole_row: bool = False) -> Launch:
    scaling, programs = _scaling(out, whole_row, GROUPS_PER_PROGRAM)
    return Launch(quantize.quantize_rows, (programs,), (source, out, len(source), scaling))


def quantize_activated(gate_up: Tensor, out: Rows, routing: SortedRouting, form: activation.Activation) -> Launch:
    scaling, programs = _scaling(out, False, GROUPS_PER_PROGRAM)
    return Launch(quantize.quantize_activated, (programs,), (gate_up, out, routing.expert_offsets[-1:], form, scaling))


def permute_rows(source: Tensor, out: Tensor, routing: SortedRouting, slots_per_source: int) -> Launch:
    if source.itemsize == 1:  # Not every card has a type for e4m3.
        source, out = source.view(torch.uint8), out.view(torch.uint8)
    width = source.shape[1]
    arguments = (source, out, routing, slots_per_source, width, min(next_power_of_2(width), 2048))
    return Launch(permute.permute_rows, (len(out),), arguments)


def finalize(rows: Tensor, out: Tensor, slots: Slots, row_of_slot: Tensor | None, summed: bool) -> Launch:
    """Weights the rows, and sums each token's if asked. Without `row_of_slot` they are in the slots' order."""
    count, width = rows.shape
    terms, block = slots.per_token if summed else 1, min(1024, next_power_of_2(width))
    arguments = (rows, row_of_slot, out, slots, terms, width, block, 4)
    return Launch(combine.combine, (count // terms * cdiv(width, block),), arguments)


def _scaling(out: Rows, whole_row: bool, groups: int) -> tuple[Scaling, int]:
    """Returns how `out` is scaled, and the number of programs that do it."""
    width = out.data.shape[1]
    scaling = Scaling(*constants(whole_row, width, min(next_power_of_2(width), 8192) if whole_row else groups))
    return scaling, 0 if out.scales is None else cdiv(out.scales.numel(), 1 if whole_row else groups)
