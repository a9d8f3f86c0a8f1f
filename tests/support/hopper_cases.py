"""Layers in each format that the sm90 libraries take, and the ways that their scales may lie in memory."""

from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from moe_dispatch import ExpertWeights, Format
from moe_dispatch.quant.tensor import quantize
from moe_dispatch.testing.cases import DEVICE, Case, make_topk


class Kind(NamedTuple):
    library: str
    quant: str | None
    dtype: torch.dtype = torch.bfloat16
    format: Format | None = None  # in place of the quant's own

    @property
    def backend(self):
        return f"cutlass_{self.library}"


KINDS = {
    "bf16": Kind("w16a16", None),
    "fp16": Kind("w16a16", None, torch.float16),
    "fp8": Kind("fp8", "fp8"),
    "fp8_fp16": Kind("fp8", "fp8", torch.float16),
    "w4a8": Kind("w4a8", "w4a8"),
    "w4a8_fp16": Kind("w4a8", "w4a8", torch.float16),
    **{f"int4_g{group}": Kind("w4a16", "w4a16", format=Format("int4", (1, group))) for group in (32, 64, 128)},
    "nvfp4": Kind("w4a16", "nvfp4"),
    "mxfp4": Kind("w4a16", "mxfp4"),
}


def kinds(*names):
    return pytest.mark.parametrize("kind", [KINDS[name] for name in names], ids=names)


every_kind = kinds(*KINDS)
each_decoder = kinds("bf16", "fp8", "w4a8", "int4_g64", "nvfp4", "mxfp4")
each_kind_of_scale = kinds("fp8", "w4a8", "int4_g32", "int4_g64", "int4_g128", "nvfp4", "mxfp4")


def uneven(*shape):
    """Normal values whose size differs by matrix, by block, by row and by 32 columns, and so do their scales."""

    def factors(height, width):
        *stack, rows, columns = shape
        grid = torch.empty(*stack, -(-rows // height), -(-columns // width), device=DEVICE).uniform_(-1, 0.5).exp2()
        return grid.repeat_interleave(height, -2).repeat_interleave(width, -1)[..., :rows, :columns]

    return torch.randn(shape, device=DEVICE) * factors(*shape[-2:]) * factors(128, 128) * factors(1, 32)


def layer(kind, tokens, hidden, intermediate, *, experts=4, k=2, shared=0, bias=False, **options):
    """A case whose weights are stored in the kind's format. They are drawn on the device, so wide ones are quick."""
    held = experts + shared
    w13, w2 = (
        (uneven(held, rows, columns) * 2 * columns**-0.5).to(kind.dtype)
        for rows, columns in ((2 * intermediate, hidden), (hidden, intermediate))
    )
    biases = {"bias13": uneven(held, 2 * intermediate) / 2, "bias2": uneven(held, hidden) / 4} if bias else {}
    form = {name: options.pop(name) for name in ("activation", "interleaved") if name in options}
    if kind.format:
        w13, w2 = quantize(w13, kind.format), quantize(w2, kind.format)
    weights = ExpertWeights(w13, w2, shared=shared, **biases, **form)
    weights = weights.quantize(kind.quant) if kind.quant else weights
    return Case(uneven(tokens, hidden).to(kind.dtype), weights, *make_topk(tokens, experts, k), kind.quant, options)


def moved(scales, start=0, row_gap=0, row_stride=None, expert_gap=0, transposed=False):
    """The same values at other strides, counted in items. What lies between them is NaN in every type."""
    experts, rows, columns = scales.shape
    row_stride = row_stride or columns + row_gap
    inner, expert_stride = (1, rows) if transposed else (row_stride, 1), rows * row_stride + expert_gap
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32}[scales.itemsize]
    room = torch.full((start + experts * expert_stride,), -1, dtype=bits, device=scales.device)
    return room.as_strided(scales.shape, (expert_stride, *inner), start).copy_(scales.view(bits)).view(scales.dtype)


# Of gate, up and down.
SCALE_LAYOUTS = {
    "late start": [{"start": 1}, {"start": 2}, {"start": 3}],
    "odd row gap": [{"row_gap": 1}] * 3,
    "even row gap": [{"row_gap": 2}] * 3,
    "word row gap": [{"row_gap": 4}] * 3,
    "expert gap": [{"expert_gap": 1}, {"expert_gap": 2}, {"expert_gap": 4}],
    "transposed": [{"transposed": True}] * 3,
    "gate unlike up": [{"row_stride": 48}, {"row_stride": 32}, {"row_stride": 64}],  # aligned, so read in place
}


def with_scales(case, change, settings):
    """The case with `change(scales, setting)` as the scales of gate, up and down."""
    gate, up, down = (
        replace(projection.weight, scales=change(projection.weight.scales, setting))
        for projection, setting in zip(case.weights.projections(), settings, strict=True)
    )
    return case.but(weights=ExpertWeights((gate, up), down))


def with_scale_layout(case, name):
    return with_scales(case, lambda scales, layout: moved(scales, **layout), SCALE_LAYOUTS[name])


def with_scale_dtypes(case, dtypes):
    return with_scales(case, torch.Tensor.to, dtypes)
