"""Turns a call's routing and a layer's constants into the kernels' arguments."""

from typing import cast

import torch
from torch import Tensor

from moe_dispatch import Activation, QuantizedTensor
from moe_dispatch.backend import Call, Projection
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


def nvfp4_scalars(gate: Projection, up: Projection, down: Projection) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns what the quantizer multiplies `hidden` by, and what the kernels multiply each expert's raw sums by."""
    of_weights = [cast(QuantizedTensor, projection.weight).global_scales for projection in (gate, up, down)]
    sources = cast(list[Tensor], [*of_weights, up.input_scale, down.input_scale])
    s_gate, s_up, s_down, s_x, s_h = (source.float().flatten() for source in sources)
    return 1 / s_x, {
        "output1_scale_gate_scalar": s_x * s_gate,
        "output1_scale_scalar": s_x / s_h * s_up,  # the intermediate is requantized in units of s_h
        "output2_scale_scalar": s_h * s_down,
    }


def activation_constants(activation: Activation, data: Tensor) -> dict[str, Tensor | None]:
    """Returns one of each for every expert of `data`. None is the kernel's plain SwiGLU."""

    def each(value: float | None, plain: float | None) -> Tensor | None:
        return None if value is None or value == plain else data.new_full((len(data),), value, dtype=torch.float32)

    return {
        "gemm1_alpha": each(activation.alpha, 1),
        "gemm1_beta": each(activation.up_offset, 0),
        "gemm1_clamp_limit": each(activation.limit, None),
    }
