"""What the kernels need of a layer's weights."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from moe_dispatch import Activation, QuantizedTensor
from moe_dispatch.backend import Projection

from . import layout


def matrices(parts: Sequence[QuantizedTensor], columns: int) -> tuple[Tensor, Tensor]:
    return layout.arrange(parts, columns) if parts[0].layout is None else (parts[0].data, parts[0].scales)


def bias(*projections: Projection) -> Tensor | None:
    parts = [projection.bias for projection in projections if projection.bias is not None]
    return layout.arrange_bias(parts) if parts else None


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
