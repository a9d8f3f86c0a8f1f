"""Converts float weights on an NVIDIA GPU, in one pass over the experts that a batch uses."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..backend import target_of
from ..quant.elements import ELEMENTS
from ..quant.formats import Format
from ..quant.tensor import QuantizedTensor
from .kernels import convert as kernels
from .launch import Launch, constants, pointers, start_all
from .sizes import cdiv, next_power_of_2
from .steps import make_slots

TILE_VALUES, TILE_WARPS = 8192, 8


def convert(
    sources: Sequence[Tensor],
    targets: Sequence[QuantizedTensor],
    topk_ids: Tensor,
    shared: int,
    expert_map: Tensor | None,
) -> None:
    """Fills the contiguous `targets` as `quantize` would, for the experts of `topk_ids` and the last `shared` only."""
    target, held, format, count = target_of(topk_ids.device), len(sources[0]), targets[0].format, topk_ids.numel()
    slots = make_slots(topk_ids, topk_ids, held - shared, 0, expert_map)
    used = topk_ids.new_empty(next_power_of_2(held), dtype=torch.int32)
    measures = format.has_global_scale or format.block == (None, None)
    all_maxima = used.new_zeros(len(sources), cdiv(held, 4) * 4) if measures else [None] * len(sources)
    launches = [Launch(kernels.list_experts, (1,), (slots, count, used, held, len(used)))]

    jobs, rounds_to_e4m3 = [], format.element == "e4m3" and (target.capability or 0) >= 90
    for source, out, maxima in zip(sources, targets, all_maxima, strict=True):
        data = out.data if rounds_to_e4m3 else out.data.view(torch.uint8)
        scales = out.scales if format.scale == "float" else out.scales.view(torch.uint8)
        spec = _spec(source.shape, source.stride(), format)
        jobs.append(kernels.Job(source, data, scales, out.global_scales, maxima, spec))
    programs = sum([job.spec.PROGRAMS.value for job in jobs])
    grid = (programs * (min(held - shared, count) + shared),)
    for measure in (True, False) if measures else (False,):
        launches.append(Launch(kernels.convert, grid, (tuple(jobs), used, len(jobs), programs, measure), TILE_WARPS))

    layouts = tuple([(source.shape, source.stride(), out.format) for source, out in zip(sources, targets, strict=True)])
    tensors = pointers(topk_ids, expert_map, *sources, *[part for out in targets for part in out.parts().values()])
    start_all(launches, target, (layouts, shared, slots.k, slots.known_ids, tensors))


@functools.lru_cache(maxsize=256)
def _spec(shape: torch.Size, strides: tuple[int, ...], format: Format) -> kernels.Spec:
    """Chooses a tile that is long where the source is contiguous, and that holds whole blocks where it can."""
    (_, rows, columns), (height, width), element = shape, format.block, ELEMENTS[format.element]
    per_row = height == 1 and width is None
    tile_k = min(next_power_of_2(columns), TILE_VALUES) if per_row and strides[2] <= strides[1] else 128
    tile_n = max(height or 1, TILE_VALUES // tile_k)
    scale_n, scale_k = height or cdiv(rows, tile_n) * tile_n, width or cdiv(columns, tile_k) * tile_k
    span = scale_k if per_row else tile_k
    kinds = (format.element, format.scale, element.largest)
    tiling = (scale_n, scale_k, tile_n, tile_k, span, cdiv(rows, tile_n) * cdiv(columns, span))
    return kernels.Spec(*constants(rows, columns, element.items_of(columns), *strides, *kinds, *tiling))
