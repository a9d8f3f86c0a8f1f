"""Wraps the steps of transformers that have no hook. A model that doesn't ask for us passes straight through."""

import functools
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from itertools import product
from typing import Any

import torch
from transformers import PreTrainedModel, modeling_utils
from transformers.quantizers import HfQuantizer

from ..base.errors import UnsupportedError
from . import llama4, loading, saving
from .packed import PackedExperts, packed_modules
from .quantizer import WAS_PACKED, Quantizer
from .reading import NAME, uses_hook


def _wraps(owner: Any) -> Callable[[Any], Any]:
    """Puts a function in place of the owner's of that name, which it can call as its own `__wrapped__`."""

    def install(wrapper: Any) -> Any:
        stock = inspect.getattr_static(owner, wrapper.__name__)
        functools.update_wrapper(wrapper, getattr(stock, "__func__", stock))
        setattr(owner, wrapper.__name__, type(stock)(wrapper) if hasattr(stock, "__func__") else wrapper)
        return wrapper

    return install


# Loading


@_wraps(PreTrainedModel)
def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *arguments: Any, **options: Any) -> Any:
    options |= loading.options_for_modelopt(pretrained_model_name_or_path, options)
    return from_pretrained.__wrapped__(cls, pretrained_model_name_or_path, *arguments, **options)


@_wraps(modeling_utils)
def get_hf_quantizer(config: Any, quantization_config: Any, device_map: Any, *arguments: Any, **options: Any) -> Any:
    if loader := loading.choose_loader(config, quantization_config, device_map):
        return loader, config, device_map
    given = None if quantization_config is loading.AS_STORED else quantization_config
    return get_hf_quantizer.__wrapped__(config, given, device_map, *arguments, **options)


@_wraps(PreTrainedModel)
def _load_pretrained_model(
    model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, *arguments: Any, **options: Any
) -> Any:
    loader, stock = load_config.hf_quantizer, _load_pretrained_model.__wrapped__
    if isinstance(loader, loading.Loader) and loader.is_loading:  # Adapters come this way too, afterwards.
        return loader.load(model, checkpoint_files, load_config, stock)
    findings, index = stock(model, state_dict, checkpoint_files, load_config, *arguments, **options)
    if loader is None and loading.names_us(model.get_experts_implementation()):
        loading.refuse_undescribed(model, findings.unexpected_keys, checkpoint_files)
    return findings, index


# A packed model


@_wraps(PreTrainedModel)
def save_pretrained(self: Any, save_directory: Any, *arguments: Any, **options: Any) -> Any:
    stock = save_pretrained.__wrapped__
    if getattr(self, "_hf_peft_config_loaded", False) or not packed_modules(self):  # The first saves only adapters.
        with saving.replacing(self, save_directory) if WAS_PACKED in vars(self) else nullcontext():
            return stock(self, save_directory, *arguments, **options)
    names = list(inspect.signature(stock).parameters)[2:]
    return saving.save(self, save_directory, stock, dict(zip(names, arguments, strict=False)) | options)


@_wraps(PreTrainedModel)
def num_parameters(self: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
    count: int = num_parameters.__wrapped__(self, only_trainable, exclude_embeddings)
    packed = [] if only_trainable else [part for part in self.modules() if isinstance(part, PackedExperts)]
    return count + sum(part.count_values() - sum(map(torch.numel, part.parameters())) for part in packed)


@_wraps(PreTrainedModel)
def half(self: Any, *arguments: Any) -> Any:
    return self.to(torch.float16) if _takes_casts(self) else half.__wrapped__(self, *arguments)


@_wraps(PreTrainedModel)
def float(self: Any, *arguments: Any) -> Any:
    return self.to(torch.float32) if _takes_casts(self) else float.__wrapped__(self, *arguments)


def _takes_casts(model: Any) -> bool:
    """Tells whether only we have quantized it. transformers refuses to cast any quantized model."""
    return isinstance(getattr(model, "hf_quantizer", None), Quantizer)


class _NotBroadcast:
    """Names the packed tensors in 8-bit floats. DDP would broadcast them at its start, in types that gloo lacks."""

    def __get__(self, model: Any, owner: type) -> list[str]:
        layers = packed_modules(model).items() if model is not None else ()
        held = (item for path, module in layers for item in module.named_parameters(path))
        if not (names := [name for name, tensor in held if tensor.is_floating_point() and tensor.itemsize == 1]):
            raise AttributeError
        # peft's and torch.compile's wrappers pass the question on, and DDP wants the names as they have them.
        return list(map("".join, product(("", "_orig_mod."), ("", "base_model.model."), names)))


PreTrainedModel._ddp_params_and_buffers_to_ignore = _NotBroadcast()


# Experts that would never call us


@_wraps(PreTrainedModel)
def post_init(self: Any) -> None:
    if set(self.get_experts_implementation().values()) == {NAME}:  # otherwise its parts have answered for themselves
        llama4.adapt(self)
        _refuse_idle(self, undo=lambda: setattr(self.config, "_experts_implementation", None))
    post_init.__wrapped__(self)


@_wraps(PreTrainedModel)
def set_experts_implementation(self: Any, experts_implementation: Any) -> None:
    def switch(request: Any) -> None:
        set_experts_implementation.__wrapped__(self, request)
        llama4.follow(self.config, request)

    before = self.get_experts_implementation()
    switch(experts_implementation)
    if loading.names_us(experts_implementation):
        llama4.adapt(self)
        _refuse_idle(self, undo=lambda: switch(before))


@_wraps(HfQuantizer)
def preprocess_model(self: Any, model: Any, *arguments: Any, **options: Any) -> None:
    names_us = loading.names_us(model.get_experts_implementation())
    with llama4.as_stock(model) if names_us else nullcontext():
        preprocess_model.__wrapped__(self, model, *arguments, **options)  # it may replace the experts
    if names_us:
        _refuse_idle(model, undo=lambda: None)


def _refuse_idle(model: Any, undo: Callable[[], None]) -> None:
    """Raises if the model has experts, but none that will call us. A dense model has nothing to hand over."""
    names = {path: type(part).__name__ for path, part in model.named_modules()}
    kinds = [name for path, name in names.items() if path.endswith(".experts") or name.endswith(("Experts", "MoE"))]
    if kinds and not any(uses_hook(part) and part.config._experts_implementation == NAME for part in model.modules()):
        undo()
        raise UnsupportedError(
            f'experts_implementation="{NAME}" would never be called: transformers does not hand over the {kinds[0]} '
            f"of this {names['']}, so leave the option out"
        )
