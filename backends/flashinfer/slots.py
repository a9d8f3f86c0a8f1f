"""A call's routing as the kernels can take it."""

import torch
from torch import Tensor

from moe_dispatch.backend import Call
from moe_dispatch.ops.with_torch import local_experts


def distinct_slots(call: Call) -> tuple[Tensor, Tensor]:
    """Returns int32 local ids and fp32 weights, [T, K + shared]. A row names an expert at most once; -1 skips.

    flashinfer loses a repeated id's weight in small batches, lets huge ids wrap, and ignores its own scaling factor.
    """
    problem = call.problem
    ids = local_experts(call.topk_ids, problem.experts, problem.shared, call.expert_map).int()
    weights = call.topk_weights.float()
    if call.routed_scaling_factor != 1:
        weights = weights * call.routed_scaling_factor
    if problem.shared:
        weights = torch.nn.functional.pad(weights, (0, problem.shared), value=1.0)
    same = ids[:, :, None] == ids[:, None]
    skipped = same.tril(-1).any(2) | (ids < 0)
    return ids.masked_fill(skipped, -1), weights[:, None].where(same, 0.0).sum(2).masked_fill(skipped, 0.0)
