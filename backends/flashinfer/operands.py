"""What the kernels need of a layer's weights, each computed once for a state of the tensors that it comes from."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar, cast

import torch
from torch import Tensor

from moe_dispatch import Activation, QuantizedTensor
from moe_dispatch.backend import Projection, derived

from . import layout

Value = TypeVar("Value")


def matrices(parts: Sequence[QuantizedTensor], columns: int) -> tuple[Tensor, Tensor]:
    if parts[0].layout is not None:
        return parts[0].data, parts[0].scales
    sources = [tensor for part in parts for tensor in (part.data, part.scales)]
    return _kept(sources, "matrices", lambda: layout.arrange(parts, columns))


def bias(*projections: Projection) -> Tensor | None:
    parts = [projection.bias for projection in projections if projection.bias is not None]
    return _kept(parts, "bias", lambda: layout.arrange_bias(parts)) if parts else None


def nvfp4_scalars(gate: Projection, up: Projection, down: Projection) -> tuple[Tensor, dict[str, Tensor | None]]:
    """What the quantizer multiplies `hidden` by, and what the kernels multiply each expert's raw sums by."""
    of_weights = [cast(QuantizedTensor, projection.weight).global_scales for projection in (gate, up, down)]
    sources = cast(list[Tensor], [*of_weights, up.input_scale, down.input_scale])

    def make() -> tuple[Tensor, dict[str, Tensor | None]]:
        s_gate, s_up, s_down, s_x, s_h = (source.float().flatten() for source in sources)
        return 1 / s_x, {
            "output1_scale_gate_scalar": s_x * s_gate,
            "output1_scale_scalar": s_x / s_h * s_up,  # the intermediate is requantized in units of s_h
            "output2_scale_scalar": s_h * s_down,
        }

    return _kept(sources, "scalars", make)


def activation_constants(activation: Activation, data: Tensor) -> dict[str, Tensor | None]:
    """One of each for every expert of `data`; None is the kernel's plain SwiGLU."""

    def each(value: float | None, plain: float | None) -> Tensor | None:
        if value is None or value == plain:
            return None
        return derived(data, ("flashinfer", value), lambda: data.new_full((len(data),), value, dtype=torch.float32))

    return {
        "gemm1_alpha": each(activation.alpha, 1),
        "gemm1_beta": each(activation.up_offset, 0),
        "gemm1_clamp_limit": each(activation.limit, None),
    }


def _kept(sources: Sequence[Tensor], name: str, make: Callable[[], Value]) -> Value:
    """`derived` for several sources. The value hangs on an anchor, which is replaced when any of them changes."""
    states = tuple(derived(source, "flashinfer state", object) for source in sources)
    anchors: dict[Hashable, Tensor] = derived(sources[0], ("flashinfer", name), dict)
    if (anchor := anchors.get(states)) is None:
        anchors.clear()
        anchor = anchors[states] = sources[0].new_empty(1)
    return derived(anchor, name, make)
