"""Runs `moe_dispatch.ops` on an NVIDIA GPU. Each function allocates its result and starts one kernel."""

import torch
from torch import Tensor

from ..backend import target_of
from . import kernels, steps
from .alignment import Alignment
from .kernels.rows import Rows
from .kernels.sort import SortedRouting
from .launch import Launch, constants
from .sizes import cdiv, next_power_of_2


def align(ids: Tensor, experts: int, shared: int, expert_map: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    slots = steps.make_slots(ids, ids, experts, shared, expert_map)  # Sorting reads no weights.
    routing = steps.new_routing(slots, inverse=True)
    routing.slot_of_row.fill_(-1)
    _start(steps.sort_and_quantize(slots, routing, ids, Rows(ids, None)), ids)
    assert routing.row_of_slot is not None
    return routing.expert_offsets, routing.slot_of_row, routing.row_of_slot.view(len(ids), -1)


def problem_sizes(offsets: Tensor, outputs: int, inputs: int, swap: bool) -> Tensor:
    sizes, block = offsets.new_empty((len(offsets) - 1, 3)), 128
    arguments = (offsets, sizes, outputs, inputs, len(sizes), swap, block)
    return _start(Launch(kernels.sort.problem_sizes, (cdiv(len(sizes), block),), arguments), sizes)


def permute(source: Tensor, alignment: Alignment, slots_per_source: int) -> Tensor:
    rows = source.new_empty((len(alignment.slot_of_row), source.shape[1]))
    return _start(steps.permute_rows(source, rows, _routing(alignment), slots_per_source), rows)


def quantize(rows: Tensor, whole_row: bool) -> tuple[Tensor, Tensor]:
    out = steps.new_quantized(rows, *rows.shape, whole_row=whole_row)
    return _start(steps.quantize_rows(rows, out, whole_row=whole_row), out.data), out.scales


def transpose_scales(scales: Tensor, alignment: Alignment) -> Tensor:
    (count, groups), out, rows = scales.shape, scales.new_empty(scales.numel()), 32
    arguments = (scales, out, _routing(alignment), groups, rows, min(next_power_of_2(groups), 64))
    return _start(Launch(kernels.permute.transpose_scales, (cdiv(count, rows),), arguments), out)


def finalize(rows: Tensor, weights: Tensor, alignment: Alignment, scaling_factor: float, combine: bool) -> Tensor:
    tokens, per_token = alignment.row_of_slot.shape
    out = rows.new_empty((tokens, rows.shape[1]) if combine else (tokens, per_token, rows.shape[1]))
    slots = steps.make_slots(weights, weights, 0, alignment.shared, None, scaling_factor)  # It reads no ids.
    return _start(steps.finalize(rows, out, slots, alignment.row_of_slot, combine), out)


def _routing(alignment: Alignment) -> SortedRouting:
    experts = len(alignment.offsets) - 1
    return SortedRouting(alignment.slot_of_row, alignment.offsets, None, *constants(experts, next_power_of_2(experts)))


def _start(launch: Launch, result: Tensor) -> Tensor:
    with torch.cuda.device_of(result):
        launch.start(target_of(result.device))
    return result
