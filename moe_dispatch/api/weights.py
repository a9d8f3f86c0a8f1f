"""Defines the experts of one layer, as users hold them."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from ..base.errors import InvalidInputError
from ..layer.experts import Experts
from ..layer.sharding import shard
from ..quant.schemes import SCHEMES
from ..quant.tensor import quantize
from ..runtime.calibration import fit_input_scales
from ..runtime.prepare import prepare
from ..runtime.snapshots import refill
from .pickles import upgrade_weights
from .router import Router


class ExpertWeights(Experts):
    """Holds the experts of one layer. It copies none of the tensors that it is given, and every call reads them live.

    w13: [E, 2I, H] with the gate rows first, a pair (gate, up), or [E, I, H] if the activation is ungated.
    w2: [E, H, I].
    activation: a name, an `Activation`, or a function of the first projection's output.
    bias13, bias2: [E, rows of w13] and [E, H].
    interleaved: gate and up rows alternate, in w13 and bias13.
    shared: the last `shared` experts run for every token, at weight 1.
    input_scales: static scales for the inputs of w13 and w2, each one value or one for each expert.
    expert_map, weight_on_input: what `run` takes by default.
    """

    # `load` sets these.
    router: Router | None = None
    shared_undecided = False  # the model has shared experts, and nobody has said who runs them

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgrade_weights(state) | {"prepared": False})

    def quantize(self, name: str, *, group_size: int | None = None, calibration: Any = None) -> Self:
        """Returns a quantized copy, which runs as `quant=name`. Weights already of that kind are not copied.

        group_size: how many columns share a scale, for the formats that let you choose.
        calibration: a sample `(hidden, topk)`, whose largest activations give the `input_scales`.
        """
        scheme = None if name is None else self.scheme(name)
        if scheme is None:
            raise InvalidInputError('quantize needs the name of a format, such as "fp8", got None')
        format = scheme.grouped(group_size)
        if group_size is not None and self.format not in (None, format):
            raise InvalidInputError(f"group_size is {group_size}, but the weights are {self.format}; dequantize them")
        if calibration is None and self.format and self.scheme(None) == scheme:
            return self
        result = copy.copy(self)
        if calibration is not None:
            if scheme.static is None:
                able = ", ".join(other.name for other in SCHEMES.values() if other.static)
                raise InvalidInputError(f"calibration must be None for {name}; only {able} use static scales")
            result.input_scales = fit_input_scales(self, calibration, scheme.static)
        if self.format is None:
            result = result.with_own_matrices([quantize(m, format) for m in self.floats_for(format)])
        result.quant = scheme.name
        return result

    def shard(self, rank: int, ranks: int, *, by: str = "experts") -> Self:
        """Returns a copy of one rank's part. Given the same tokens and `topk`, the ranks' results sum to the layer's.

        by: "experts" gives each rank some of the experts, and "intermediate" a slice of every expert along I.
        """
        return shard(self, rank, ranks, by)

    def prepare(self, backend: str | Sequence[str] | None = None) -> Self:
        """Checks the weights, builds their kernels, and returns them laid out as those read them fastest.

        Where that takes another layout of tensors that the caller holds, the result is a snapshot: see `refresh`.
        """
        return prepare(self, backend)

    def refresh(self) -> Self:
        """Refills what `prepare` has copied, in place, after a write to the tensors that it was given."""
        refill(self)
        return self

    def map_tensors(self, change: Callable[[str, Tensor], Tensor], dtype: torch.dtype | None = None) -> Self:
        result = super().map_tensors(change, dtype)
        result.router, result.shared_undecided = self.router and self.router.map_tensors(change), self.shared_undecided
        return result
