"""A layer that a command was asked about: random weights of some shape, or a checkpoint's."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..api.routing import TopK
from ..api.run import explain, run
from ..api.weights import ExpertWeights
from ..base.activations import Activation
from ..base.errors import dtype_name
from ..quant.tensor import Matrices, QuantizedTensor, quantize
from ..runtime.selection import Decision
from .memory import check_fits, in_units

META = torch.device("meta")
SKEW = 0.3  # the spread of the experts' popularity, in logits: some are busier than others, as in real models
VALUES_AT_ONCE = 1 << 24
SCRATCH_PER_VALUE = 24  # bytes: converting or decoding a matrix takes a few fp32 copies of it
CALIBRATION_TOKENS = 64


class Batch(NamedTuple):
    hidden: Tensor
    topk: TopK


@dataclass(frozen=True, kw_only=True)
class Layer:
    name: str
    k: int
    outline: ExpertWeights  # on the meta device: all but the values
    make: Callable[[torch.device], ExpertWeights]
    source_bytes: int = 0  # of weights that `make` holds for a while, to cut or convert them
    weight_on_input: bool = False

    def __str__(self) -> str:
        shared = f"+{self.outline.shared}" if self.outline.shared else ""
        _, hidden, intermediate = self.outline.w2.shape
        sizes = f"E={self.experts}{shared} K={self.k} H={hidden} I={intermediate}"
        return f"{self.name}, {sizes}, {self.quant or dtype_name(self.outline.dtype)}, {in_units(self.outline.nbytes)}"

    @property
    def experts(self) -> int:
        return self.outline.w2.shape[0] - self.outline.shared

    @property
    def quant(self) -> str | None:
        scheme = self.outline.scheme(None)
        return scheme.name if scheme else None

    def fields(self) -> dict[str, Any]:
        weights = self.outline
        return {
            "name": self.name,
            "experts": self.experts,
            "shared": weights.shared,
            "k": self.k,
            "hidden": weights.w2.shape[1],
            "intermediate": weights.w2.shape[2],
            "quant": self.quant,
            "dtype": dtype_name(weights.dtype),
            "weight_bytes": weights.nbytes,
        }

    def explain(self, tokens: int, device: torch.device | str, backend: str | None = None) -> Decision:
        options: dict[str, Any] = {"backend": backend, "weight_on_input": self.weight_on_input}
        return explain(self.outline, tokens=tokens, k=self.k, device=device, **options)

    def weights(self, device: torch.device) -> ExpertWeights:
        """Makes or reads them on the device, unless they can't fit."""
        self.check_fits(device)
        return self.make(device)

    def check_fits(self, device: torch.device, tokens: int = 0, token_bytes: int = 0) -> None:
        """token_bytes: what the command holds for each token, besides its logits."""
        largest = max(matrices.shape[1:].numel() for matrices in self.outline.matrices())
        needed = self.outline.nbytes + self.source_bytes + SCRATCH_PER_VALUE * largest
        check_fits("the layer", needed, device, "take one rank's share, as with --ep 8")
        needed += tokens * (token_bytes + 8 * self.experts)
        check_fits(f"the layer with {tokens} tokens", needed, device, "give fewer --tokens")

    def batch(self, tokens: int, device: torch.device) -> Batch:
        return random_batch(self.outline, tokens, self.k, device)

    def run(self, weights: ExpertWeights, batch: Batch, backend: str | None = None) -> Tensor:
        return run(batch.hidden, weights, batch.topk, backend=backend, weight_on_input=self.weight_on_input)


@dataclass(frozen=True)
class Shape:
    """All that it takes to make a layer of random weights."""

    experts: int
    k: int
    hidden: int
    intermediate: int
    quant: str | None = None
    activation: Activation = field(default_factory=Activation)
    shared: int = 0
    bias: bool = False
    interleaved: bool = False
    weight_on_input: bool = False
    dtype: torch.dtype = torch.bfloat16

    def layer(self, name: str = "random weights") -> Layer:
        return Layer(
            name=name, k=self.k, outline=self.weights(META), make=self.weights, weight_on_input=self.weight_on_input
        )

    def weights(self, device: torch.device) -> ExpertWeights:
        held, rows = self.experts + self.shared, self.intermediate * (2 if self.activation.gated else 1)
        w13 = torch.empty(held, rows, self.hidden, dtype=self.dtype, device=META)
        outline = self._assemble([w13, w13.new_empty(held, self.hidden, self.intermediate)])
        if device == META:
            return outline
        return self._assemble([_random_like(matrices, device) for matrices in outline.matrices()])

    def _assemble(self, matrices: list[Matrices]) -> ExpertWeights:
        *w13, w2 = matrices

        def bias(rows: int) -> Tensor:
            values = torch.empty(w2.shape[0], rows, dtype=self.dtype, device=w2.device)
            return values if values.is_meta else values.normal_(std=0.25)  # on meta, it would import torch's compiler

        weights = ExpertWeights(
            (w13[0], w13[1]) if len(w13) == 2 else w13[0],
            w2,
            activation=self.activation,
            bias13=bias(sum(part.shape[1] for part in w13)) if self.bias else None,
            bias2=bias(self.hidden) if self.bias else None,
            interleaved=self.interleaved,
            shared=self.shared,
        )
        return weights.quantize(self.quant) if self.quant else weights


def random_batch(weights: ExpertWeights, tokens: int, k: int, device: torch.device) -> Batch:
    experts = weights.w2.shape[0] - weights.shared
    hidden = torch.randn(tokens, weights.w2.shape[1], dtype=weights.dtype, device=device)
    logits = torch.randn(tokens, experts, device=device) + SKEW * torch.randn(experts, device=device)
    scores, ids = logits.topk(k)
    return Batch(hidden, TopK(scores.softmax(-1), ids.int()))


def calibrated(layer: Layer) -> Layer:
    """With static activation scales, from a random batch."""

    def make(device: torch.device) -> ExpertWeights:
        weights, sample = layer.make(device), layer.batch(CALIBRATION_TOKENS, device)
        return weights.quantize(str(layer.quant), calibration=sample)

    outline = layer.outline.to(META)
    outline.input_scales = (torch.empty((), device=META), torch.empty((), device=META))
    return replace(layer, outline=outline, make=make)


def _random_like(outline: Matrices, device: torch.device) -> Matrices:
    """Quantized ones are made a few experts at a time, so that their floats never exist all at once."""
    experts, rows, columns = outline.shape

    def floats(count: int) -> Tensor:
        return torch.empty(count, rows, columns, dtype=outline.dtype, device=device).normal_(std=columns**-0.5)

    if not isinstance(outline, QuantizedTensor):
        return floats(experts)
    parts: dict[str, Any] = {name: torch.empty_like(part, device=device) for name, part in outline.parts().items()}
    at_once = max(1, VALUES_AT_ONCE // (rows * columns))
    for first in range(0, experts, at_once):
        for name, part in quantize(floats(min(at_once, experts - first)), outline.format).parts().items():
            parts[name][first : first + at_once] = part
    return replace(outline, **parts)
