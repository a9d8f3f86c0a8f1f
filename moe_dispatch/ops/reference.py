"""Computes the layer in plain torch and fp32, one expert at a time."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..backend import Call, Projection
from ..backend.problem import FEATURES as ALL_FEATURES
from ..layer.experts import Experts
from ..quant.formats import Format
from ..quant.tensor import Matrices
from .with_torch import local_experts

FEATURES = ALL_FEATURES.keys() - {"graph_capture"}  # It reads the ids on the host.
SCRATCH_BYTES = 1 << 30
CACHED_VALUES = 1 << 20  # A CPU expands this many weights at a time, so that they stay in its cache.

Runs = dict[int, int]  # each expert's number of rows, in the order of the rows
Product = Callable[[Tensor, Matrices, int], Tensor]


@dataclass(frozen=True)
class Rounding:
    """Imitates a backend that quantizes the input of each projection to `format`."""

    format: Format | None

    def static_scales(self, weights: Experts) -> tuple[Tensor | None, Tensor | None]:
        """Returns the scales of the inputs of w13 and w2, if the format takes them."""
        is_static = self.format is not None and (self.format.block == (None, None) or self.format.has_global_scale)
        return weights.input_scales if is_static and weights.input_scales else (None, None)

    def of_input(self, rows: Tensor, static: Tensor | None) -> Tensor:
        return rows if self.format is None else self.format.round(rows, static)

    def of_intermediate(self, rows: Tensor, static: Tensor | None) -> Tensor:
        return self.of_input(rows, static)


def exact_product(x: Tensor, weight: Matrices, expert: int) -> Tensor:
    """Returns fp32 rows times the transpose of one expert's matrix."""
    count = max(1, CACHED_VALUES // x.shape[1]) if x.is_cpu else weight.shape[1]
    pieces = weight[expert].split(count) if isinstance(weight, Tensor) else weight.decode_rows(expert, count)
    # The caller may have allowed TF32 or bf16 for fp32 products; no such setting touches fp64.
    settings = torch.backends.cuda if x.is_cuda else torch.backends.mkldnn
    x = x.to(torch.float32 if settings.matmul.fp32_precision in ("none", "ieee") else torch.float64)
    return torch.cat([x @ rows.to(x.dtype).T for rows in pieces], 1).float()


def run_chunks(weights: Experts, call: Call, rounding: Rounding, product: Product = exact_product) -> None:
    """Writes `call.out`, for as many tokens at a time as `SCRATCH_BYTES` hold with their temporaries."""
    problem = call.problem
    token_bytes = 4 * problem.slots_per_token * 4 * (problem.hidden + 2 * problem.intermediate)
    for chunk in call.chunks(max(1, SCRATCH_BYTES // token_bytes)):
        chunk.out.copy_(run_layer(weights, chunk, rounding, product))


def run_layer(weights: Experts, call: Call, rounding: Rounding, product: Product = exact_product) -> Tensor:
    """Returns the result in fp32, in the shape of `call.out`."""
    experts = local_experts(call.topk_ids, call.problem.experts, call.problem.shared, call.expert_map)
    rows = call.hidden.new_zeros(*experts.shape, call.problem.hidden, dtype=torch.float32)
    sorted_experts, order = experts.flatten().sort(stable=True)
    if runs := Counter(expert for expert in sorted_experts.tolist() if expert >= 0):
        held = order[-runs.total() :]
        token, slot = held // experts.shape[1], held % experts.shape[1]
        input_weights, output_weights = (factors[token, slot, None] for factors in _factors(call))
        scale13, scales2 = rounding.static_scales(weights)
        with torch.autocast(rows.device.type, enabled=False):
            x = rounding.of_input(call.hidden.float(), scale13)[token] * input_weights
            x = _round_intermediate(weights.activate(*_gate_and_up(weights, runs, x, product)), runs, rounding, scales2)
            x = _project(Projection(weight=weights.w2, bias=weights.bias2), runs, x, product)
            rows[token, slot] = x * output_weights
    return rows.sum(1) if call.combine else rows


def _factors(call: Call) -> tuple[Tensor, Tensor]:
    """Returns the factors on the input and on the output of the [T, K + shared] slots."""
    routing = call.topk_weights.float()
    ones, shared = torch.ones_like(routing), routing.new_ones(len(routing), call.problem.shared)
    on_input, on_output = (routing, ones) if call.weight_on_input else (ones, routing)
    return torch.cat([on_input, shared], 1), torch.cat([on_output * call.routed_scaling_factor, shared], 1)


def _gate_and_up(weights: Experts, runs: Runs, x: Tensor, product: Product) -> tuple[Tensor | None, Tensor]:
    if isinstance(weights.w13, tuple) or not weights.is_gated():
        gate, up, _ = weights.projections()
        return _project(gate, runs, x, product) if gate else None, _project(up, runs, x, product)
    both = _project(Projection(weight=weights.w13, bias=weights.bias13), runs, x, product)
    gate_rows, up_rows = weights.halves()
    return both[:, gate_rows], both[:, up_rows]


def _round_intermediate(x: Tensor, runs: Runs, rounding: Rounding, scales: Tensor | None) -> Tensor:
    if scales is None or scales.numel() == 1:
        return rounding.of_intermediate(x, scales)
    return torch.cat([rounding.of_intermediate(run, scales[expert]) for expert, run in _split(x, runs)])


def _project(projection: Projection, runs: Runs, x: Tensor, product: Product) -> Tensor:
    results = []
    for expert, run in _split(x, runs):
        result = product(run, projection.weight, expert)
        results.append(result if projection.bias is None else result + projection.bias[expert].float())
    return torch.cat(results)


def _split(x: Tensor, runs: Runs) -> Iterator[tuple[int, Tensor]]:
    return zip(runs, x.split(list(runs.values())), strict=True)
