"""Describes a layer. With its tensors, that is all that it takes to build it again."""

import ast
import functools
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Literal

import torch

from ..base.activations import Activation
from ..base.validation import validate
from ..quant.formats import Format

# These are attributes of `Experts` and fields of `LayerSpec` alike.
SETTINGS = ("quant", "interleaved", "shared", "weight_on_input", "prepared")


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """Holds what a layer's tensors don't tell. The custom op, saving, `.to()` and the cache key are built on it."""

    tensors: tuple[str, ...]  # their names
    dtype: Literal["bfloat16", "float16", "float32"]
    format: Format | None
    quant: str | None
    activation: Activation | None  # None for a callable
    interleaved: bool
    shared: int
    weight_on_input: bool = False
    prepared: bool = False
    layout: tuple[str, int, int] | None = None  # the backend that has rearranged the matrices, H and I

    def __str__(self) -> str:
        return repr(plain(self))

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def parse(text: str) -> "LayerSpec":
        """Returns the spec whose `str` this is."""
        return validate(ast.literal_eval(text), LayerSpec, "the layer's spec", strict=False)


def plain(value: Any) -> Any:
    """Turns dataclasses into dicts, and numbers into Python's own. Unlike `asdict`, torch.compile can trace it."""
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, tuple):
        return tuple([plain(item) for item in value])
    if is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in fields(value)}
    if torch.compiler.is_compiling():  # it may have made the number symbolic
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        return guard_scalar(value)
    return float(value) if isinstance(value, float) else value
