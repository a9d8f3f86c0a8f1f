"""Converts each writer's tensors to this library's packing. No weight is decoded or rounded."""

import math

import torch
from torch import Tensor

from ..base.errors import FLOAT_DTYPES, UnsupportedError, summary
from ..quant.elements import ELEMENTS, pack_nibbles, unpack_nibbles
from ..quant.formats import SCALE_DTYPES, Format
from .tensors import Stored

Parts = dict[str, Tensor]
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
BYTES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
ROWS_AT_ONCE = 64  # This keeps temporaries small beside even one expert.
SCALES_AT_ONCE = 1 << 16  # Each piece that is checked waits for the GPU.
SCALE_SUFFIXES = ("weight_scale", "weight_scale_inv", "scale_inv", "scale", "qscale_weight", "scales")


def fp8(stored: Stored, format: Format) -> Parts:
    data = stored.take("weight", E4M3, dims=2)
    suffix = stored.first("weight_scale_inv" if format.block[1] else "weight_scale", *SCALE_SUFFIXES)
    scales = stored.take(suffix, *FLOAT_DTYPES, E8M0, torch.uint8)
    if scales.dtype == torch.uint8:
        scales = scales.view(E8M0)
    if scales.dtype == E8M0 or format.block[1] is not None:
        scales = scales.float()
    return {"data": data, "scales": _scales(stored, suffix, scales, format, data)}


def int8(stored: Stored, format: Format) -> Parts:
    if "weight_packed" in stored:  # Each value is then stored plus 128.
        return _with_float_scales(stored, format, (_trimmed_words(stored, format) ^ 0x80).view(torch.int8))
    return _with_float_scales(stored, format, stored.take("weight", torch.int8, dims=2))


def int4_in_words(stored: Stored, format: Format, *, is_symmetric: bool = True) -> Parts:
    parts = _with_float_scales(stored, format, _trimmed_words(stored, format))
    if is_symmetric:
        return parts
    rows, groups = parts["scales"].shape
    words = _shaped(stored, "weight_zero_point", torch.int32, (-(-rows // 8), groups))
    return parts | {"zero_points": _signed_nibbles(words.mT).mT[:rows]}


def int4_in_bytes(stored: Stored, format: Format) -> Parts:
    """Reads what compressed-tensors writes beside quantized activations: one value a byte."""
    values = stored.take("weight", torch.int8, dims=2)
    if values.shape[1] % 2 or values.min() < -8 or values.max() > 7:
        raise stored.wrong("weight", "must hold an even number of columns of 4-bit values, as the config says")
    data = values.new_empty(len(values), values.shape[1] // 2, dtype=torch.uint8)
    for target, rows in zip(data.split(ROWS_AT_ONCE), values.view(torch.uint8).split(ROWS_AT_ONCE), strict=True):
        target.copy_(pack_nibbles(rows & 15) ^ 0x88)
    return _with_float_scales(stored, format, data)


def twos_complement_int4(stored: Stored, format: Format) -> Parts:
    data = stored.take("weight", torch.int8, torch.uint8, dims=2).view(torch.uint8) ^ 0x88
    return _with_float_scales(stored, format, data, stored.first("weight_scale_inv", *SCALE_SUFFIXES))


def gptq(stored: Stored, format: Format, *, is_v1: bool, is_symmetric: bool) -> Parts:
    per_item = ELEMENTS[format.element].per_item
    data = _bytes_of(stored.take("qweight", torch.int32, dims=2).mT)
    if "g_idx" in stored:
        columns = per_item * data.shape[1]
        groups = stored.take("g_idx", torch.int32, torch.int64)
        if not torch.equal(groups.long(), torch.arange(columns, device=groups.device) // (format.block[1] or columns)):
            raise stored.wrong("g_idx", "is out of order: act-order (desc_act) can't be loaded", UnsupportedError)
    scales, zeros = _grids_by_group(stored, format, data)
    if format.element == "int4":
        stored_zeros = _signed_nibbles(zeros).mT
        zero_points = (stored_zeros + 9) % 16 - 8 if is_v1 else stored_zeros  # v1 stores each less one, and wraps.
    else:
        data, stored_zeros = (data ^ 0x80).view(torch.int8), (_bytes_of(zeros) ^ 0x80).view(torch.int8).mT
        zero_points = stored_zeros + is_v1
    if is_symmetric:  # Writers store the centre with or without v1's offset, whichever version the config names.
        if stored_zeros.any() and (stored_zeros != -1).any():
            raise stored.wrong("qzeros", "is off centre, but the config says sym")
        zero_points = torch.zeros_like(zero_points)
    return {"data": data, "scales": scales, "zero_points": zero_points}


def awq(stored: Stored, format: Format) -> Parts:
    """Reads AWQ, which packs along the outputs, so that each of our bytes takes the nibbles of two rows."""
    stored_bytes = _bytes_of(stored.take("qweight", torch.int32, dims=2))
    if len(stored_bytes) % 2:
        raise stored.wrong("qweight", f"must have an even number of rows, got {len(stored_bytes)}", UnsupportedError)
    data = stored_bytes.new_empty(len(stored_bytes) // 2, 2 * stored_bytes.shape[1])
    for target, rows in zip(data.split(ROWS_AT_ONCE), stored_bytes.split(2 * ROWS_AT_ONCE), strict=True):
        even, odd = rows[::2], rows[1::2]
        target.copy_(_awq_order(torch.stack([even & 15 | odd << 4, even >> 4 | odd & 0xF0], -1).flatten(1)))
    data = data.mT
    scales, zeros = _grids_by_group(stored, format, data)
    return {"data": data, "scales": scales, "zero_points": _awq_order(_signed_nibbles(zeros)).mT}


def nvfp4(stored: Stored, format: Format, *, divides: bool = False) -> Parts:
    """Reads ModelOpt's form, or compressed-tensors', which divides by its global scale."""
    global_scale = scalar(stored, "weight_global_scale" if divides else "weight_scale_2")
    data = stored.take("weight_packed" if divides else "weight", *BYTES, dims=2).view(torch.uint8)
    scales = _scales(stored, "weight_scale", stored.take("weight_scale", E4M3), format, data)
    if global_scale == 0 and scales.view(torch.uint8).any() and (data & 0x77).any():
        raise stored.wrong("weight_scale_2", "must be a finite scale above 0 for weights that are not all 0, got 0")
    return {"data": data, "scales": scales, "global_scales": global_scale}


def mxfp4(stored: Stored, format: Format) -> Parts:
    if "blocks" in stored:
        data = stored.take("blocks", torch.uint8, dims=3).flatten(1)
    else:
        data = stored.take(stored.first("weight", "weight_packed"), *BYTES, dims=2).view(torch.uint8)
    suffix = "scales" if "blocks" in stored else stored.first(*SCALE_SUFFIXES)
    scales = stored.take(suffix, torch.uint8, E8M0, *FLOAT_DTYPES)
    if scales.dtype in FLOAT_DTYPES and not torch.equal(scales.to(E8M0).float(), scales.float()):
        raise stored.wrong(suffix, "must hold powers of two for mxfp4")
    scales = scales.view(E8M0) if scales.dtype == torch.uint8 else scales.to(E8M0)
    return {"data": data, "scales": _scales(stored, suffix, scales, format, data)}


def plain(stored: Stored, format: Format) -> Parts:
    """Reads our own form, which is a `QuantizedTensor`'s."""
    element = ELEMENTS[format.element]
    data = stored.take("weight_packed", element.storage, dims=2)
    if not element.is_whole_row(data.shape[1]):
        raise stored.wrong("weight_packed", f"has rows of {data.shape[1]} bytes, which no row of {format} has")
    scales = _scales(stored, "weight_scale", stored.take("weight_scale", *SCALE_DTYPES[format.scale]), format, data)
    parts = {"data": data, "scales": scales}
    if "weight_zero_point" in stored:
        parts["zero_points"] = _shaped(stored, "weight_zero_point", torch.int8, (len(scales), scales.shape[1]))
    return parts | ({"global_scales": scalar(stored, "weight_scale_2")} if format.has_global_scale else {})


def scalar(stored: Stored, suffix: str) -> Tensor:
    """Returns a scale of a whole matrix as an fp32 multiplier. compressed-tensors' global scales are divisors."""
    value = stored.take(suffix, *FLOAT_DTYPES)
    if value.numel() != 1:
        raise stored.wrong(suffix, f"must hold one value, got {summary(value)}")
    multiplier = value.float().reshape(()) ** (-1 if suffix.endswith("global_scale") else 1)
    if not 0 <= multiplier.item() < math.inf or value.isinf():
        raise stored.wrong(suffix, f"must be a finite scale above 0, got {value.item()}")
    return multiplier


def _with_float_scales(stored: Stored, format: Format, data: Tensor, suffix: str = "weight_scale") -> Parts:
    return {"data": data, "scales": _scales(stored, suffix, stored.take(suffix, *FLOAT_DTYPES), format, data)}


def _scales(stored: Stored, suffix: str, scales: Tensor, format: Format, data: Tensor) -> Tensor:
    """Checks scales against the grid of the config's block, since shapes alone can't tell where blocks end."""
    shape = (len(data), ELEMENTS[format.element].columns_of(data.shape[1]))
    grid = format.grid_of(*shape)
    is_flattened = scales.dim() < 2 and grid == (scales.numel(), 1)
    is_padded = scales.shape == (grid[0], 1, grid[1], 1)  # as ModelOpt leaves its blocks
    if scales.shape != grid and not (is_flattened or is_padded):
        raise stored.wrong(suffix, f"must be {list(grid)} for {list(shape)} of {format}, got {list(scales.shape)}")
    scales = scales.reshape(grid)
    if not all(rows.float().isfinite().all() for rows in scales.split(-(-SCALES_AT_ONCE // grid[1]))):
        raise stored.wrong(suffix, "holds a scale that is not finite")
    return scales


def _shaped(stored: Stored, suffix: str, dtype: torch.dtype, shape: tuple[int, int]) -> Tensor:
    if (tensor := stored.take(suffix, dtype)).shape != shape:
        raise stored.wrong(suffix, f"must be {list(shape)}, got {list(tensor.shape)}")
    return tensor


def _trimmed_words(stored: Stored, format: Format) -> Tensor:
    """Returns the bytes of `weight_packed`, less those that pad a row to whole words."""
    data = _bytes_of(stored.take("weight_packed", torch.int32, dims=2))
    if "weight_shape" not in stored:
        return data
    per_item = ELEMENTS[format.element].per_item
    shape = stored.take("weight_shape", torch.int32, torch.int64, dims=1).tolist()
    if shape[:-1] != [len(data)] or shape[1] % per_item or not 0 <= data.shape[1] - shape[1] // per_item < 4:
        raise stored.wrong("weight_shape", f"is {shape}, which is not what {list(data.shape)} bytes of {format} hold")
    return data[:, : shape[1] // per_item]


def _grids_by_group(stored: Stored, format: Format, data: Tensor) -> tuple[Tensor, Tensor]:
    """Returns GPTQ's or AWQ's scales as [rows, groups], and the zero points, still packed as [groups, words]."""
    scales = _scales(stored, "scales", stored.take("scales", *FLOAT_DTYPES, dims=2).mT, format, data)
    per_word = 4 * ELEMENTS[format.element].per_item
    if len(data) % per_word:
        raise stored.wrong("qweight", f"must have a multiple of {per_word} outputs, got {len(data)}")
    return scales, _shaped(stored, "qzeros", torch.int32, (scales.shape[1], len(data) // per_word))


def _bytes_of(words: Tensor) -> Tensor:
    """Returns the rows as bytes. It flattens first, since that view needs a last stride of 1 even for one item."""
    return words.contiguous().flatten().view(torch.uint8).view(len(words), -1)


def _signed_nibbles(words: Tensor) -> Tensor:
    """Returns the eight nibbles of each word along a row, lowest first, each less 8."""
    return unpack_nibbles(_bytes_of(words)) - 8


def _awq_order(columns: Tensor) -> Tensor:
    """Undoes the order 0, 2, 4, 6, 1, 3, 5, 7 within each eight."""
    return columns.reshape(len(columns), -1, 2, 4).mT.flatten(1)
