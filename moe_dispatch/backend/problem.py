"""Defines the records that the core hands to a backend."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..base.activations import Activation
from ..base.devices import Target
from ..base.errors import dtype_name
from ..layer.lora import NO_FACTORS, Factors
from ..quant.formats import Format

# A backend gets a call that uses one of these only if it declares it.
FEATURES = {
    "bias": "biases",
    "shared_experts": "shared experts",
    "interleaved": "interleaved gate and up rows",
    "split_gate_up": "gate and up as separate tensors",
    "strided_weights": "weights that are not contiguous",
    "ungated": "experts without a gate",
    "modified_activation": "clamped, capped or offset activations",
    "callable_activation": "an activation given as a callable",
    "scaling_factor": "routed_scaling_factor",
    "expert_map": "expert_map",
    "weight_on_input": "weight_on_input",
    "uncombined": "combine=False",
    "graph_capture": "CUDA graph capture",
    "static_scales": "static activation scales",
    "expert_input_scales": "a static scale for each expert's intermediate",
    "zero_points": "zero points",
    "lora": "low-rank factors",
    "backward": "a backward pass",
}

# A backend that needs one of these gets only the calls where it holds.
CONDITIONS = {
    "aligned_rows": "weight rows that are contiguous and start at multiples of 16 bytes",
    "unmixed_blocks": "scale blocks that hold rows of only gate or only up",
    "quantized_activations": 'quantized activations: give run or .quantize "fp8" for e4m3, or "w4a8" for int4',
    "input_scales": (
        "input_scales, with one scale for all experts' w13 (fit them by .quantize(name, calibration=(hidden, topk)), "
        "or keep the largest by weights.input_scales = tuple(scale.max() for scale in weights.input_scales))"
    ),
    "bf16_scales": "weight scales in bfloat16",
    "fp16_scales": "weight scales in float16",
    "clamps_only_inputs": "an activation without gate_cap, up_cap or clamp_after",
}


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Describes a call for selection. It holds no tensors, so it can be hashed and can describe an absent GPU."""

    target: Target
    dtype: torch.dtype
    tokens: int
    k: int
    experts: int  # routed, and held here
    shared: int
    hidden: int
    intermediate: int
    format: Format | None  # None for float weights
    activation_format: Format | None  # the coarsest that the caller allows; None is unquantized
    activation: Activation | None  # None for a callable
    features: frozenset[str]
    conditions: frozenset[str] = frozenset()  # those that hold
    all_experts: int | None = None  # routed, wherever they are held; None if all are here
    layout: str | None = None  # the backend whose own layout the weights are in

    def __hash__(self) -> int:
        """Leaves out the fields that are slow to hash, since every call looks its problem up."""
        return hash((self.tokens, self.k, self.experts, self.hidden, self.intermediate, self.features))

    def __str__(self) -> str:
        shared = f"+{self.shared}" if self.shared else ""
        sizes = f"T={self.tokens} K={self.k} E={self.experts}{shared} H={self.hidden} I={self.intermediate}"
        return f"{sizes}, {dtype_name(self.dtype)}, weights {self.format or 'unquantized'}, on {self.target}"

    @property
    def slots_per_token(self) -> int:
        return self.k + self.shared

    @property
    def rows_per_expert(self) -> float:
        """Returns the rows that a routed expert gets on average."""
        return self.tokens * self.k / (self.all_experts or self.experts)


@dataclass(frozen=True, kw_only=True, eq=False)
class Call:
    """Holds one call's tensors: checked, contiguous, on the current device, and of at least one token.

    `out` may be `hidden` itself, and overlaps no other input.
    """

    problem: Problem
    hidden: Tensor  # [T, H]
    topk_weights: Tensor  # [T, K], any float dtype
    topk_ids: Tensor  # [T, K], int32 or int64; a slot whose id is out of range is skipped
    expert_map: Tensor | None = None  # [global E], int32 or int64
    routed_scaling_factor: float = 1.0
    weight_on_input: bool = False
    combine: bool = True
    lora: Factors = NO_FACTORS
    out: Tensor  # [T, H], or [T, K + shared, H] without `combine`
    kept: Tensor | None = None  # [T, K + shared, rows of w13], for what each slot's activation takes: gate, then up

    def chunks(self, most_tokens: int) -> Iterator["Call"]:
        """Yields calls of about equal length that together do this one's work."""
        tokens = self.problem.tokens
        if tokens <= most_tokens:
            yield self
            return
        length = -(-tokens // -(-tokens // most_tokens))
        length = min(length + -length % 16, most_tokens)  # so that each starts at an aligned address
        for start in range(0, tokens, length):
            part = slice(start, start + length)
            yield replace(
                self,
                problem=replace(self.problem, tokens=min(length, tokens - start)),
                hidden=self.hidden[part],
                topk_weights=self.topk_weights[part],
                topk_ids=self.topk_ids[part],
                out=self.out[part],
                kept=None if self.kept is None else self.kept[part],
            )


@dataclass(kw_only=True, eq=False)
class Backward:
    """Asks for the gradients of a call."""

    call: Call  # Its `out` holds the result's gradient, and is only read.
    wanted: frozenset[str]  # among hidden, topk_weights, w13, w2, bias13, bias2, and the fields of `call.lora`
    kept: Tensor | None  # what the forward pass kept, on whichever backend; set it to None to free it early


@dataclass(frozen=True, kw_only=True, eq=False)
class Tuning:
    """Holds what `moe-dispatch tune` offers a backend's search.

    `fastest(part, call, candidates)` takes a name for what is being chosen, one of `calls`, and a function that runs a
    call for each choice, the present choice first. It leaves out those that raise or differ from the reference, times
    the others on calls like this one, and returns the best one's key. Reports show `str(key)`.
    """

    folder: Path  # for the results; it is the first of `config_folders`
    calls: Sequence[Call]  # one for each batch size, shortest first
    fastest: Callable[[str, Call, Mapping[Any, Callable[[Call], object]]], Any]


@dataclass(frozen=True, kw_only=True, eq=False)
class RouterSettings:
    """Holds the options of `route` that are not tensors."""

    k: int
    scoring: str = "softmax"
    renormalize: bool = True
    softcap: float | None = None
    groups: int | None = None
    top_groups: int | None = None
    routed_scaling_factor: float = 1.0


@dataclass(frozen=True, kw_only=True)
class RoutingRule(RouterSettings):
    """Holds the checked options of `route`, and where it runs."""

    target: Target
