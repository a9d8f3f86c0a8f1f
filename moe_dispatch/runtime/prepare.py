"""Does the work behind `ExpertWeights.prepare`."""

import copy
import functools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from ..backend import Backend
from ..base.devices import is_capturing, target_of
from ..base.errors import InvalidInputError, UnsupportedError
from ..layer.experts import Experts, Projection, Weights
from ..ops.sizes import cdiv, has_aligned_rows, zeros_with_aligned_rows
from ..quant.tensor import Layout, QuantizedTensor
from . import arguments, selection, snapshots, winners
from .dispatch import get_built, get_ready
from .prepared import captured, get_prepared
from .selection import Preference

MAX_GROWTH = 1.05  # of packed matrices whose data is padded


@torch.no_grad()
def prepare(source: Weights, preference: Preference) -> Weights:
    """Builds the kernels of every backend that wins at some batch size, and lays the weights out for them."""
    if source.device.type == "meta":
        raise InvalidInputError("weights on the meta device can be explained, but not prepared; load them first")
    request = selection.parse_request(preference)._replace(may_compile=True)
    weights = plain = copy.copy(source)
    plain.prepared = True
    with torch.cuda.device_of(plain.flatten().tensors[0]):
        if is_capturing(plain.device):
            raise UnsupportedError("prepare() checks and builds, so call it before CUDA graph capture")
        arguments.check_scales(plain)
        selection.clear_cache()  # another process may have built something
        options, target = arguments.as_options(plain), target_of(plain.device)
        while True:
            layer = get_prepared(weights)
            problem = layer.describe(weights, options, target, weights.dtype, tokens=1, k=1)
            batches = [replace(problem, tokens=tokens) for tokens in winners.turning_points(problem)]
            chosen = {get_built(batch, request): batch for batch in batches}
            if laid_out := _laid_out(weights, chosen):
                weights = laid_out
                continue
            ready = [get_ready(layer, weights, batch, request, None) for batch in chosen.values()]
            if [backend for backend, _, _ in ready] == list(chosen):
                break
            weights = plain  # one has failed its trial, and the next may want another layout
        for backend, view, _ in ready:
            backend.build(view, problem)
    owner = next((backend for backend in chosen if backend.name == weights.layout_owner()), None)
    snapshots.link(source, weights, functools.partial(_in_layout_of, owner))
    return weights


def _laid_out(weights: Weights, backends: Collection[Backend]) -> Weights | None:
    """Returns the weights a step nearer to the one layout that these backends share, or None if they are in it."""
    first, *others = backends
    owner = first if first.capabilities.own_layout and not others else None
    if weights.layout_owner() != (owner and owner.name):
        return _snapshot(weights, _in_layout_of(owner, weights))

    packed = [matrices for matrices in weights.matrices() if isinstance(matrices, QuantizedTensor)]
    unaligned = [(matrices, *part) for matrices in packed for part in _unaligned(matrices, backends)]
    if owner or not unaligned:
        return None
    if not all(matrices.owned for matrices in packed):
        return _snapshot(weights, weights).take_ownership()
    # Everything that holds these tensors follows, so there is one copy, and no call can mix two.
    for matrices, name, part, alignment in unaligned:
        padded = zeros_with_aligned_rows(part, part.shape, alignment).copy_(part)
        matrices.move(name, padded, keeps_old=part.untyped_storage() in captured)
    return weights.map_tensors(lambda _, tensor: tensor).take_ownership()  # it does not hold the old memory


def _unaligned(matrices: QuantizedTensor, backends: Collection[Backend]) -> Iterator[tuple[str, Tensor, int]]:
    """Yields the parts whose rows should be padded, and to how many bytes."""
    for_scales = max(backend.capabilities.scale_alignment for backend in backends)
    for_data = max(backend.capabilities.data_alignment for backend in backends)
    parts, alignments = matrices.parts(), {"scales": for_scales, "zero_points": for_scales}
    if matrices.owned:  # Aligned data is not worth a second copy.
        choices = (alignments | {"data": size} for size in (for_data, cdiv(for_data, 2)))
        most_bytes = MAX_GROWTH * _padded_bytes(parts, {})
        alignments = next((choice for choice in choices if _padded_bytes(parts, choice) <= most_bytes), alignments)
    for name, part in parts.items():
        if (alignment := alignments.get(name, 1)) > 1 and not has_aligned_rows(part, alignment):
            yield name, part, alignment


def _padded_bytes(parts: Mapping[str, Tensor], alignments: Mapping[str, int]) -> int:
    return sum(
        part.nbytes + part.shape[:-1].numel() * (-part.shape[-1] * part.itemsize % alignments.get(name, 1))
        for name, part in parts.items()
    )


def _snapshot(source: Experts, arranged: Weights) -> Weights:
    """Copies what `arranged` still shares with `source`. A write there would otherwise mix old values with new."""
    shared = {tensor.untyped_storage() for tensor in source.tensors()}

    def copied(name: str, tensor: Tensor) -> Tensor:
        is_learning = tensor.requires_grad and name.startswith("bias")  # A copy would get no gradient.
        return tensor.clone() if tensor.untyped_storage() in shared and not is_learning else tensor

    return arranged.map_tensors(copied)


def _in_layout_of(owner: Backend | None, weights: Weights) -> Weights:
    """Returns the weights in that backend's own layout, or else in the plain one."""
    weights = weights.restored()
    if owner is None:
        return weights
    first, second = owner.rearranged(owner.prepare(weights))
    plain = (cast(QuantizedTensor, cast(Projection, projection).weight) for projection in weights.projections())
    _, hidden, intermediate = weights.w2.shape
    layouts = Layout.of_layer(owner.name, hidden, intermediate, owner.restore)
    parts = zip(plain, (first, first, second), layouts, strict=True)
    return weights.with_matrices([replace(m, data=data, scales=scales, layout=to) for m, (data, scales), to in parts])
