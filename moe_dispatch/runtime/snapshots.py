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


class Source(NamedTuple):
    spec: LayerSpec
    layouts: list[Layout | None]
    tensors: Mapping[str, WeakTensor]


class Link(NamedTuple):
    sources: list[Source]  # what the snapshot was made from, then what that was made from, and so on
    targets: Mapping[str, WeakTensor]
    arrange: Callable[[Experts], Experts]
    is_plain: bool  # the targets are in no backend's own layout

    def source(self) -> Source:
        """Returns the nearest source that still has a matrix, since `w = w.prepare()` frees the ones between."""
        living = (source for source in self.sources if _matrices(_alive(source.tensors)))
        return next(living, self.sources[-1])


_links: weakref.WeakKeyDictionary[Any, Link] = weakref.WeakKeyDictionary()  # by the snapshot's first storage


def link(source: Experts, prepared: Experts, arrange: Callable[[Experts], Experts]) -> None:
    """Notes that `prepared` was made from `source`, unless the two hold the same tensors."""
    old, new = (weights.tensors()[0].untyped_storage() for weights in (source, prepared))
    if new is not old:
        nearest = Source(source.spec(), list(map(layout_of, source.matrices())), _weak(source))
        earlier = _links[old].sources if old in _links else []
        _links[new] = Link([nearest, *earlier], _weak(prepared), arrange, not prepared.layout_owner())


def refill(weights: Experts) -> None:
    """Copies the sources' values into each snapshot that these weights are, or that was made from them."""
    storages = {tensor.untyped_storage() for tensor in weights.tensors()}
    for storage, found in list(_links.items()):  # The oldest come first, so a source is refilled before it is read.
        source = found.source()
        if storage in storages or any(t.untyped_storage() in storages for t in _alive(source.tensors).values()):
            # Inference mode allows writes to tensors of either kind.
            with torch.inference_mode(), torch.cuda.device_of(weights.tensors()[0]):
                values = _arranged(source, found)
                for name, target in _alive(found.targets).items():
                    if name in values:
                        target.copy_(values[name])
                        storages.add(target.untyped_storage())


def _arranged(source: Source, found: Link) -> dict[str, Tensor]:
    tensors = _alive(source.tensors)
    matrices = _matrices(tensors)
    if not matrices or (found.is_plain and not any(source.layouts)):
        return tensors  # The targets only lie at other strides.
    if freed := [name for name in source.tensors if name.startswith(MATRICES) and name not in matrices]:
        raise UnsupportedError(f"refresh() needs {', '.join(freed)} too, but it was freed; call prepare() again")
    return tensors | found.arrange(Experts.unflatten(source.spec, matrices, layouts=source.layouts)).named_tensors()


def _matrices(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if name.startswith(MATRICES)}


def _weak(weights: Experts) -> dict[str, WeakTensor]:
    return {name: WeakTensor(tensor) for name, tensor in weights.named_tensors().items() if name != "expert_map"}


def _alive(tensors: Mapping[str, WeakTensor]) -> dict[str, Tensor]:
    return {name: tensor for name, weak in tensors.items() if (tensor := weak.get()) is not None}
