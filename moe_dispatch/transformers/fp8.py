"""Reads the tensors of transformers' `FP8Experts`, which holds e4m3 or, for DeepSeek-V4, mxfp4."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..base.errors import UnsupportedError, dtype_name
from ..quant.formats import Format
from ..quant.schemes import MXFP4
from ..quant.tensor import QuantizedTensor

INEXACT = "the scales of fp4 experts must be powers of two, but this model has others"


def matrices(
    module: Any, tensors: Mapping[str, Tensor], first: str, dtype: torch.dtype
) -> tuple[QuantizedTensor | tuple[QuantizedTensor, QuantizedTensor], QuantizedTensor]:
    """Returns w13 and w2. Scales of a dtype that no kernel reads are converted, on their device."""
    w13, w2 = tensors[first], tensors["down_proj"]
    scales13, scales2 = tensors[f"{first}_scale_inv"], tensors["down_proj_scale_inv"]
    if w2.dtype in (torch.int8, torch.uint8):
        return (
            QuantizedTensor(w13.view(torch.uint8), _as_exponents(scales13), MXFP4, dtype=dtype),
            QuantizedTensor(w2.view(torch.uint8), _as_exponents(scales2), MXFP4, dtype=dtype),
        )
    if w2.dtype != torch.float8_e4m3fn:
        raise UnsupportedError(
            f"the experts of this FP8 model are {dtype_name(w2.dtype)}, as after a cast of the whole model; "
            "load it again, and give the dtype to from_pretrained"
        )

    format, width = Format("e4m3", module.block_size or (None, None)), w2.shape[2]
    scales13 = _as_grid(scales13, w13, format)
    down = QuantizedTensor(w2, _as_grid(scales2, w2, format), format, dtype=dtype)
    if not _has_scales_by_half(module, format, width, scales13.shape[1]):
        return QuantizedTensor(w13, scales13, format, dtype=dtype), down
    gate, up = (
        QuantizedTensor(half, scales, format, dtype=dtype)
        for half, scales in zip(w13.chunk(2, 1), scales13.chunk(2, 1), strict=True)
    )
    return (gate, up), down


def _has_scales_by_half(module: Any, format: Format, width: int, scale_rows: int) -> bool:
    """Tells whether gate and up were quantized apart and then stacked, where that differs from one grid over both."""
    height, _ = format.block
    if height is None:
        return module.has_gate and scale_rows == 2
    if width != module.intermediate_dim and any(width % (size or 1) for size in format.block):
        raise UnsupportedError(
            f"this rank's I={width} of {module.intermediate_dim} cuts the scale blocks of {module.block_size}; "
            "use fewer tensor-parallel ranks, or expert parallelism"
        )
    if not module.has_gate or width % height == 0:
        return False
    apart, together = 2 * -(-width // height), -(-2 * width // height)
    if apart == together:
        raise UnsupportedError(
            f"I={width} is no multiple of the block {module.block_size}, and the scales' shape doesn't tell whether "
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
