"""Lets a backend keep what it computes from prepared weights."""

import weakref
from collections.abc import Callable, Hashable
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..base.devices import is_capturing
from ..layer.experts import Experts

Value = TypeVar("Value")
_active: "ContextVar[DerivedValues | None]" = ContextVar("derived", default=None)


def derived(source: Tensor, tag: Hashable, make: Callable[[], Value]) -> Value:
    """Returns `make()`. In `Backend.prepare`, of weights that `.prepare()` returned, it is kept for later calls.

    A write to `source` that torch counts, or `.refresh()`, refills its tensors in place.
    It must not hold `source` or a view of it, or neither is ever freed.
    """
    kept = _active.get()
    return make() if kept is None else kept.get(source, tag, make)


class DerivedValues:
    """Holds one layer's `derived` values, each with the version of its source."""

    def __init__(self) -> None:
        self._values: weakref.WeakKeyDictionary[Any, dict[Hashable, tuple[int, Any]]] = weakref.WeakKeyDictionary()

    def serve(self, prepare: Callable[[Experts], Value], weights: Experts) -> Value:
        """Returns `prepare(weights)`, during which `derived` keeps its values here."""
        context = copy_context()
        context.run(_active.set, self)
        return context.run(prepare, weights)

    def expire(self) -> None:
        for values in self._values.values():
            values.update({key: (-1, value) for key, (_, value) in values.items()})

    def get(self, source: Tensor, tag: Hashable, make: Callable[[], Value]) -> Value:
        values = self._values.setdefault(source.untyped_storage(), {})
        key = (tag, source.storage_offset(), source.shape, source.stride(), source.dtype)
        version = 0 if source.is_inference() else source._version
        made_at, kept = values.get(key, (None, None))
        if made_at == version:
            return cast(Value, kept)
        with torch.inference_mode(False), torch.no_grad():
            value = make()
            if is_capturing(source.device):  # nothing is computed until the graph is replayed
                return value
            if _shapes(kept) == _shapes(value) and None not in _shapes(value):
                for old, new in zip(tree_leaves(kept), tree_leaves(value), strict=True):
                    old.copy_(new)
                value = cast(Value, kept)
        if source.is_cuda:  # other streams may use it next
            torch.cuda.current_stream(source.device).synchronize()
        values[key] = version, value
        return value


def _shapes(value: Any) -> list[Hashable]:
    return [(leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else None for leaf in tree_leaves(value)] or [None]
