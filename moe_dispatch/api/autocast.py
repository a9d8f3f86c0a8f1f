"""Chooses the dtype that a call runs in under autocast."""

from typing import Any

import torch
from torch import Tensor

from ..layer.experts import MATRICES, Experts, Weights
from .autograd import is_trained


def autocast(hidden: Tensor, weights: Weights, topk_weights: Tensor, lora: Any) -> tuple[Tensor, Weights]:
    """Returns `hidden` and the weights in the dtype that they are to be multiplied in."""
    dtype = _autocast_dtype(hidden, weights, topk_weights, lora)
    if dtype and not weights.format and dtype != weights.dtype:
        weights = weights.map_tensors(lambda name, x: x.to(dtype) if name.startswith(MATRICES) else x, dtype)
    return hidden.to(dtype) if dtype else hidden, weights


def _autocast_dtype(hidden: Tensor, weights: Experts, topk_weights: Tensor, lora: Any) -> torch.dtype | None:
    """Returns None if autocast leaves the call alone, as it does plain inference in fp32."""
    device_type = hidden.device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return None
    if hidden.dtype != torch.float32:
        return hidden.dtype
    if not weights.format and weights.dtype != torch.float32:
        return weights.dtype
    is_recorded = is_trained(hidden, weights, topk_weights) if torch.is_grad_enabled() else _is_in_checkpoint()
    return torch.get_autocast_dtype(device_type) if lora or is_recorded else None


def _is_in_checkpoint() -> bool:
    """Tells the first pass of a reentrant checkpoint from `no_grad`: a `Function` switches forward mode off too."""
    return not (torch.compiler.is_compiling() or torch.is_inference_mode_enabled() or torch._C._is_fwd_grad_enabled())
