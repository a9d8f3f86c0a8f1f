"""Puts weights in the order that the kernels read, and back. It only moves bytes, on any device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moe_dispatch import QuantizedTensor

TILE = 128  # I, and the down projection's rows, are padded to a multiple of it
HIDDEN_MULTIPLE = {"e4m3": 256, "e8m0": 512}  # the same for H as an input, by the kind of scale
BYTE_OF_ONE = {"e4m3": 0x38, "e8m0": 127}  # the scale of the padding, whose codes are 0
HALVES = ("up", "gate")  # the order in which their rows alternate


def padded(size: int, multiple: int = TILE) -> int:
    return -(-size // multiple) * multiple


def arrange(parts: Sequence[QuantizedTensor], columns: int) -> tuple[Tensor, Tensor]:
    """Returns the data and scales of one GEMM whose rows come from `parts` in turn, padded to `columns` values."""
    if parts[0].layout is not None:
        return parts[0].data, parts[0].scales
    format, (experts, rows, _) = parts[0].format, parts[0].shape
    height, groups = len(parts) * padded(rows), columns // format.block_of(rows, columns)[1]
    data, scales = (parts[0].data.new_empty(experts, height, width) for width in (columns // 2, groups))
    for expert in range(experts):  # one at a time, so that the temporaries stay small
        data[expert] = _shuffle([part.data[expert] for part in parts], columns // 2, 0)
        grids = [part.scales[expert].view(torch.uint8) for part in parts]
        tiles = _shuffle(grids, groups, BYTE_OF_ONE[format.scale]).view(-1, 4, 32, groups // 4, 4)
        scales[expert] = tiles.transpose(1, 3).reshape(height, groups)
    return data, scales.view(parts[0].scales.dtype)


def arrange_bias(*biases: Tensor | None) -> Tensor | None:
    """Turns [E, rows] each into fp32 in the order of the weights' rows."""
    parts = [bias.float().T for bias in biases if bias is not None]
    return _shuffle(parts, parts[0].shape[1], 0).T.contiguous() if parts else None


def restore(matrices: QuantizedTensor) -> tuple[Tensor, Tensor]:
    assert matrices.layout is not None
    projection, (experts, rows, columns) = matrices.layout.projection, matrices.shape
    part, parts = (HALVES.index(projection), 2) if projection in HALVES else (0, 1)

    def unshuffle(shuffled: Tensor, width: int) -> Tensor:
        in_turn: Tensor = shuffled.unflatten(1, (-1, 4, 8)).transpose(2, 3).flatten(1, 3)
        return in_turn[:, part : parts * rows : parts, :width].contiguous()

    tiles = matrices.scales.view(torch.uint8).view(experts, -1, matrices.scales.shape[2] // 4, 32, 4, 4)
    grid = tiles.transpose(2, 4).reshape(matrices.scales.shape)
    scales = unshuffle(grid, columns // matrices.format.block_of(rows, columns)[1])
    return unshuffle(matrices.data, columns // 2), scales.view(matrices.scales.dtype)


def _shuffle(parts: Sequence[Tensor], width: int, fill: int) -> Tensor:
    """Pads the matrices and alternates their rows. Then, within each 32, row 4a + b goes to 8b + a."""
    rows, columns = parts[0].shape
    in_turn = parts[0].new_full((padded(rows), len(parts), width), fill)
    for place, part in enumerate(parts):
        in_turn[:rows, place, :columns] = part
    return in_turn.view(-1, 8, 4, width).transpose(1, 2).reshape(-1, width)
