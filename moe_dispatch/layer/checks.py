"""Checks that a layer's tensors fit together."""

from typing import Any

import torch
from torch import Tensor

from ..base.activations import Activation
from ..base.errors import InvalidInputError, check_count, check_device, check_expert_map, check_tensor, summary
from ..quant.tensor import Matrices, QuantizedTensor, format_of, layout_of


def check_experts(weights: Any) -> None:
    """Raises unless these `Experts` are a layer. Their attributes may hold anything until then."""
    if not isinstance(weights.activation, Activation) and not callable(weights.activation):
        raise InvalidInputError(f"set .activation to an Activation or a callable, got {summary(weights.activation)}")
    if isinstance(weights.w13, tuple) and len(weights.w13) != 2:
        raise InvalidInputError(f"w13 must be one tensor or a pair (gate, up), got {len(weights.w13)} items")
    *w13, w2 = weights.matrices()
    _check_matrices("w2", w2, w2)
    for part in w13:
        _check_matrices("w13", part, w2)
    _check_layouts([*w13, w2])

    experts, hidden, intermediate = w2.shape
    rows = weights.w13_rows()
    if not weights.is_gated() and (weights.interleaved or len(w13) == 2):
        raise InvalidInputError("w13 is interleaved or a pair (gate, up), but the activation is ungated")
    for part in w13:
        if part.shape != (experts, rows // len(w13), hidden):
            layout = "[E, 2I, H]" if rows // len(w13) > intermediate else "[E, I, H]"
            raise InvalidInputError(
                f"w13 must be {layout} = {[experts, rows // len(w13), hidden]} to go with w2 [E, H, I] = "
                f"{list(w2.shape)} and {'a gated' if weights.is_gated() else 'an ungated'} activation, "
                f"got {list(part.shape)}"
            )
    for name, bias, width in (("bias13", weights.bias13, rows), ("bias2", weights.bias2, hidden)):
        if bias is not None:
            check_tensor(name, bias, shape={"E": experts, "outputs": width}, beside=("w2", w2.device))
    if weights.expert_map is not None:
        check_expert_map(weights.expert_map, beside=("w2", w2.device))
    if weights.input_scales is not None:
        _check_input_scales(weights.input_scales, experts, w2.device)
    check_count("shared", weights.shared, 0)
    if weights.shared >= experts:
        raise InvalidInputError(f"shared must leave a routed expert among the {experts}, got {weights.shared}")


def _check_layouts(matrices: list[Matrices]) -> None:
    projections = [layout.projection for layout in map(layout_of, matrices) if layout is not None]
    if projections and (
        projections != ["gate", "up", "down"] or matrices[0].data.data_ptr() != matrices[1].data.data_ptr()
    ):
        raise InvalidInputError("w13 and w2 that prepare() has rearranged must be passed together, as it gave them")


def _check_matrices(name: str, matrices: Any, w2: Matrices) -> None:
    if not isinstance(matrices, Tensor | QuantizedTensor) or len(matrices.shape) != 3 or 0 in matrices.shape:
        raise InvalidInputError(f"{name} must be a tensor of [experts, rows, columns], got {summary(matrices)}")
    if matrices.dtype.itemsize == 1:
        raise InvalidInputError(f"{name} is {matrices.dtype}; pass it with its scales, as a QuantizedTensor")
    if isinstance(matrices, Tensor):
        check_tensor(name, matrices)
    check_device(name, matrices.device, "w2", w2.device)
    kind, wanted = format_of(matrices) or matrices.dtype, format_of(w2) or w2.dtype
    if kind != wanted:
        raise InvalidInputError(f"{name} is {kind} but w2 is {wanted}; give both in one format")


def _check_input_scales(scales: Any, experts: int, device: torch.device) -> None:
    if not isinstance(scales, tuple) or len(scales) != 2:
        raise InvalidInputError(f"input_scales must be a pair of tensors, for w13 and w2, got {summary(scales)}")
    for scale in scales:
        check_tensor("each of input_scales", scale, beside=("w2", device))
        if scale.numel() != 1 and scale.shape != (experts,):
            raise InvalidInputError(
                f"each of input_scales must hold one value, or one for each of {experts} experts, got {summary(scale)}"
            )
