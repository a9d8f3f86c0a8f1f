"""Seeded layers and batches."""

from dataclasses import dataclass, field, replace
from typing import Any

import pytest
import torch

import moe_dispatch
from moe_dispatch import Activation, ExpertWeights
from moe_dispatch.schemes import SCHEMES
from tests.support.backends import DEVICE, must_accept

each_quant = pytest.mark.parametrize("quant", [None, "fp8", "w4a8"])  # enough for every backend to run
every_quant = pytest.mark.parametrize(
    "quant", [None, "fp8", *(pytest.param(name, marks=pytest.mark.in_turn) for name in SCHEMES if name != "fp8")]
)
tiny_and_sorted = pytest.mark.parametrize("tokens", [1, 4])  # Triton's two paths


@dataclass
class Case:
    hidden: torch.Tensor
    weights: ExpertWeights
    scores: torch.Tensor
    ids: torch.Tensor
    quant: str | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def run(self, backend=None, **more):
        topk = (self.scores, self.ids)
        return moe_dispatch.run(self.hidden, self.weights, topk, self.quant, backend=backend, **self.options | more)

    def explain(self, backend):
        tokens, k = self.ids.shape
        return moe_dispatch.explain(
            self.weights, tokens=tokens, k=k, quant=self.quant, dtype=self.hidden.dtype, backend=backend, **self.options
        )

    def but(self, **changes):
        return replace(self, **changes)

    def to(self, device):
        moved = {name: getattr(self, name).to(device) for name in ("hidden", "weights", "scores", "ids")}
        options = {name: value.to(device) if torch.is_tensor(value) else value for name, value in self.options.items()}
        return self.but(**moved, options=options)

    def routed(self, ids, scores=None):
        ids = torch.as_tensor(ids, device=DEVICE)
        return self.but(ids=ids, scores=self.scores if scores is None else torch.as_tensor(scores, device=DEVICE))


def accepted(case, backend):
    """The backend's decision. Skips if it declines a case that it may."""
    decision = case.explain(backend)
    if decision.backend is None:
        assert not must_accept(backend), decision
        pytest.skip(decision.rejected[backend])
    return decision


def normal(*shape):
    return torch.randn(shape).to(DEVICE)  # the same values with and without a GPU


def uneven(*shape, block):
    """Normal values whose neighbouring blocks differ 8-fold: equal scales would hide a wrong scale index."""
    axes = (torch.arange(size) // side for size, side in zip(shape, block, strict=True))
    place = sum(torch.meshgrid(*axes, indexing="ij"))
    return (torch.randn(shape) * torch.where(place % 2 == 0, 1.4, 1.4 / 8) * (1 + 0.25 * (place % 3))).to(DEVICE)


def make_case(
    tokens=4,
    *,
    hidden=256,
    intermediate=128,
    experts=4,
    k=2,
    dtype=torch.bfloat16,
    quant=None,
    activation="silu",
    bias=False,
    shared=0,
    interleaved=False,
    **options,
):
    form = Activation(activation) if isinstance(activation, str) else activation
    held, rows = experts + shared, intermediate * (2 if getattr(form, "gated", True) else 1)
    weights = ExpertWeights(
        (uneven(held, rows, hidden, block=(1, 128, 128)) * hidden**-0.5).to(dtype),
        (uneven(held, hidden, intermediate, block=(1, 128, 128)) * intermediate**-0.5).to(dtype),
        activation=activation,
        bias13=(normal(held, rows) / 2).to(dtype) if bias else None,
        bias2=(normal(held, hidden) / 4).to(dtype) if bias else None,
        interleaved=interleaved,
        shared=shared,
    )
    return Case(
        uneven(tokens, hidden, block=(1, 128)).to(dtype), weights, *make_topk(tokens, experts, k), quant, options
    )


def is_4_bit(quant):
    return quant is not None and SCHEMES[quant].weights.element in ("int4", "e2m1")


def map_weights(weights, change):
    """Weights with `change` applied to each tensor of their matrices."""

    def of(matrices):
        if isinstance(matrices, tuple):
            return tuple(map(of, matrices))
        if torch.is_tensor(matrices):
            return change(matrices)
        parts = matrices._parts().items()  # torch does little with some one-byte floats
        return replace(
            matrices, **{n: change(p.view(torch.uint8) if p.itemsize == 1 else p).view(p.dtype) for n, p in parts}
        )

    return ExpertWeights(of(weights.w13), of(weights.w2))


def make_topk(tokens, experts, k):
    scores, ids = normal(tokens, experts).topk(k)
    return scores.softmax(-1), ids.int()


def same_bits(a, b):
    return a.shape == b.shape and torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))
