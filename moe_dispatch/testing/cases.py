"""Draws random layers and batches from torch's global generator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..api.run import explain, run
from ..api.weights import ExpertWeights
from ..base.activations import Activation
from ..base.errors import InvalidInputError, check_count, check_dtype
from ..layer.lora import LoRA
from ..runtime.selection import Decision, Preference

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@dataclass
class Case:
    """Holds the arguments of one call of `run`."""

    hidden: Tensor  # [T, H]
    weights: ExpertWeights
    scores: Tensor  # [T, K], the routing weights
    ids: Tensor  # [T, K]
    quant: str | None = None
    options: dict[str, Any] = field(default_factory=dict)  # keywords of `run`

    @property
    def topk(self) -> tuple[Tensor, Tensor]:
        return self.scores, self.ids

    def run(self, backend: Preference = None, **more: Any) -> Tensor:
        return run(self.hidden, self.weights, self.topk, self.quant, backend=backend, **self.options | more)

    def explain(self, backend: Preference = None) -> Decision:
        tokens, k = self.ids.shape
        return explain(
            self.weights, tokens=tokens, k=k, quant=self.quant, dtype=self.hidden.dtype, backend=backend, **self.options
        )

    def but(self, **changes: Any) -> "Case":
        return replace(self, **changes)

    def to(self, device: torch.device | str) -> "Case":
        moved = {name: getattr(self, name).to(device) for name in ("hidden", "weights", "scores", "ids")}
        options = {name: value.to(device) if torch.is_tensor(value) else value for name, value in self.options.items()}
        if lora := options.get("lora"):
            options["lora"] = [one and LoRA(one.a.to(device), one.b.to(device), one.scale) for one in lora]
        return self.but(**moved, options=options)

    def packed(self) -> "Case":
        """Returns the case with its weights quantized ahead of the call."""
        return self.but(weights=self.weights.quantize(self.quant)) if self.quant else self

    def take(self, tokens: Any) -> "Case":
        return self.but(hidden=self.hidden[tokens], scores=self.scores[tokens], ids=self.ids[tokens])

    def routed(self, ids: Any, scores: Any = None) -> "Case":
        """Returns the case with other routing, given as tensors or nested lists."""
        device = self.hidden.device
        scores = self.scores if scores is None else torch.as_tensor(scores, device=device)
        return self.but(ids=torch.as_tensor(ids, device=device), scores=scores)


def make_case(
    tokens: int = 4,
    *,
    hidden: int = 256,
    intermediate: int = 128,
    experts: int = 4,
    k: int = 2,
    dtype: torch.dtype = torch.bfloat16,
    quant: str | None = None,
    activation: str | Activation | Callable[[Tensor], Tensor] = "silu",
    bias: bool = False,
    shared: int = 0,
    interleaved: bool = False,
    **options: Any,
) -> Case:
    """Returns float weights and a batch for them, on the GPU if there is one. `options` are keywords of `run`.

    The values are drawn on the CPU, so a seed gives the same case everywhere. That is slow for a whole model's layer.
    """
    for name, size in (("hidden", hidden), ("intermediate", intermediate), ("experts", experts), ("k", k)):
        check_count(name, size, 1)
    check_count("tokens", tokens, 0)
    check_count("shared", shared, 0)
    check_dtype("dtype", dtype)
    if k > experts:
        raise InvalidInputError(f"k must be at most the {experts} experts, got {k}")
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
    inputs = uneven(tokens, hidden, block=(1, 128)).to(dtype)
    return Case(inputs, weights, *make_topk(tokens, experts, k), quant, options)


def make_lora(weights: ExpertWeights, ranks: Sequence[int | None]) -> list[LoRA | None]:
    """Returns updates of these ranks for w13 and w2, about as large as the weights."""
    held, hidden, intermediate = weights.w2.shape

    def draw(rank: int, outputs: int, inputs: int) -> LoRA:
        a, b = normal(held, rank, inputs) * inputs**-0.5, normal(held, outputs, rank) * rank**-0.5
        return LoRA(a.to(weights.dtype), b.to(weights.dtype), 0.5)

    shapes = ((weights.w13_rows(), hidden), (hidden, intermediate))
    return [draw(rank, *shape) if rank else None for rank, shape in zip(ranks, shapes, strict=True)]


def make_topk(tokens: int, experts: int, k: int) -> tuple[Tensor, Tensor]:
    scores, ids = normal(tokens, experts).topk(k)
    return scores.softmax(-1), ids.int()


def normal(*shape: int) -> Tensor:
    return torch.randn(shape).to(DEVICE)  # The values are the same with and without a GPU.


def uneven(*shape: int, block: Sequence[int]) -> Tensor:
    """Returns normal values whose neighbouring blocks differ 8-fold: equal scales would hide a wrong scale index."""
    axes = (torch.arange(size) // side for size, side in zip(shape, block, strict=True))
    first, *others = torch.meshgrid(*axes, indexing="ij")
    place = sum(others, first)
    return (torch.randn(shape) * torch.where(place % 2 == 0, 1.4, 1.4 / 8) * (1 + 0.25 * (place % 3))).to(DEVICE)


def same_bits(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))
