"""Computes the layer in plain torch and fp32, one expert at a time."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..backend import Call, Projection
from ..backend.problem import FEATURES as ALL_FEATURES
from ..base.gradients import forward_only, needs_grad
from ..layer.experts import Experts
from ..layer.lora import Factors
from ..quant.elements import pack_nibbles as pack_nibbles
from ..quant.elements import unpack_nibbles as unpack_nibbles
from ..quant.formats import Format
from ..quant.tensor import Matrices
from .with_torch import local_experts

FEATURES = ALL_FEATURES.keys() - {"graph_capture", "backward"}  # It reads the ids on the host.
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
    x = x.to(_exact_dtype(x))
    return torch.cat([x @ rows.to(x.dtype).T for rows in pieces], 1).float()


def _exact_dtype(x: Tensor) -> torch.dtype:
    # The caller may have allowed TF32 or bf16 for fp32 products; no such setting touches fp64.
    settings = torch.backends.cuda if x.is_cuda else torch.backends.mkldnn
    return torch.float32 if settings.matmul.fp32_precision in ("none", "ieee") else torch.float64


def run_chunks(weights: Experts, call: Call, rounding: Rounding, product: Product = exact_product) -> None:
    """Writes `call.out`, for as many tokens at a time as `SCRATCH_BYTES` hold with their temporaries."""
    problem = call.problem
    token_bytes = 4 * problem.slots_per_token * 4 * (problem.hidden + 2 * problem.intermediate)
    for chunk in call.chunks(max(1, SCRATCH_BYTES // token_bytes)):
        chunk.out.copy_(run_layer(weights, chunk, rounding, product))


def run_layer(
    weights: Experts, call: Call, rounding: Rounding, product: Product = exact_product, learner: Experts | None = None
) -> Tensor:
    """Returns the result in fp32, in the shape of `call.out`. Autograd can follow it.

    learner: the layer whose float matrices get the gradients of those of `weights`; by default that itself.
    """
    learner, lora = learner or weights, call.lora
    experts = local_experts(call.topk_ids, call.problem.experts, call.problem.shared, call.expert_map)
    rows = call.hidden.new_zeros(*experts.shape, call.problem.hidden, dtype=torch.float32)
    sorted_experts, order = experts.flatten().sort(stable=True)
    if runs := Counter(expert for expert in sorted_experts.tolist() if expert >= 0):
        held = order[-runs.total() :]
        token, slot = held // experts.shape[1], held % experts.shape[1]
        input_weights, output_weights = (factors[token, slot, None] for factors in _factors(call))
        scale13, scales2 = rounding.static_scales(weights)
        with torch.autocast(rows.device.type, enabled=False):
            x = _straight_through(call.hidden.float(), lambda x: rounding.of_input(x, scale13))
            x = x[:, None].expand_as(rows)[token, slot] * input_weights  # x[token] sums gradients in any order.
            x = weights.activate(*_gate_and_up(weights, learner, runs, x, product, lora))
            x = _straight_through(x, lambda x: _round_intermediate(x, runs, rounding, scales2))
            down = _project(Projection(weight=weights.w2, bias=weights.bias2), learner.w2, runs, x, product)
            rows[token, slot] = _updated(down, x, lora.a2, lora.b2, runs) * output_weights
    return rows.sum(1) if call.combine else rows


def _factors(call: Call) -> tuple[Tensor, Tensor]:
    """Returns the factors on the input and on the output of the [T, K + shared] slots."""
    routing = call.topk_weights.float()
    ones, shared = torch.ones_like(routing), routing.new_ones(len(routing), call.problem.shared)
    on_input, on_output = (routing, ones) if call.weight_on_input else (ones, routing)
    return torch.cat([on_input, shared], 1), torch.cat([on_output * call.routed_scaling_factor, shared], 1)


def _gate_and_up(
    weights: Experts, learner: Experts, runs: Runs, x: Tensor, product: Product, lora: Factors
) -> tuple[Tensor | None, Tensor]:
    if isinstance(weights.w13, tuple):
        sides = zip(weights.projections()[:2], learner.projections()[:2], strict=True)
        gate, up = (_project(side, its.weight, runs, x, product) for side, its in sides if side and its)
        if lora.a13 is None:
            return gate, up
        first = torch.stack([gate, up], 2 if weights.interleaved else 1).flatten(1)
    else:
        first = _project(Projection(weight=weights.w13, bias=weights.bias13), learner.matrices()[0], runs, x, product)
    first = _updated(first, x, lora.a13, lora.b13, runs)
    gate_rows, up_rows = weights.halves()
    return (first[:, gate_rows], first[:, up_rows]) if weights.is_gated() else (None, first)


def _updated(result: Tensor, x: Tensor, a: Tensor | None, b: Tensor | None, runs: Runs) -> Tensor:
    if a is None or b is None:
        return result
    for factor in (a, b):
        x = _project(Projection(weight=factor, bias=None), factor, runs, x, exact_product)
    return result + x


def _straight_through(x: Tensor, rounding: Callable[[Tensor], Tensor]) -> Tensor:
    """Rounds the values, and leaves their gradient as it is."""
    values = x.detach()
    if (rounded := rounding(values)) is values:
        return x
    return rounded + (x - values) if x.requires_grad else rounded


def _round_intermediate(x: Tensor, runs: Runs, rounding: Rounding, scales: Tensor | None) -> Tensor:
    if scales is None or scales.numel() == 1:
        return rounding.of_intermediate(x, scales)
    return torch.cat([rounding.of_intermediate(run, scales[expert]) for expert, run in _split(x, runs)])


def _project(projection: Projection, learner: Matrices, runs: Runs, x: Tensor, product: Product) -> Tensor:
    weight, bias, results = projection.weight, projection.bias, []
    # Indexing instead would make autograd fill a whole stack with zeros for each expert.
    learners = learner.unbind() if isinstance(learner, Tensor) and needs_grad(learner) else None
    biases = bias.unbind() if bias is not None and needs_grad(bias) else bias
    for expert, run in _split(x, runs):
        if learners or needs_grad(run):
            result = _Product.apply(run, learners and learners[expert], weight, expert, product)
        else:
            result = product(run, weight, expert)
        results.append(result if biases is None else result + biases[expert].float())
    return torch.cat(results)


class _Product(torch.autograd.Function):
    """Multiplies by one expert's matrix. Backward decodes that again, and gives its gradient to `learner`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, learner: Tensor | None, weight: Matrices, expert: int, product: Product) -> Tensor:
        parts = [weight] if isinstance(weight, Tensor) else weight.parts().values()
        ctx.save_for_backward(x, learner, *(part for part in parts if not part.is_inference()))  # to notice a write
        ctx.weight, ctx.expert = weight, expert
        return product(x, weight, expert)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (x, learner, *_), weight, dtype = ctx.saved_tensors, ctx.weight, _exact_dtype(d_out)

        def gradients() -> tuple[Tensor | None, Tensor | None]:
            d_x = d_weight = None
            if ctx.needs_input_grad[0]:
                matrix = weight[ctx.expert] if isinstance(weight, Tensor) else weight.decode(ctx.expert)
                d_x = (d_out.to(dtype) @ matrix.to(dtype)).float()
            if learner is not None:
                d_weight = (d_out.to(dtype).T @ x.to(dtype)).to(learner.dtype)
            return d_x, d_weight

        with torch.autocast(x.device.type, enabled=False):
            return *forward_only(gradients, needs_grad(d_out, x, learner)), None, None, None


def _split(x: Tensor, runs: Runs) -> Iterator[tuple[int, Tensor]]:
    return zip(runs, x.split(list(runs.values())), strict=True)
