"""Layers in each format that the sm90 libraries take, and the ways that their scales may lie in memory."""

from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from moe_dispatch import ExpertWeights, Format, QuantizedTensor
from moe_dispatch.quant.tensor import quantize
from moe_dispatch.testing.cases import DEVICE, Case, make_topk, same_bits
from moe_dispatch.testing.suite.checks import check_accepted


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


def with_scale_dtypes(case, dtypes, aligned=False):
    def convert(scales, dtype):
        return moved(scales.to(dtype), row_stride=16 if aligned else None)

    return with_scales(case, convert, dtypes)


def with_small_tensors(kind, tokens, dtype, aligned):
    """Returns a case with every small tensor that the kind reads, and those tensors by name.

    They have this dtype where the format allows it, and none is contiguous.
    """
    case = layer(kind, tokens, 448, 320, experts=3, bias=True, interleaved=kind.quant != "fp8")
    old, tensors = case.weights, {}

    def spaced(name, tensor):
        tensors[name] = torch.stack([tensor, tensor * torch.nan], -1)[..., 0]
        return tensors[name]

    def held(name, matrices):
        if not isinstance(matrices, QuantizedTensor):
            return matrices
        scales = matrices.scales if kind.library == "w4a16" else matrices.scales.to(dtype)
        tensors[f"{name} scales"] = scales = moved(scales, **{"row_stride": 32} if aligned else {"start": 1})
        whole = matrices.global_scales
        return replace(matrices, scales=scales, global_scales=whole if whole is None else spaced(name, whole))

    w13 = old.w13
    if kind.quant == "fp8":  # as a pair, since a block of 128 rows would span gate and up
        w13 = [quantize(uneven(3, 320, 448).to(kind.dtype) / 10, old.w2.format) for _ in range(2)]
    w13 = tuple(map(held, ("gate", "up"), w13)) if isinstance(w13, list | tuple) else held("w13", w13)
    biases = {name: spaced(name, getattr(old, name).to(dtype)) for name in ("bias13", "bias2")}
    weights = ExpertWeights(w13, held("w2", old.w2), interleaved=old.interleaved, **biases)
    if kind.quant == "w4a8":
        static = torch.tensor([8 / 448, 16 / 448], dtype=dtype, device=DEVICE)
        weights.input_scales = tensors["hidden scale"], tensors["activated scale"] = static[0], static[1:]
    return case.but(weights=weights), tensors


def write_uncounted(tensor):
    """Changes every value in a way that torch's version counter misses."""
    if tensor.itemsize == 1:
        tensor.data.view(torch.uint8).sub_(1)
    else:
        tensor.data.mul_(0.75)


def check_uncounted_writes(case, tensors, backend, replay=None):
    """Asserts that a call follows a write to each tensor, and so does `replay`, which returns a result."""
    before = check_accepted(case, backend)
    for name, tensor in tensors.items():
        write_uncounted(tensor)
        replayed = replay and replay()
        after = check_accepted(case, backend)
        assert not same_bits(after, before), name
        assert replay is None or same_bits(replayed, after), name
        before = after
