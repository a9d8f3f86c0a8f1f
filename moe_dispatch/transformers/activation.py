"""Follows the activation of an experts module. No flag describes it, and configs mislead, so it is probed."""

import ctypes
import inspect
from dataclasses import asdict
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedConfig

from ..base.activations import Activation
from ..layer.spec import plain
from .probing import recognize

Path = tuple[str, ...]  # of attributes, from the experts module
CONSTANTS = (bool, int, float, str, type(None))


class Probe(NamedTuple):
    """Holds a result that lasts while the attributes at `paths` have these values. Copies and pickles drop it."""

    paths: tuple[Path, ...]
    values: list[Any]
    activation: Activation | None

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(None), ()


def activation_of(module: Any, width: int) -> Any:
    """Returns the `Activation` that the module's function computes now, or else that function. `width` is I."""
    probe = vars(module).get("_moe_dispatch_probe")  # on the module, so that layers that are alike share a graph
    if probe is not None and _read(module, probe.paths) == probe.values:
        form = probe.activation
    elif torch.compiler.is_compiling():
        paths, fields = _probe_while_tracing(id(module), plain(width))
        _ = [callable(value) for value in _read(module, paths)]  # torch.compile guards only on what is looked at.
        # torch.compile can't guard on the numbers that it was handed, but needs no guard on their products.
        settings: dict[str, Any] = {name: x * 1 if isinstance(x, float) else x for name, x in fields}
        form = Activation(**settings) if fields else None
    else:
        module._moe_dispatch_probe = probe = _probe(module, width)
        form = probe.activation
    return form or getattr(module, "_apply_gate" if module.has_gate else "act_fn")


def _read(module: Any, paths: tuple[Path, ...]) -> list[Any]:
    found: dict[Path, Any] = {(): module}
    for path in paths:  # each comes after its owner's
        found[path] = getattr(found[path[:-1]], path[-1], None)
    return [_comparable(found[path]) for path in paths]


def _comparable(value: Any) -> Any:
    if type(value) in CONSTANTS:
        return plain(value)
    if isinstance(value, list | tuple):
        return [_comparable(item) for item in value]
    if isinstance(value, nn.Module | PreTrainedConfig) or not callable(value):
        return type(value)
    return value.__func__ if isinstance(value, MethodType) else value


@torch.compiler.assume_constant_result
def _probe_while_tracing(address: int, width: int) -> tuple[tuple[Path, ...], tuple[tuple[str, Any], ...]]:
    """Probes the module with that id. torch 2.11 passes only constants to such a function, and takes only them."""
    paths, _, form = _probe(ctypes.cast(address, ctypes.py_object).value, width)
    return paths, tuple(asdict(form).items()) if form else ()


def _probe(module: Any, width: int) -> Probe:
    """Finds the attributes that the function's code names, and its form if it depends on nothing else."""
    entry = "_apply_gate" if module.has_gate else "act_fn"
    found: dict[Path, Any] = {(): module, (entry,): getattr(module, entry)}
    paths: tuple[Path, ...] = ()
    while len(paths) < len(found) - 1:
        values = _read(module, paths := tuple(found)[1:])
        codes = [value.__code__ for value in values if isinstance(value, FunctionType)]
        literals = [literal for code in codes for literal in code.co_consts]
        quoted = {word for word in literals if isinstance(word, str) and word.isidentifier()}  # as getattr takes them
        names = sorted(quoted.union(*(code.co_names for code in codes)).difference(dir(nn.Module)))
        for path, owner in list(found.items()):
            if isinstance(owner, nn.Module | PreTrainedConfig) and not (path and owner is module):
                read = [name for name in names if name in quoted or hasattr(owner, name)]
                read += ["forward"] if path and callable(owner) else []
                found.update({(*path, name): getattr(owner, name, None) for name in read})
    if not all(_is_watchable(path, found) for path in paths):
        return Probe(paths, values, None)
    numbers = {float(value) for value in values + literals if isinstance(value, int | float) and 0 < value < 1000}
    return Probe(paths, values, recognize(found[entry,], numbers, width, module.has_gate, not module.is_concatenated))


def _is_watchable(path: Path, found: dict[Path, Any]) -> bool:
    """Tells whether `_read` sees all that can change there: not so for a learned tensor or a captured variable."""
    value, owner = found[path], found[path[:-1]]
    if isinstance(value, FunctionType | MethodType):
        nonlocals, globals, _, _ = inspect.getclosurevars(value)
        is_closed = all(isinstance(item, ModuleType) or item is owner for item in {**nonlocals, **globals}.values())
        is_stock = value.__module__.startswith(("torch.", "transformers."))
        return getattr(value, "__self__", owner) is owner and (is_closed or is_stock)
    if isinstance(value, nn.Module):
        return all((*path, name) in found for name in value._modules)
    if isinstance(value, list | tuple):
        return all(type(item) in CONSTANTS for item in value)
    return isinstance(getattr(value, "func", value), (*CONSTANTS, PreTrainedConfig, BuiltinFunctionType))
