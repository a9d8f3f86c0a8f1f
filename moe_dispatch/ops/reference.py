"""Computes the layer in plain torch and fp32, one expert at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..backend import Call, Projection
from ..backend.problem import FEATURES as ALL_FEATURES
from ..layer.experts import Experts
from ..quant.formats import Format
from .with_torch import local_experts

FEATURES = ALL_FEATURES.keys() - {"graph_capture"}  # It reads the ids on the host.


@dataclass(frozen=True)
class Rounding:
    """Imitates a backend that quantizes the input of each projection to `format`."""

    format: Format | None

    def of_input(self, rows: Tensor, static: Tensor | None) -> Tensor:
        return rows if self.format is None else self.format.round(rows, static)

    def of_intermediate(self, rows: Tensor, static: Tensor | None) -> Tensor:
        return self.of_input(rows, static)


def run_layer(weights: Experts, call: Call, rounding: Rounding) -> Tensor:
    """Returns the result in fp32, in the shape of `call.out`."""
    gate, up, down = weights.projections()
    experts = local_experts(call.topk_ids, call.problem.experts, call.problem.shared, call.expert_map)
    input_weights, output_weights = _factors(call)
    format = rounding.format
    is_static = format is not None and (format.block == (None, None) or format.has_global_scale)
    scale13, scales2 = (up.input_scale, down.input_scale) if is_static else (None, None)
    inputs = rounding.of_input(call.hidden.float(), scale13)
    rows = inputs.new_zeros(*experts.shape, call.problem.hidden)
    with torch.autocast(inputs.device.type, enabled=False):
        for expert in experts[experts >= 0].unique().tolist():
            token, slot = (experts == expert).nonzero(as_tuple=True)
            x = inputs[token] * input_weights[token, slot, None]
            x = weights.activate(_project(gate, expert, x) if gate else None, _project(up, expert, x))
            scale2 = scales2[expert] if scales2 is not None and scales2.numel() > 1 else scales2
            x = _project(down, expert, rounding.of_intermediate(x, scale2))
            rows[token, slot] = x * output_weights[token, slot, None]
    return rows.sum(1) if call.combine else rows


def _factors(call: Call) -> tuple[Tensor, Tensor]:
    """Returns the factors on the input and on the output of the [T, K + shared] slots."""
    routing = call.topk_weights.float()
    ones, shared = torch.ones_like(routing), routing.new_ones(len(routing), call.problem.shared)
    on_input, on_output = (routing, ones) if call.weight_on_input else (ones, routing)
    return torch.cat([on_input, shared], 1), torch.cat([on_output * call.routed_scaling_factor, shared], 1)


def _project(projection: Projection, expert: int, x: Tensor) -> Tensor:
    weight = projection.weight
    matrix = weight[expert] if isinstance(weight, Tensor) else weight.decode(expert)
    # The caller may have allowed TF32 or bf16 for fp32 products; no such setting touches fp64.
    settings = torch.backends.cuda if x.is_cuda else torch.backends.mkldnn
    exact = torch.float32 if settings.matmul.fp32_precision in ("none", "ieee") else torch.float64
    product = (x.to(exact) @ matrix.to(exact).T).float()
    return product if projection.bias is None else product + projection.bias[expert].float()
