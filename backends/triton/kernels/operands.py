"""Weights as kernels take them, and how they are read."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...common.kernels.rows import within


class Strided(NamedTuple):
    """A tensor of [experts, rows] or [experts, rows, columns]."""

    start: tl.tensor
    EXPERT: tl.constexpr
    ROW: tl.constexpr
    COLUMN: tl.constexpr


class Matrices(NamedTuple):
    """One projection of every expert: N outputs by K inputs."""

    data: Strided  # floats, e4m3, or the bytes of e4m3 on a GPU without that type
    scales: Strided | None
    bias: Strided | None
    N: tl.constexpr
    K: tl.constexpr
    SCALE_N: tl.constexpr  # the block that shares a scale
    SCALE_K: tl.constexpr


@triton.jit
def load_weights(
    w: Matrices,
    expert: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    BLOCK_N: tl.constexpr,
    columns: tl.tensor,
    live: tl.tensor,
) -> tl.tensor:
    """The tile of BLOCK_N rows and `columns` (0, 1, ...) that starts at (n, k), with zeros past the edges."""
    corner = w.data.start + _wide(expert) * w.data.EXPERT + _wide(n) * w.data.ROW + _wide(k) * w.data.COLUMN
    offsets = _wide(tl.arange(0, BLOCK_N))[:, None] * w.data.ROW + _wide(columns)[None, :] * w.data.COLUMN
    mask = within(n, BLOCK_N, w.N)[:, None] & within(k, columns.shape[0], w.K)[None, :] & live
    return tl.load(corner + offsets, mask=mask, other=0.0)


@triton.jit
def decode(tile: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Stored weights as `dtype`, exactly, before their scales."""
    if tile.dtype == tl.uint8:
        bits = tile.to(tl.uint16)
        # Moved into fp16's fields, an e4m3 number reads 256 times too small, subnormals included.
        half = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True)
        return tl.where((bits & 0x7F) == 0x7F, float("nan"), half * 256).to(dtype)
    else:
        return tile.to(dtype)


@triton.jit
def load_scales(
    w: Matrices, expert: tl.tensor, n: tl.tensor, k: tl.tensor, BLOCK_N: tl.constexpr, live: tl.tensor
) -> tl.tensor:
    """The scales of rows n to n + BLOCK_N at columns k, which is a scalar or a row.

    Where one block covers all these rows, the result has the shape of k; otherwise BLOCK_N rows of that.
    """
    assert w.scales is not None
    start = w.scales.start + _wide(expert) * w.scales.EXPERT + tl.minimum(k, w.K - 1) // w.SCALE_K * w.scales.COLUMN
    if w.SCALE_N % BLOCK_N == 0 or w.SCALE_N >= w.N:
        rows = n
    else:
        rows = tl.minimum(n + tl.arange(0, BLOCK_N), w.N - 1)[:, None]
    return tl.load(start + rows // w.SCALE_N * w.scales.ROW, mask=live, other=0.0).to(tl.float32)


@triton.jit
def load_bias(w: Matrices, expert: tl.tensor, n: tl.tensor, BLOCK_N: tl.constexpr, live: tl.tensor) -> tl.tensor:
    assert w.bias is not None
    pointers = w.bias.start + _wide(expert) * w.bias.EXPERT + (n + tl.arange(0, BLOCK_N)) * w.bias.ROW
    return tl.load(pointers, mask=within(n, BLOCK_N, w.N) & live, other=0.0).to(tl.float32)


@triton.jit
def _wide(index: tl.tensor) -> tl.tensor:
    return tl.cast(index, tl.int64)
