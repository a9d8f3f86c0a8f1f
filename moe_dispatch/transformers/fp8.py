"""Reads the tensors of transformers' `FP8Experts`, which holds e4m3 or, for DeepSeek-V4, mxfp4."""

from typing import Any

import torch
from torch import Tensor

from ..base.errors import UnsupportedError, dtype_name
from ..quant.formats import Format
from ..quant.schemes import MXFP4
from ..quant.tensor import QuantizedTensor

INEXACT = "the scales of fp4 experts must be powers of two, but this model has others"


def matrices(module: Any, data: Tensor, scales: Tensor, dtype: torch.dtype, is_gated: bool) -> Any:
    """Returns a `QuantizedTensor`, or one each for gate and up. Scales that no kernel reads are converted."""
    if data.dtype in (torch.int8, torch.uint8):
        return QuantizedTensor(data.view(torch.uint8), _as_exponents(scales), MXFP4, dtype=dtype)
    if data.dtype != torch.float8_e4m3fn:
        raise UnsupportedError(
            f"the experts of this FP8 model are {dtype_name(data.dtype)}, as after a cast of the whole model; "
            "load it again, and give the dtype to from_pretrained"
        )
    format, width = Format("e4m3", module.block_size or (None, None)), module.down_proj.shape[2]
    if width != module.intermediate_dim and any(width % (size or 1) for size in format.block):
        raise UnsupportedError(
            f"this rank's I={width} of {module.intermediate_dim} cuts the scale blocks of {module.block_size}; "
            "use fewer tensor-parallel ranks, or expert parallelism"
        )
    scales = _as_grid(scales, data, format)
    if not is_gated or not _has_scales_by_half(format, width, scales.shape[1]):
        return QuantizedTensor(data, scales, format, dtype=dtype)
    halves = zip(data.chunk(2, 1), scales.chunk(2, 1), strict=True)
    return tuple(QuantizedTensor(half, grid, format, dtype=dtype) for half, grid in halves)


def _has_scales_by_half(format: Format, width: int, scale_rows: int) -> bool:
    """Tells whether gate and up were quantized apart and then stacked, where that differs from one grid over both."""
    if (height := format.block[0]) is None:
        return scale_rows == 2
    if width % height == 0:
        return False
    apart, together = 2 * -(-width // height), -(-2 * width // height)
    if apart == together:
        raise UnsupportedError(
            f"I={width} is no multiple of the block {format.block}, and the scales' shape doesn't tell whether "
            "gate and up share a block; read the checkpoint with moe_dispatch.load instead"
        )
    return scale_rows == apart


def _as_grid(scales: Tensor, data: Tensor, format: Format) -> Tensor:
    """Returns float scales of three axes. Checkpoints that transformers 5.17 saves leave out those of size 1."""
    scales = _as_exponents(scales).float() if scales.itemsize == 1 else scales
    if scales.dim() < 3 and scales.numel() % (len(data) * (across := format.grid_of(*data.shape[1:])[1])) == 0:
        return scales.reshape(len(data), -1, across)
    return scales


def _as_exponents(scales: Tensor) -> Tensor:
    if scales.itemsize == 1:
        return scales.view(torch.float8_e8m0fnu)
    exponents = scales.to(torch.float8_e8m0fnu)
    try:  # A GPU checks this by itself, so the host does not wait.
        torch._assert_async((exponents.to(scales.dtype) == scales).all(), INEXACT)
    except RuntimeError as error:
        raise UnsupportedError(INEXACT) from error
    return exponents
