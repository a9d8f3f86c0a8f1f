"""The activation of an experts module."""

import ctypes
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from ..base.activations import Activation
from .probing import recognize

Fields = tuple[tuple[str, Any], ...]  # of an Activation, in a form that torch.compile takes for a constant


def activation_of(module: Any) -> Activation | Callable[[Tensor], Tensor]:
    return _known_activation(module) or _activation_function(module)


def _activation_function(module: Any) -> Callable[[Tensor], Tensor]:
    function: Callable[[Tensor], Tensor] = module._apply_gate if module.has_gate else module.act_fn
    return function


def _known_activation(module: Any) -> Activation | None:
    """Kept on the module, where torch.compile guards on its value: layers that are alike then share a graph."""
    if not hasattr(module, "_moe_dispatch_activation"):
        if torch.compiler.is_compiling():
            fields = _probe_while_tracing(id(module))
            return None if fields is None else Activation(**dict(fields))
        module._moe_dispatch_activation = _probe(module)
    known: Activation | None = module._moe_dispatch_activation
    return known


@torch.compiler.assume_constant_result
def _probe_while_tracing(address: int) -> Fields | None:
    """torch 2.11 passes only constants to such a function, so the module, which the caller holds, comes by its id."""
    found = _probe(ctypes.cast(address, ctypes.py_object).value)
    return tuple(asdict(found).items()) if found else None


def _probe(module: Any) -> Activation | None:
    """No flag describes a module's activation, and configs mislead, so it is recognized by its values."""
    state = [name for name, _ in (*module.named_parameters(), *module.named_buffers())]
    if any("_proj" not in name and "norm" not in name for name in state):  # it may be learned
        return None
    numbers = {
        float(value)
        for part in module.modules()
        for value in vars(part).values()
        if isinstance(value, int | float) and 0 < value < 1000
    }
    width = module.down_proj.shape[1 if module.is_transposed else 2]
    return recognize(_activation_function(module), numbers, width, module.has_gate, not module.is_concatenated)
