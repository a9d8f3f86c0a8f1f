"""Describes the layer that a command works on: random weights of some shape, or a checkpoint's."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..api.routing import TopK
from ..api.run import explain
from ..api.weights import ExpertWeights
from ..base.activations import Activation
from ..base.errors import UnsupportedError, dtype_name
from ..quant.tensor import quantize
from ..runtime.selection import Decision
from .measure import free_bytes
from .output import format_bytes

META = torch.device("meta")
SKEW = 0.3  # The experts' popularity spreads by this much in logits, since in real models some are busier than others.
SCRATCH_BYTES_PER_VALUE = 24  # Converting or decoding a matrix takes a few fp32 copies of it.
CALIBRATION_TOKENS = 64


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Holds a layer that can be explained without its values, and that makes them on demand."""

    name: str
    k: int
    meta: ExpertWeights  # These are on the meta device.
    make: Callable[[torch.device], ExpertWeights]
    source_bytes: int = 0  # `make` holds these for a while, to cut or convert them.

    def __str__(self) -> str:
        shared = f"+{self.meta.shared}" if self.meta.shared else ""
        sizes = f"E={self.experts}{shared} K={self.k} H={self.hidden} I={self.meta.w2.shape[2]}"
        return f"{self.name}, {sizes}, {self.quant or dtype_name(self.meta.dtype)}, {format_bytes(self.meta.nbytes)}"

    @property
    def experts(self) -> int:
        return self.meta.w2.shape[0] - self.meta.shared

    @property
    def hidden(self) -> int:
        return self.meta.w2.shape[1]

    @property
    def quant(self) -> str | None:
        scheme = self.meta.scheme(None)
        return scheme.name if scheme else None

    def fields(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "experts": self.experts,
            "shared": self.meta.shared,
            "k": self.k,
            "hidden": self.hidden,
            "intermediate": self.meta.w2.shape[2],
            "quant": self.quant,
            "dtype": dtype_name(self.meta.dtype),
            "weight_bytes": self.meta.nbytes,
        }

    def explain(self, tokens: int, device: torch.device | str, backend: str | None = None) -> Decision:
        return explain(self.meta, tokens=tokens, k=self.k, device=device, backend=backend)

    def check_fits(self, device: torch.device, tokens: int, token_bytes: int) -> None:
        """Raises unless the layer fits, with `token_bytes` for each token. Linux kills a process that overdraws."""
        largest = max(matrices.shape[1:].numel() for matrices in self.meta.matrices())
        alone, free = self.meta.nbytes + self.source_bytes + SCRATCH_BYTES_PER_VALUE * largest, free_bytes(device)
        if (needed := alone + tokens * (token_bytes + 8 * self.experts)) > free:
            raise UnsupportedError(
                f"the layer needs {format_bytes(alone)}, and {format_bytes(needed)} with {tokens} tokens, but {device} "
                f"has {format_bytes(free)} free; give fewer --tokens, or take one rank's share, as with --ep 8"
            )

    def batch(self, tokens: int, device: torch.device) -> tuple[Tensor, TopK]:
        hidden = torch.randn(tokens, self.hidden, dtype=self.meta.dtype, device=device)
        logits = torch.randn(tokens, self.experts, device=device) + SKEW * torch.randn(self.experts, device=device)
        scores, ids = logits.topk(self.k)
        return hidden, TopK(scores.softmax(-1), ids.int())

    def calibrated(self) -> "Workload":
        """Returns the layer with static activation scales, taken from a random batch."""

        def make(device: torch.device) -> ExpertWeights:
            return self.make(device).quantize(str(self.quant), calibration=self.batch(CALIBRATION_TOKENS, device))

        meta = self.meta.to(META)
        meta.input_scales = (torch.empty((), device=META), torch.empty((), device=META))
        return replace(self, meta=meta, make=make)


@dataclass(frozen=True)
class Shape:
    """Holds all that it takes to make a layer of random weights."""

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

    def workload(self, name: str) -> Workload:
        empty = partial(torch.empty, self.experts + self.shared, dtype=self.dtype, device=META)
        rows = self.intermediate * (2 if self.activation.gated else 1)
        meta = ExpertWeights(
            empty(rows, self.hidden),
            empty(self.hidden, self.intermediate),
            activation=self.activation,
            bias13=empty(rows) if self.bias else None,
            bias2=empty(self.hidden) if self.bias else None,
            interleaved=self.interleaved and bool(self.activation.gated),
            shared=self.shared,
            weight_on_input=self.weight_on_input,
        )
        meta = meta.quantize(self.quant) if self.quant else meta
        return Workload(name=name, k=self.k, meta=meta, make=partial(_random_like, meta))


def _random_like(meta: ExpertWeights, device: torch.device) -> ExpertWeights:
    """Returns random weights. Quantized ones are made expert by expert, so their floats never all exist."""
    weights = meta.map_tensors(lambda _, tensor: torch.empty_like(tensor, device=device))
    for values in (*weights.matrices(), weights.bias13, weights.bias2):
        if isinstance(values, Tensor):
            values.normal_(std=values.shape[2] ** -0.5 if values.dim() == 3 else 0.25)
        elif values is not None:
            floats = torch.empty(1, *values.shape[1:], dtype=values.dtype, device=device)
            for expert in range(values.shape[0]):
                for name, part in quantize(floats.normal_(std=values.shape[2] ** -0.5), values.format).parts().items():
                    getattr(values, name)[expert] = part[0]
    return weights.take_ownership()
