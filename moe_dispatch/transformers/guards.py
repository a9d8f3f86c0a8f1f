"""Refuses what transformers and peft would get wrong in silence. transformers has no hooks for it, so it is wrapped."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer

from ..api.module import MoELayer
from ..base.errors import UnsupportedError
from .reading import CONVERTED, NAME, uses_hook


class ConvertedExperts(MoELayer):
    """Holds what `quantize_experts` made. Unpickling one imports this package, and so installs the guards."""


def refuse_saving(*arguments: Any, **options: Any) -> NoReturn:
    raise UnsupportedError(
        "from_pretrained can't read experts that quantize_experts has converted. Save model.state_dict() instead, "
        "and load that into a model that has been through quantize_experts"
    )


def _wraps(owner: type) -> Callable[[Any], Any]:
    """Puts a guard in place of the method of its name, which it can call as its own `__wrapped__`."""

    def install(guard: Any) -> Any:
        setattr(owner, guard.__name__, functools.update_wrapper(guard, getattr(owner, guard.__name__)))
        return guard

    return install


@_wraps(PreTrainedModel)
def save_pretrained(self: Any, *arguments: Any, **options: Any) -> Any:
    saves_only_adapters = getattr(self, "_hf_peft_config_loaded", False)
    if not saves_only_adapters and any(uses_hook(part) and hasattr(part, CONVERTED) for part in self.modules()):
        refuse_saving()
    return save_pretrained.__wrapped__(self, *arguments, **options)


@_wraps(PreTrainedModel)
def post_init(self: Any) -> None:
    if set(self.get_experts_implementation().values()) == {NAME}:  # otherwise its parts have answered for themselves
        _refuse_idle(self, undo=lambda: setattr(self.config, "_experts_implementation", None))
    post_init.__wrapped__(self)


@_wraps(PreTrainedModel)
def set_experts_implementation(self: Any, experts_implementation: Any) -> None:
    switch, before = functools.partial(set_experts_implementation.__wrapped__, self), self.get_experts_implementation()
    switch(request := experts_implementation)
    if request == NAME or (isinstance(request, dict) and NAME in request.values()):
        _refuse_idle(self, undo=lambda: switch(before))


@_wraps(HfQuantizer)
def preprocess_model(self: Any, model: Any, *arguments: Any, **options: Any) -> None:
    preprocess_model.__wrapped__(self, model, *arguments, **options)  # it may replace the experts
    if NAME in model.get_experts_implementation().values():
        _refuse_idle(model, undo=lambda: None)


def _refuse_idle(model: Any, undo: Callable[[], None]) -> None:
    """Raises if the model has experts, but none that will call us. A dense model has nothing to hand over."""
    names = {path: type(part).__name__ for path, part in model.named_modules()}
    kinds = [name for path, name in names.items() if path.endswith(".experts") or name.endswith(("Experts", "MoE"))]
    if kinds and not any(uses_hook(part) and part.config._experts_implementation == NAME for part in model.modules()):
        undo()
        raise UnsupportedError(
            f'experts_implementation="{NAME}" would never be called: transformers does not hand over the {kinds[0]} '
            f"of this {names['']}, so leave the option out. gpt-oss in MXFP4 needs Mxfp4Config(dequantize=True)"
        )


@nn.modules.module.register_module_module_registration_hook
def _refuse_adapter(wrapper: nn.Module, name: str, module: nn.Module) -> None:
    """Stops peft as it takes a module for its `base_layer`, which is before it changes the model."""
    if name == "base_layer" and hasattr(module, CONVERTED) and uses_hook(module):
        raise UnsupportedError(
            "experts that quantize_experts has converted take no adapter; "
            "target only other modules, or merge the adapter into the float model first"
        )
