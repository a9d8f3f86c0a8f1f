"""Runs the two passes of a call that is trained or has low-rank factors. Autograd's part is in `api/`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..backend import Backward, Call, Problem
from ..base.errors import UnsupportedError
from ..layer.experts import MATRICES, Experts
from ..layer.lora import Factors
from ..ops import reference
from ..ops.conversion import convert
from . import arguments, selection
from .arguments import Options, Routing
from .dispatch import as_call, describe, fill, get_built, get_ready
from .prepared import get_prepared
from .selection import Request

FIXED = (
    "backward gives no gradient for packed data or scales; "
    "call .requires_grad_(False) on them, or train float weights with quant="
)


class Inputs(NamedTuple):
    """Holds the checked arguments of `run`."""

    hidden: Tensor
    weights: Experts
    topk: Routing
    options: Options
    lora: Factors

    def named_tensors(self) -> dict[str, Tensor]:
        """Returns those that a gradient may be asked for."""
        named = {"hidden": self.hidden, "topk_weights": self.topk[0], **self.lora._asdict()}
        return {name: x for name, x in (named | self.weights.named_tensors()).items() if x is not None}

    def new_out(self) -> Tensor:
        shape = arguments.output_shape(self.hidden, self.topk[1], self.weights.shared, self.options.combine)
        return self.hidden.new_empty(shape)

    def new_kept(self) -> Tensor:
        slots = self.topk[1].shape[-1] + self.weights.shared
        return self.hidden.new_empty(self.hidden.numel() // self.hidden.shape[-1], slots, self.weights.w13_rows())

    def is_empty(self) -> bool:
        return not self.hidden.numel() or self.hidden.is_meta


def forward(inputs: Inputs, *, keep: bool) -> tuple[Tensor, Tensor | None]:
    """Returns the result and, if that is asked for and the backend can give it, what `Call.kept` is to hold."""
    out = inputs.new_out()
    return out, fill(out, *inputs, inputs.new_kept if keep else None)


def forward_and_keep(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """Fills the tensor whenever `backward` will read it, since a compiled graph can't say that nothing was kept."""
    out, kept = forward(inputs, keep=True)
    if kept is None and not inputs.is_empty():
        problem, request = _backward_choice(inputs)
        if (backend := get_built(problem, request)).keeps(problem):
            call = replace(_call(inputs, problem, inputs.new_out()), kept=(kept := inputs.new_kept()))
            with torch.cuda.device_of(out):
                view, _alive = get_prepared(inputs.weights).view(backend, inputs.weights, problem, call)
                backend.run(view, call)
    return out, inputs.new_kept() if kept is None else kept


def forward_in_autograd(inputs: Inputs) -> Tensor:
    """Runs the reference in steps that autograd follows. Only so does it see all that a callable activation uses."""
    problem, weights = _describe(inputs), inputs.weights
    backend = selection.choose(problem, selection.parse_request(inputs.options.backend))
    call = _call(inputs, problem, out := inputs.new_out())
    stored = convert(weights, problem.format, call) if problem.format and not weights.format else weights
    result = reference.run_layer(stored, call, reference.Rounding(backend.activation_format(problem)), learner=weights)
    return result.to(out.dtype).view(out.shape)


def backward(inputs: Inputs, d_out: Tensor, names: Sequence[str], kept: list[Tensor | None]) -> list[Tensor]:
    """Returns the gradients of the `named_tensors` of these names.

    kept: holds what `forward` kept, if anything. It is taken out, so that the backend can free it early.
    """
    named, weights = inputs.named_tensors(), inputs.weights
    if not all(is_learnable(weights, name) for name in names):
        raise UnsupportedError(FIXED)
    if inputs.is_empty():
        return [torch.zeros_like(named[name]) for name in names]
    wanted = frozenset("w13" if name in ("gate", "up") else name for name in names)
    with torch.cuda.device_of(d_out):
        problem, request = _backward_choice(inputs)
        call = _call(inputs, problem, d_out.contiguous())
        backend, view, _alive = get_ready(get_prepared(weights), weights, problem, request, call)
        asked = Backward(call=call, wanted=wanted, kept=kept.pop() if backend.keeps(problem) else None)
        found = backend.backward(view, asked)
    if "gate" in named and "w13" in found:
        found["gate"], found["up"] = (found["w13"][:, rows] for rows in weights.halves())
    return [found[name].to(named[name].dtype).view(named[name].shape) for name in names]


def is_learnable(weights: Experts, name: str) -> bool:
    return not name.startswith(("input_scale", *(MATRICES if weights.format else ())))


def _describe(inputs: Inputs) -> Problem:
    return describe(get_prepared(inputs.weights), *inputs)


def _backward_choice(inputs: Inputs) -> tuple[Problem, Request]:
    """Returns the backward pass's problem, and the backends that were named if one of them has such a pass."""
    problem, request = _describe(inputs), selection.parse_request(inputs.options.backend)
    problem = replace(problem, features=problem.features | {"backward"})
    return problem, request if selection.decide(problem, request).backend else selection.AUTOMATIC


def _call(inputs: Inputs, problem: Problem, out: Tensor) -> Call:
    return as_call(problem, inputs.hidden, inputs.topk, inputs.options, out, inputs.lora)
