"""Describes the layer that a command works on: random weights of some shape, or a checkpoint's."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..api.routing import TopK
from ..api.run import explain, run
from ..api.weights import ExpertWeights
from ..base.activations import Activation
from ..base.errors import UnsupportedError, dtype_name
from ..quant.tensor import Matrices, QuantizedTensor, quantize
from ..runtime.selection import Decision
from .measure import free_bytes
from .output import format_bytes

META = torch.device("meta")
SKEW = 0.3  # The experts' popularity spreads by this much in logits, since in real models some are busier than others.
VALUES_AT_ONCE = 1 << 24
SCRATCH_BYTES_PER_VALUE = 24  # Converting or decoding a matrix takes a few fp32 copies of it.
CALIBRATION_TOKENS = 64


class Batch(NamedTuple):
    hidden: Tensor
    topk: TopK

    def run(self, weights: ExpertWeights, backend: str | None = None) -> Tensor:
        return run(self.hidden, weights, self.topk, backend=backend)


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
        for what, needed, remedy in (
            ("the layer", alone, "take one rank's share, as with --ep 8"),
            (
                f"the layer with {tokens} tokens",
                alone + tokens * (token_bytes + 8 * self.experts),
                "give fewer --tokens",
            ),
        ):
            if needed > free:
                shortage = f"needs {format_bytes(needed)}, but {device} has {format_bytes(free)} free"
                raise UnsupportedError(f"{what} {shortage}; {remedy}")

    def batch(self, tokens: int, device: torch.device) -> Batch:
        hidden = torch.randn(tokens, self.hidden, dtype=self.meta.dtype, device=device)
        logits = torch.randn(tokens, self.experts, device=device) + SKEW * torch.randn(self.experts, device=device)
        scores, ids = logits.topk(self.k)
        return Batch(hidden, TopK(scores.softmax(-1), ids.int()))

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
        return Workload(name=name, k=self.k, meta=self.weights(META), make=self.weights)

    def weights(self, device: torch.device) -> ExpertWeights:
        held, rows = self.experts + self.shared, self.intermediate * (2 if self.activation.gated else 1)
        w13 = torch.empty(held, rows, self.hidden, dtype=self.dtype, device=META)
        meta = self._assemble([w13, w13.new_empty(held, self.hidden, self.intermediate)])
        return meta if device == META else self._assemble([_random_like(part, device) for part in meta.matrices()])

    def _assemble(self, matrices: list[Matrices]) -> ExpertWeights:
        *w13, w2 = matrices

        def bias(rows: int) -> Tensor:
            values = torch.empty(w2.shape[0], rows, dtype=self.dtype, device=w2.device)
            return values if values.is_meta else values.normal_(std=0.25)  # On meta, it would import torch's compiler.

        weights = ExpertWeights(
            (w13[0], w13[1]) if len(w13) == 2 else w13[0],
            w2,
            activation=self.activation,
            bias13=bias(sum(part.shape[1] for part in w13)) if self.bias else None,
            bias2=bias(self.hidden) if self.bias else None,
            interleaved=self.interleaved and bool(self.activation.gated),
            shared=self.shared,
            weight_on_input=self.weight_on_input,
        )
        return weights.quantize(self.quant) if self.quant else weights


def _random_like(meta: Matrices, device: torch.device) -> Matrices:
    """Returns random matrices. Quantized ones are made a few experts at a time, so their floats never all exist."""
    experts, rows, columns = meta.shape

    def floats(count: int) -> Tensor:
        return torch.empty(count, rows, columns, dtype=meta.dtype, device=device).normal_(std=columns**-0.5)

    if not isinstance(meta, QuantizedTensor):
        return floats(experts)
    parts: dict[str, Any] = {name: torch.empty_like(part, device=device) for name, part in meta.parts().items()}
    at_once = max(1, VALUES_AT_ONCE // (rows * columns))
    for first in range(0, experts, at_once):
        for name, part in quantize(floats(min(at_once, experts - first)), meta.format).parts().items():
            parts[name][first : first + at_once] = part
    return replace(meta, **parts)
