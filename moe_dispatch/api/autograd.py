"""Joins `run` to autograd, eagerly and under torch.compile."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..base.activations import Activation
from ..base.gradients import forward_only, needs_grad
from ..layer.experts import MATRICES, Experts
from ..layer.lora import Factors, as_factors
from ..layer.spec import LayerSpec
from ..runtime import training
from ..runtime.arguments import Options, Routing
from ..runtime.training import Inputs
from .custom_op import rebuild_weights

# A call travels as a list of tensors, their names with spaces between them, and these plain values.
Settings = tuple[str, str, str | None, str | None, float, bool, bool]


def is_trained(hidden: Tensor, weights: Experts, *others: Tensor | None) -> bool:
    """Tells whether anything requires grad, whatever the grad mode."""
    tensors = (hidden, *others, *weights.flatten().tensors, *_learned(weights))
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)


def run_trained(hidden: Tensor, weights: Experts, topk: Routing, lora: Any, options: Options) -> Tensor:
    """Runs a call that requires grad or has low-rank factors."""
    inputs = Inputs(hidden, weights, topk, options, as_factors(lora, weights, hidden.dtype))
    if not torch.compiler.is_compiling():
        return _run_eagerly(inputs)
    if isinstance(weights.activation, Activation):
        tensors, settings = _flatten(inputs)
        result: Tensor = _forward_op(tensors, len(needs_grad(*tensors)) > 0, *settings)[0]
    else:  # a callable is no plain value, so the graph breaks here
        result = torch.compiler.disable(_run_eagerly)(inputs)
    return result


def _learned(weights: Experts) -> list[Tensor]:
    return list(weights.activation.parameters()) if isinstance(weights.activation, torch.nn.Module) else []


def _run_eagerly(inputs: Inputs) -> Tensor:
    tensors, settings = _flatten(inputs)
    weights = inputs.weights
    if not needs_grad(*tensors, *_learned(weights)):
        return training.forward(inputs, keep=False)[0]
    if not isinstance(weights.activation, Activation) and not inputs.is_empty():
        result = training.forward_in_autograd(inputs)
        fixed = [x for name, x in weights.named_tensors().items() if not training.is_learnable(weights, name)]
        if result.requires_grad:  # Otherwise no slot has an expert here, and every gradient is zero.
            return result + forward_only(lambda: result.new_zeros(()), needs_grad(*fixed), training.FIXED)
    if not needs_grad(*tensors):
        return training.forward(inputs, keep=False)[0].requires_grad_().clone()
    out: Tensor = _Run.apply(inputs, settings, *tensors)
    return out


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Inputs, settings: Settings, *tensors: Tensor) -> Tensor:
        out, kept = training.forward(inputs, keep=True)
        ctx.settings, ctx.activation = settings, inputs.weights.activation
        # Autograd can't watch an inference tensor for writes, so all but the matrices are copied.
        ctx.unsavable = {
            index: tensor if name.startswith(MATRICES) else tensor.clone()
            for index, (name, tensor) in enumerate(zip(settings[0].split(), tensors, strict=True))
            if tensor.is_inference()
        }
        ctx.save_for_backward(*(None if tensor.is_inference() else tensor for tensor in tensors), kept)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        tensors = [ctx.unsavable.get(index, tensor) for index, tensor in enumerate(ctx.saved_tensors)]
        kept = [tensors.pop()]
        ctx.maybe_clear_saved_tensors()  # Unless the graph is retained, the backend can then free what was kept.
        inputs, needed = _unflatten(tensors, ctx.settings, ctx.activation), ctx.needs_input_grad[2:]
        names = [name for name, is_needed in zip(ctx.settings[0].split(), needed, strict=True) if is_needed]
        tracked = needs_grad(d_out, *tensors)
        found = iter(forward_only(lambda: tuple(training.backward(inputs, d_out, names, kept)), tracked))
        return None, None, *(next(found) if is_needed else None for is_needed in needed)


def _flatten(inputs: Inputs) -> tuple[list[Tensor], Settings]:
    quant, backend, scaling_factor, expert_map, weight_on_input, combine = inputs.options
    named = inputs.named_tensors() | {"topk_ids": inputs.topk[1]}
    if expert_map is not None:
        named["map_of_call"] = expert_map
    spec = inputs.weights.flatten().spec
    return list(named.values()), (" ".join(named), spec, quant, backend, scaling_factor, weight_on_input, combine)


def _unflatten(tensors: Sequence[Tensor], settings: Settings, activation: Any = None) -> Inputs:
    names, spec, quant, backend, scaling_factor, weight_on_input, combine = settings
    named = dict(zip(names.split(), tensors, strict=True))
    return Inputs(
        named["hidden"],
        rebuild_weights(LayerSpec.parse(spec), named, activation),
        (named["topk_weights"], named["topk_ids"]),
        Options(quant, backend, scaling_factor, named.get("map_of_call"), weight_on_input, combine),
        Factors._make(map(named.get, Factors._fields)),
    )


# torch.compile sees each pass as one op.

SETTINGS = "str names, str spec, str? quant, str? backend, float scaling_factor, bool weight_on_input, bool combine"


@torch.library.custom_op(
    "moe_dispatch::forward", mutates_args=(), schema=f"(Tensor[] tensors, bool keep, {SETTINGS}) -> (Tensor, Tensor)"
)
def _forward_op(tensors: Sequence[Tensor], keep: bool, *settings: Any) -> tuple[Tensor, Tensor]:
    inputs = _unflatten(tensors, settings)
    if keep:
        return training.forward_and_keep(inputs)
    return training.forward(inputs, keep=False)[0], inputs.hidden.new_empty(0)


@_forward_op.register_fake
def _(tensors: Sequence[Tensor], keep: bool, *settings: Any) -> tuple[Tensor, Tensor]:
    inputs = _unflatten(tensors, settings)
    return inputs.new_out(), inputs.new_kept() if keep else inputs.hidden.new_empty(0)


@torch.library.custom_op(
    "moe_dispatch::backward",
    mutates_args=(),
    schema=f"(Tensor[] tensors, Tensor d_out, Tensor? kept, str wanted, {SETTINGS}) -> Tensor[]",
)
def _backward_op(
    tensors: Sequence[Tensor], d_out: Tensor, kept: Tensor | None, wanted: str, *settings: Any
) -> list[Tensor]:
    names = wanted.split()
    found = training.backward(_unflatten(tensors, settings), d_out, names, [kept])
    # An op's results share no memory, and lie as its fake says.
    return [
        x.clone(memory_format=torch.contiguous_format) if name in ("gate", "up") else x.contiguous()
        for name, x in zip(names, found, strict=True)
    ]


@_backward_op.register_fake
def _(tensors: Sequence[Tensor], d_out: Tensor, kept: Tensor | None, wanted: str, *settings: Any) -> list[Tensor]:
    named = dict(zip(settings[0].split(), tensors, strict=True))
    return [named[name].new_empty(named[name].shape) for name in wanted.split()]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors, keep, *ctx.settings = inputs
    ctx.needed = [tensor.requires_grad for tensor in tensors]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, output[1] if keep else None)


def _differentiate(ctx: Any, d_out: Tensor, d_kept: None) -> tuple[Any, ...]:
    *tensors, kept = ctx.saved_tensors
    names = [name for name, is_needed in zip(ctx.settings[0].split(), ctx.needed, strict=True) if is_needed]
    found = iter(_backward_op(tensors, d_out, kept, " ".join(names), *ctx.settings))
    return [next(found) if is_needed else None for is_needed in ctx.needed], None, *[None] * len(ctx.settings)


_forward_op.register_autograd(_differentiate, setup_context=_save)
