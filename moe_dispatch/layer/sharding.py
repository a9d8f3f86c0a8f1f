"""Cuts a layer into shards whose results sum to the layer's."""

import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..base.activations import Activation
from ..base.errors import InvalidInputError, UnsupportedError, check_choice, check_count
from ..quant.elements import ELEMENTS
from ..quant.tensor import Matrices
from .checks import check_experts
from .experts import Experts, Weights

EXPERTS, ROWS, COLUMNS = range(3)
KERNEL_MULTIPLE = 32  # of I: it keeps rows aligned for the kernels, and lets a float shard be packed later


@torch.no_grad()
def shard(weights: Weights, rank: int, ranks: int, by: str) -> Weights:
    check_count("ranks", ranks, 1)
    check_count("rank", rank, 0)
    if rank >= ranks:
        raise InvalidInputError(f"rank must be from 0 to {ranks - 1} for {ranks} ranks, got {rank}")
    check_choice("by", by, ("experts", "intermediate"))
    check_experts(weights)

    return (_by_experts if by == "experts" else _by_intermediate)(weights, rank, ranks)


def _by_experts(weights: Weights, rank: int, ranks: int) -> Weights:
    routed = weights.w2.shape[0] - weights.shared
    mine = _share(routed, rank, ranks)
    shared = _share(weights.shared, ranks - 1 - rank, ranks)  # the last ranks have the fewest routed experts
    # Backends need a routed expert, so a rank that has none holds one that no id leads to.
    runs = [mine or range(1), range(routed + shared.start, routed + shared.stop)]

    def cut(name: str, tensor: Tensor) -> Tensor:
        serves_all = name.startswith(("router", "expert_map")) or (name.startswith("input") and tensor.numel() == 1)
        return tensor.detach().clone() if serves_all else _gather(tensor, EXPERTS, runs)

    result = weights.restored().map_tensors(cut)
    local = result.expert_map
    if local is None:
        local = torch.arange(routed, dtype=torch.int32, device=weights.device)
    result.expert_map = (local - mine.start).where((local >= mine.start) & (local < mine.stop), -1)
    result.shared, result.prepared = len(shared), False
    return result.take_ownership()


def _by_intermediate(weights: Weights, rank: int, ranks: int) -> Weights:
    width = weights.w2.shape[COLUMNS]
    step = width if ranks == 1 else _step(weights, ranks)
    steps = _share(-(-width // step), rank, ranks)
    mine = range(steps.start * step, min(steps.stop * step, width))
    if ranks == 1 or weights.interleaved:
        per_column = 2 if weights.is_gated() else 1
        fused = [range(per_column * mine.start, per_column * mine.stop)]
    else:
        fused = [mine, range(width + mine.start, width + mine.stop)] if weights.is_gated() else [mine]

    *w13, w2 = weights.matrices()
    rest = copy.copy(weights)
    rest.bias13 = None if weights.bias13 is None else _gather(weights.bias13, ROWS, fused)
    rest.bias2 = weights.bias2 if rank == 0 else None
    first = [_cut(matrices, ROWS, fused if len(w13) == 1 else [mine]) for matrices in w13]
    return rest.with_own_matrices([*first, _cut(w2, COLUMNS, [mine])])


def _step(weights: Experts, ranks: int) -> int:
    """Returns the number whose multiples I is cut at."""
    if not isinstance(weights.activation, Activation):
        raise UnsupportedError(
            'by="intermediate" needs an activation that is known to treat each column alone, but it is a callable; '
            'give a name or an Activation, or use by="experts"'
        )
    width, step = weights.w2.shape[COLUMNS], _block_width(weights)
    if (blocks := -(-width // step)) < ranks:
        pieces = f"{weights.format} can be cut only at multiples of {step}, so " if step > 1 else ""
        floats = ", or shard float weights and quantize each shard" if step > 1 else ""
        raise InvalidInputError(
            f'{pieces}ranks must be at most {blocks} for I={width}, got {ranks}; use by="experts"{floats}'
        )
    rounder = math.lcm(step, KERNEL_MULTIPLE)
    return rounder if width % (ranks * step) and width >= ranks * rounder else step


def _block_width(weights: Experts) -> int:
    """Returns the fewest columns of I that share no block and no byte with others. A whole axis's scale is copied."""
    if weights.format is None:
        return 1
    width, (rows, columns) = weights.w2.shape[COLUMNS], (size or 1 for size in weights.format.block)
    if weights.is_gated() and not isinstance(weights.w13, tuple):
        if weights.interleaved:
            rows //= math.gcd(rows, 2)
        elif width % rows:
            raise InvalidInputError(
                f'by="intermediate" needs whole scale blocks, but with I={width}, a block of {weights.format} '
                'spans gate and up; use by="experts", or shard float weights and quantize each shard'
            )
    return math.lcm(rows, columns, ELEMENTS[weights.format.element].per_item)


def _share(count: int, rank: int, ranks: int) -> range:
    """Returns a rank's run of `count` things. The first ranks get the remainder."""
    each, extra = divmod(count, ranks)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))


def _cut(matrices: Matrices, axis: int, runs: Sequence[range]) -> Matrices:
    if isinstance(matrices, Tensor):
        return _gather(matrices, axis, runs)
    matrices = matrices.restored()
    block = matrices.format.block[axis - ROWS]
    planes = ELEMENTS[matrices.format.element].planes if axis == COLUMNS else (1,)

    def cut(name: str, part: Tensor) -> Tensor:
        if name == "global_scales" or (name != "data" and block is None):  # one entry serves the whole axis
            return part.clone(memory_format=torch.contiguous_format)
        entries, first = [], 0
        for size in planes if name == "data" else (block or 1,):
            entries += [range(first + run.start // size, first - (-run.stop // size)) for run in runs]
            first += matrices.shape[axis] // size
        return _gather(part, axis, entries)

    return matrices.map_parts(cut)


def _gather(tensor: Tensor, axis: int, runs: Sequence[range]) -> Tensor:
    """Copies the runs side by side: a view would keep the whole layer's storage alive."""
    movable = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor  # torch does little with one-byte floats
    return torch.cat([movable.narrow(axis, run.start, len(run)) for run in runs], axis).view(tensor.dtype)
