"""Converts float weights for one call."""

from itertools import product

import torch

from ..backend.problem import Call
from ..base.devices import target_of
from ..layer.experts import Weights
from ..quant.formats import Format
from ..quant.tensor import empty_quantized, quantize, quantize_into
from .compiler import has_kernels
from .with_torch import local_experts


@torch.no_grad()
def convert(weights: Weights, format: Format, call: Call | None) -> Weights:
    """Returns the weights in `format`. Given a call, it fills only the experts that the call uses."""
    sources = weights.floats_for(format)
    on_gpu = has_kernels(target_of(weights.device))
    if call is None or not (on_gpu or weights.device.type == "cpu"):  # elsewhere, reading the ids would wait
        return weights.with_matrices([quantize(source, format) for source in sources])
    targets = [empty_quantized(source, format) for source in sources]
    if on_gpu:
        from . import conversion_kernels  # it imports Triton

        conversion_kernels.convert(sources, targets, call.topk_ids, weights.shared, call.expert_map)
    else:
        used = local_experts(call.topk_ids, call.problem.experts, weights.shared, call.expert_map)
        for expert, (source, target) in product(used[used >= 0].unique().tolist(), zip(sources, targets, strict=True)):
            quantize_into(target, source, range(expert, expert + 1))
    return weights.with_matrices(targets)
