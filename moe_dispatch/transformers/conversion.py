"""Converts the experts of a loaded model to a `quant`."""

import copy
from collections.abc import Hashable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from ..api.weights import ExpertWeights
from ..base.errors import FLOAT_DTYPES, InvalidInputError, UnsupportedError, summary
from ..base.log import logger
from .guards import ConvertedExperts
from .guards import refuse_saving as _refuse_saving  # noqa: F401  Models that release 0.1 pickled name it.
from .reading import CONVERTED, NAME, read_weights, tensors_of, uses_hook

Model = TypeVar("Model", bound=nn.Module)


@torch.no_grad()
def quantize_experts(model: Model, quant: str) -> Model:
    """Converts the routed experts of a transformers model to `quant` in place, prepares them, and returns the model.

    Each layer's originals are freed before the next is converted. If a layer fails, those before it stay converted,
    the others stay as they were, and the model runs.
    """
    if not isinstance(model, nn.Module):
        raise InvalidInputError(f"model must be a torch.nn.Module, got {summary(model)}")
    layers = _find_layers(model)
    dtype = next((tensor.dtype for tensor in model.parameters() if tensor.dtype in FLOAT_DTYPES), torch.bfloat16)
    _rehearse(layers, quant, dtype)
    for done, (name, modules) in enumerate(layers.items()):
        try:
            converted = _convert(read_weights(modules[0], dtype), quant)
        except Exception as error:
            error.add_note(
                f"While converting {name}. The model still runs, with {done} of its {len(layers)} layers of experts "
                f"in {quant}; the same call converts the rest."
            )
            raise
        for module in modules:
            _install(module, converted)
    return model


def _find_layers(model: nn.Module) -> dict[str, list[nn.Module]]:
    """Returns the experts modules by name. Those with tied weights are one layer, and stay tied."""
    layers: dict[str, list[nn.Module]] = {}
    names: dict[Hashable, str] = {}
    for name, module in model.named_modules(prefix="model"):
        experts = getattr(module, "base_layer", module)  # peft's wrappers hold a module so
        if not uses_hook(experts):
            continue
        if experts is not module or parametrize.is_parametrized(module):
            raise UnsupportedError(
                f"{name} has an adapter or a parametrization, which needs float weights; "
                "merge it into them first, as peft's merge_and_unload() does"
            )
        held = [getattr(module, CONVERTED)] if hasattr(module, CONVERTED) else module.parameters()
        identity = (*map(id, held), read_weights(module).activation)
        layers.setdefault(names.setdefault(identity, name), []).append(module)
    if not layers:
        raise UnsupportedError(
            f"model: this {type(model).__name__} has no experts that use transformers' experts hook. Dense models, "
            "Llama-4 and DBRX have none; gpt-oss in MXFP4 has them if loaded with Mxfp4Config(dequantize=True)"
        )
    return layers


def _rehearse(layers: dict[str, list[nn.Module]], quant: str, dtype: torch.dtype) -> None:
    """Raises for all that can be known before anything is changed."""
    stored = set()
    for name, modules in layers.items():
        weights = read_weights(modules[0], dtype)
        if weights.device.type == "meta":
            raise UnsupportedError(f"{name} is on the meta device or offloaded; load all the experts first")
        w2 = torch.empty(1, *weights.w2.shape[1:], dtype=dtype, device="meta")
        ExpertWeights((w2.mT, w2.mT), w2).quantize(quant)
        if not _runs_as(weights, quant):
            stored.add(weights.format)
    for format in stored:
        logger.warning("the experts are %s already, so converting them to %s rounds them a second time", format, quant)


def _runs_as(weights: ExpertWeights, quant: str) -> bool:
    """Tells whether the weights are floats, or packed as `quant` takes them."""
    try:
        return bool(weights.scheme(quant))
    except InvalidInputError:
        return False


def _convert(weights: ExpertWeights, quant: str) -> ConvertedExperts:
    return ConvertedExperts((weights if _runs_as(weights, quant) else weights.dequantize()).quantize(quant).prepare())


def _install(module: Any, converted: ConvertedExperts) -> None:
    if CONVERTED not in module._modules:
        # They stay, but empty, so that a checkpoint of floats fails to load and is not just passed over.
        for name, tensor in tensors_of(module).items():
            emptied = tensor.new_empty(len(tensor), *[0] * (tensor.dim() - 1))
            module._parameters[name] = nn.Parameter(emptied, requires_grad=False)
        # Nothing else can run it now, so it no longer follows `set_experts_implementation`.
        module.config = copy.copy(module.config)
        module.config._experts_implementation_internal = NAME
    module.add_module(CONVERTED, converted)
