"""Does `moe_dispatch.ops` in plain torch. Like the kernels, it never waits for the device."""

import torch
from torch import Tensor

from ..quant.formats import Format
from .alignment import Alignment
from .sizes import ACTIVATION_GROUP


def local_experts(ids: Tensor, experts: int, shared: int, expert_map: Tensor | None) -> Tensor:
    """Returns the local expert of each of the [T, K + shared] slots, or -1 to skip it."""
    ids = ids.long()
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = torch.nn.functional.pad(expert_map.long(), (0, 1), value=-1)[ids.where(known, -1)]
    always = torch.arange(experts, experts + shared, device=ids.device).expand(len(ids), -1)
    return torch.cat([ids.where((ids >= 0) & (ids < experts), -1), always], 1)


def align(ids: Tensor, experts: int, shared: int, expert_map: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    of_slot, held = local_experts(ids, experts, shared, expert_map), experts + shared
    of_row, slot_of_row = of_slot.where(of_slot >= 0, held).flatten().sort(stable=True)
    offsets = torch.searchsorted(of_row, torch.arange(held + 1, device=ids.device))
    row_of_slot = slot_of_row.argsort().view_as(of_slot)
    return offsets.int(), slot_of_row.where(of_row < held, -1).int(), row_of_slot.where(of_slot >= 0, -1).int()


def problem_sizes(offsets: Tensor, outputs: int, inputs: int, swap: bool) -> Tensor:
    rows = offsets.diff()
    n, k = torch.full_like(rows, outputs), torch.full_like(rows, inputs)
    return torch.stack([n, rows, k] if swap else [rows, n, k], 1)


def permute(source: Tensor, alignment: Alignment, slots_per_source: int) -> Tensor:
    return source[alignment.slot_of_row // slots_per_source]


def quantize(rows: Tensor, whole_row: bool) -> tuple[Tensor, Tensor]:
    return Format("e4m3", (1, None if whole_row else ACTIVATION_GROUP)).encode(rows)


def transpose_scales(scales: Tensor, alignment: Alignment) -> Tensor:
    count, groups = scales.shape
    rows = torch.arange(count, device=scales.device)
    bounds = torch.nn.functional.pad(alignment.offsets.long(), (0, 1), value=count)  # the unused rows are one more
    expert = torch.searchsorted(bounds, rows, right=True) - 1
    start, length = bounds[expert], bounds.diff()[expert]
    places = (start * groups + rows - start)[:, None] + torch.arange(groups, device=scales.device) * length[:, None]
    return scales.new_empty(count * groups).scatter_(0, places.flatten(), scales.flatten())


def finalize(rows: Tensor, weights: Tensor, alignment: Alignment, scaling_factor: float, combine: bool) -> Tensor:
    factors = torch.nn.functional.pad(weights.float() * scaling_factor, (0, alignment.shared), value=1.0)
    weighted = rows[alignment.row_of_slot].float() * factors[..., None]
    weighted = weighted.where(alignment.row_of_slot[..., None] >= 0, 0.0)
    return (weighted.sum(1) if combine else weighted).to(rows.dtype)
