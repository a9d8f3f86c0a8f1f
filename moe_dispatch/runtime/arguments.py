"""Checks the arguments of `run`, so that no backend has to."""

import math
from typing import Any

import torch
from torch import Tensor

from ..api.weights import ExpertWeights
from ..base.errors import ID_DTYPES, InvalidInputError, check_device, check_dtype, check_tensor, dtype_name, summary
from ..quant.formats import SMALLEST_SCALE
from ..quant.tensor import QuantizedTensor


def as_weights(weights: Any) -> ExpertWeights:
    if isinstance(weights, ExpertWeights):
        return weights
    if not isinstance(weights, tuple | list) or len(weights) != 2:
        raise InvalidInputError(f"weights must be ExpertWeights or a pair (w13, w2), got {summary(weights)}")
    return ExpertWeights(*weights)


def as_topk(topk: Any) -> tuple[Tensor, Tensor]:
    weights, ids = topk if isinstance(topk, (tuple, list)) and len(topk) == 2 else (None, None)
    if not isinstance(weights, Tensor) or not isinstance(ids, Tensor):
        raise InvalidInputError(f"topk must be a pair of tensors (weights, ids), got {summary(topk)}")
    kind, shape = weights.dtype, ids.shape
    if ids.dtype not in ID_DTYPES:
        if ids.is_floating_point() and not kind.is_floating_point:
            raise InvalidInputError("topk must be (weights, ids), but the integers came first; swap the two")
        raise InvalidInputError(f"topk ids must be int32 or int64, got {dtype_name(ids.dtype)}")
    if not kind.is_floating_point or kind.itemsize == 1:
        raise InvalidInputError(f"topk weights must be floats of 16 bits or more, got {dtype_name(kind)}")
    if weights.shape != shape or len(shape) == 0:
        raise InvalidInputError(
            f"topk weights and ids must both be [..., K], got {list(weights.shape)} and {list(shape)}"
        )
    return weights, ids


def check_batch(hidden: Tensor, weights: ExpertWeights, topk_weights: Tensor, topk_ids: Tensor) -> None:
    check_tensor("hidden", hidden)
    check_dtype("hidden", hidden.dtype)
    shape, device, w2 = hidden.shape, hidden.device, weights.w2
    if len(shape) == 0 or shape[-1] != w2.shape[1]:
        raise InvalidInputError(f"hidden must be [..., H] with H={w2.shape[1]} as in weights, got {list(shape)}")
    if topk_ids.shape[:-1] != shape[:-1]:
        raise InvalidInputError(
            f"topk must have a row for each token of hidden {list(shape)}, got {list(topk_ids.shape)}"
        )
    check_device("weights", w2.device, "hidden", device)
    check_device("topk weights", topk_weights.device, "hidden", device)
    check_device("topk ids", topk_ids.device, "hidden", device)


def check_out(out: Any, shape: tuple[int, ...], hidden: Tensor) -> None:
    check_tensor("out", out)
    if out.shape != shape or out.dtype != hidden.dtype:
        raise InvalidInputError(f"out must be {dtype_name(hidden.dtype)} of shape {list(shape)}, got {summary(out)}")
    check_device("out", out.device, "hidden", hidden.device)
    if out.requires_grad and torch.is_grad_enabled() and out.is_leaf:
        raise InvalidInputError("out is a leaf that requires grad; call under torch.no_grad(), or pass another tensor")
    if not torch.compiler.is_compiling() and out.is_inference() and not torch.is_inference_mode_enabled():
        raise InvalidInputError("out was made in inference mode; call in that mode too, or pass another tensor")
    if any(stride == 0 and size > 1 for size, stride in zip(shape, out.stride(), strict=True)) and out.numel():
        raise InvalidInputError(f"out must have memory for each element, but is expanded: strides {out.stride()}")


def check_scales(weights: ExpertWeights) -> None:
    """Synchronizes."""
    for matrices in weights.matrices():
        if isinstance(matrices, QuantizedTensor):
            for scales in (matrices.scales, matrices.global_scales):
                if scales is not None and not (finite := _is_finite(scales)).all():
                    name, expert = "w2" if matrices is weights.w2 else "w13", int((~finite).nonzero()[0, 0])
                    raise InvalidInputError(
                        f"weights: the scales of {name} must be finite, but expert {expert}'s are not"
                    )
    for scale in weights.input_scales or ():
        if not SMALLEST_SCALE <= scale.item() < math.inf:
            raise InvalidInputError(f"weights: input_scales must be finite and above 0, got {scale.item()}")


def _is_finite(scales: Tensor) -> Tensor:
    return ~scales.isnan() if scales.itemsize == 1 else scales.isfinite()  # the one-byte kinds have no infinity


def check_ids(ids: Tensor, expert_map: Tensor | None, experts: int) -> None:
    """Synchronizes."""
    _check_range("topk ids", ids, experts if expert_map is None else len(expert_map))
    if expert_map is not None:
        _check_range("expert_map", expert_map, experts)


def _check_range(name: str, ids: Tensor, count: int) -> None:
    stray = ids[(ids < -1) | (ids > count)]
    if len(stray):
        raise InvalidInputError(f"{name} must be in [0, {count}), or -1 or {count} to skip, got {int(stray[0])}")
