"""Remembers, weakly, which tensors a prepared snapshot was made from, so that `refresh` can refill it."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.errors import UnsupportedError
from ..layer.experts import MATRICES, Experts
from ..layer.spec import LayerSpec
from ..quant.tensor import Layout, layout_of


class WeakTensor:
    """Finds a tensor for as long as it lives, or its memory does: callers often pass a view, and keep the whole."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._storage = weakref.ref(tensor), weakref.ref(tensor.untyped_storage())
        self._dtype, self._place = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

    def get(self) -> Tensor | None:
        if (tensor := self._tensor()) is not None or (storage := self._storage()) is None:
            return tensor
        return torch.empty(0, dtype=self._dtype, device=storage.device).set_(storage, *self._place)


class Link(NamedTuple):
    spec: LayerSpec  # of the source
    layouts: list[Layout | None]
    sources: Mapping[str, WeakTensor]
    targets: Mapping[str, WeakTensor]
    arrange: Callable[[Experts], Experts] | None  # None if the targets only lie at other strides


_links: weakref.WeakKeyDictionary[Any, Link] = weakref.WeakKeyDictionary()  # by the snapshot's first storage


def link(source: Experts, prepared: Experts, arrange: Callable[[Experts], Experts]) -> None:
    """Notes that `prepared` was made from `source`, unless the two hold the same tensors."""
    storage = prepared.tensors()[0].untyped_storage()
    if storage is not source.tensors()[0].untyped_storage():
        layouts = list(map(layout_of, source.matrices()))
        is_plain = not (source.layout_owner() or prepared.layout_owner())
        _links[storage] = Link(source.spec(), layouts, _weak(source), _weak(prepared), None if is_plain else arrange)


def refill(weights: Experts) -> None:
    """Copies the sources' values into each snapshot that these weights are, or that was made from them."""
    storages = {tensor.untyped_storage() for tensor in weights.tensors()}
    for storage, found in list(_links.items()):
        sources = _alive(found.sources)
        if storage in storages or any(tensor.untyped_storage() in storages for tensor in sources.values()):
            # Inference mode allows writes to tensors of either kind.
            with torch.inference_mode(), torch.cuda.device_of(weights.tensors()[0]):
                values = sources if found.arrange is None else _arranged(found, found.arrange, sources)
                for name, target in _alive(found.targets).items():
                    if name in values:
                        target.copy_(values[name])


def _arranged(found: Link, arrange: Callable[[Experts], Experts], sources: dict[str, Tensor]) -> dict[str, Tensor]:
    matrices = {name: tensor for name, tensor in sources.items() if name.startswith(MATRICES)}
    if not matrices:
        return sources
    if freed := [name for name in found.sources if name.startswith(MATRICES) and name not in matrices]:
        raise UnsupportedError(f"refresh() needs {', '.join(freed)} too, but it was freed; call prepare() again")
    return sources | arrange(Experts.unflatten(found.spec, matrices, layouts=found.layouts)).named_tensors()


def _weak(weights: Experts) -> dict[str, WeakTensor]:
    return {name: WeakTensor(tensor) for name, tensor in weights.named_tensors().items() if name != "expert_map"}


def _alive(tensors: Mapping[str, WeakTensor]) -> dict[str, Tensor]:
    return {name: tensor for name, weak in tensors.items() if (tensor := weak.get()) is not None}
