"""Converts the experts of a loaded model to a `quant`."""

from collections.abc import Hashable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import PreTrainedModel

from ..api.weights import ExpertWeights
from ..base.errors import FLOAT_DTYPES, InvalidInputError, UnsupportedError, summary
from ..quant.formats import Format
from . import llama4
from .packed import PackedExperts, pack
from .quantizer import MoEDispatchConfig, Quantizer
from .reading import CONVERTED, read_weights, uses_hook

Model = TypeVar("Model", bound=nn.Module)
Layers = dict[str, list[nn.Module]]
Inputs = Tensor | Mapping[str, Any]


@torch.no_grad()
def quantize_experts(
    model: Model,
    quant: str,
    *,
    group_size: int | None = None,
    skip_layers: Iterable[int] = (),
    calibration: Inputs | Iterable[Inputs] | None = None,
) -> Model:
    """Converts the routed experts of a transformers model to `quant` in place, prepares them, and returns the model.

    Each layer's originals are freed before the next is converted. If a layer fails, those before it stay converted,
    the others stay as they were, and the model runs.

    group_size, skip_layers: as for `MoEDispatchConfig`.
    calibration: token ids or a tokenizer's output, or several such. The activations they cause give static scales.
    """
    if not isinstance(model, nn.Module):
        raise InvalidInputError(f"model must be a torch.nn.Module, got {summary(model)}")
    options = MoEDispatchConfig(quant, group_size=group_size, skip_layers=skip_layers)
    llama4.adapt(model)
    layers = _find_layers(model, options)
    dtype = next((tensor.dtype for tensor in model.parameters() if tensor.dtype in FLOAT_DTYPES), torch.bfloat16)
    samples = {} if calibration is None else _sample(model, layers, calibration)
    warned: set[Format] = set()
    for done, (name, modules) in enumerate(layers.items()):
        try:
            weights = read_weights(modules[0], dtype)
            weights = options.convert(weights, warned, _as_batch(samples.pop(name), weights) if samples else None)
            packed = PackedExperts(weights.prepare())
        except Exception as error:
            error.add_note(
                f"While converting {name}. The model still runs, with {done} of its {len(layers)} layers of experts "
                f"in {quant}; the same call converts the rest."
            )
            raise
        for module in modules:
            pack(module, packed)
        if done == 0:
            _mark(model, options)
    return model


def _find_layers(model: nn.Module, options: MoEDispatchConfig) -> Layers:
    """Returns the experts modules to convert, by name. It raises for all that can be known before any is changed.

    Those with tied weights are one layer, and stay tied.
    """
    modules = model.named_modules(prefix="model")
    found = {name: module for name, module in modules if uses_hook(getattr(module, "base_layer", module))}  # peft's
    if not found:
        raise UnsupportedError(
            f"model: this {type(model).__name__} has no experts that use transformers' experts hook. "
            "Dense models, DBRX and JetMoE have none"
        )
    layers: Layers = {}
    names: dict[Hashable, str] = {}
    for name in options.select(found):
        if not uses_hook(module := found[name]) or parametrize.is_parametrized(module):
            raise UnsupportedError(
                f"{name} has an adapter or a parametrization, which needs float weights; "
                "merge it into them first, as peft's merge_and_unload() does"
            )
        if any(tensor.is_meta for tensor in module.parameters()):
            raise UnsupportedError(
                f"{name} is on the meta device or offloaded; load it first, or give from_pretrained a MoEDispatchConfig"
            )
        weights = read_weights(module)
        options.rehearse(*weights.w2.shape[1:])
        held = [getattr(module, CONVERTED)] if hasattr(module, CONVERTED) else module.parameters()
        layers.setdefault(names.setdefault((*map(id, held), weights.activation), name), []).append(module)
    return layers


def _sample(model: nn.Module, layers: Layers, calibration: Any) -> dict[str, list[list[Tensor]]]:
    """Runs the model, and returns the hidden states, ids and scores of each call of each layer."""
    samples: dict[str, list[list[Tensor]]] = {name: [] for name in layers}

    def note(name: str, module: nn.Module, arguments: tuple[Tensor, ...], keywords: dict[str, Tensor]) -> None:
        samples[name].append([tensor.to("cpu", copy=True) for tensor in (*arguments, *keywords.values())[:3]])

    device = next(model.parameters()).device
    with ExitStack() as hooks:
        for name, modules in layers.items():
            for module in modules:
                hooks.enter_context(module.register_forward_pre_hook(partial(note, name), with_kwargs=True))
        for batch in calibration if isinstance(calibration, Iterable) and not _is_batch(calibration) else [calibration]:
            if not _is_batch(batch):
                raise InvalidInputError(f"calibration must hold token ids or tokenizer outputs, got {summary(batch)}")
            if isinstance(batch, Tensor):
                model(batch.to(device))
            else:
                model(**{key: value.to(device) if isinstance(value, Tensor) else value for key, value in batch.items()})
    if idle := [name for name, calls in samples.items() if not calls]:
        raise InvalidInputError(f"calibration never reaches {idle[0]}; give inputs that do, or skip that layer")
    return samples


def _is_batch(value: Any) -> bool:
    return isinstance(value, Tensor | Mapping)


def _as_batch(calls: list[list[Tensor]], weights: ExpertWeights) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    hidden, ids, scores = (torch.cat(parts).to(weights.device) for parts in zip(*calls, strict=True))
    return hidden.to(weights.dtype), (scores, ids)


def _mark(model: nn.Module, options: MoEDispatchConfig) -> None:
    """Tells transformers that the model is quantized, unless another quantizer has."""
    models = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    for part in models:
        if part.save_pretrained is _refuse_saving:
            del part.save_pretrained
    if models and not hasattr(models[0], "hf_quantizer"):
        Quantizer(options).mark(models[0])


def _refuse_saving(*arguments: Any, **options: Any) -> NoReturn:
    """Stands for the `save_pretrained` of the models that release 0.1 pickled."""
    raise UnsupportedError("release 0.1 converted this model; call quantize_experts with the same quant, and then save")
