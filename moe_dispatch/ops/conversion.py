"""Converts float weights for one call."""

from typing import TypeVar

import torch

from ..backend.problem import Call
from ..layer.experts import Experts
from ..quant.formats import Format
from ..quant.tensor import empty_quantized, quantize, quantize_into
from .with_torch import local_experts

Weights = TypeVar("Weights", bound=Experts)


@torch.no_grad()
def convert(weights: Weights, format: Format, call: Call | None) -> Weights:
    """Returns the weights in `format`. Given a call, it fills only the experts that the call uses."""
    sources = weights.floats_for(format)
    if call is None or weights.device.type != "cpu":  # elsewhere, finding those would wait for the device
        return weights.with_matrices([quantize(source, format) for source in sources])
    targets = [empty_quantized(source, format) for source in sources]
    used = local_experts(call.topk_ids, call.problem.experts, weights.shared, call.expert_map)
    for expert in used[used >= 0].unique().tolist():
        for source, target in zip(sources, targets, strict=True):
            quantize_into(target, source, range(expert, expert + 1))
    return weights.with_matrices(targets)
