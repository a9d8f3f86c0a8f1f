"""A stand-in for the sm90 libraries, which computes a layer from nothing but the structs that it is given.

It also asserts the alignment that the kernels' copies rely on.
"""

import ctypes
import math
from types import SimpleNamespace

import torch

from moe_dispatch import Format
from moe_dispatch_backends.cutlass import hopper

SCRATCH_BYTES = 1000
TYPES = {number: dtype for dtype, number in hopper.NUMBERS.items()}
ROUNDINGS = {"fp8": Format("e4m3", (1, 128)), "w4a8": Format("e4m3", (1, None))}


def at(address, dtype, *shape, byte_strides=None):
    """The host memory at an address, as a tensor."""
    dense = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    strides = [stride // dtype.itemsize for stride in byte_strides] if byte_strides else dense
    count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    flat = torch.frombuffer((ctypes.c_byte * (count * dtype.itemsize)).from_address(address), dtype=dtype)
    return flat.as_strided(shape, strides)


def library(kind):
    return SimpleNamespace(
        scratch_bytes=lambda layer, call: SCRATCH_BYTES, run=lambda layer, call: run(kind, layer._obj, call._obj)
    )


def run(kind, layer, call):
    assert call.hidden % 16 == call.out % 16 == call.scratch % 16 == 0
    at(call.scratch, torch.uint8, SCRATCH_BYTES).fill_(0xFF)
    dtype, (gate, up, down) = TYPES[call.type], layer.projections

    def rounded(rows, static):
        if kind == "w4a8" and static:
            return Format("e4m3", (None, None)).round(rows, at(static, torch.float32, 1))
        quantizes = kind in ROUNDINGS and not call.schedule.gemv
        return ROUNDINGS[kind].round(rows) if quantizes else rows.to(dtype).float()

    def project(rows, matrices, expert, outputs):
        bias = at(matrices.bias + 4 * expert * outputs, torch.float32, outputs) if matrices.bias else 0
        return rows @ weights_of(kind, dtype, matrices, expert, outputs, rows.shape[1]).T + bias

    experts, on_input, on_output = slots_of(layer, call)
    hidden = rounded(at(call.hidden, dtype, call.tokens, layer.hidden).float(), call.static_hidden_scale)
    terms = torch.zeros(*experts.shape, layer.hidden)
    for expert in experts[experts >= 0].unique().tolist():
        token, _ = slots = (experts == expert).nonzero(as_tuple=True)
        inputs = hidden[token] * on_input[slots][:, None]
        halves = (project(inputs, half, expert, layer.intermediate) for half in (gate, up))
        activated = rounded(activate(layer.activation, *halves), call.static_activated_scale)
        terms[slots] = project(activated, down, expert, layer.hidden).to(dtype) * on_output[slots][:, None]
    result = terms.sum(1) if call.combine else terms
    at(call.out, dtype, *result.shape).copy_(result)


def slots_of(layer, call):
    """Of each slot: its expert or -1, and the factors on its input and output."""
    ids = at(call.ids, TYPES[call.id_type], call.tokens, call.k).long()
    if call.expert_map:
        known = (ids >= 0) & (ids < call.mapped_ids)
        ids = at(call.expert_map, TYPES[call.map_type], call.mapped_ids)[ids * known].where(known, -1)
    routed = ids.where((ids >= 0) & (ids < layer.routed_experts), -1)
    shared = layer.routed_experts + torch.arange(layer.shared_experts).expand(call.tokens, -1)
    assert TYPES[call.weight_type] in (torch.float32, torch.bfloat16, torch.float16)
    weights = at(call.weights, TYPES[call.weight_type], call.tokens, call.k).float()
    ones, unweighted = torch.ones_like(weights), torch.ones(shared.shape)
    on_input, on_output = (weights, ones) if call.weight_on_input else (ones, weights)
    parts = ((routed, shared), (on_input, unweighted), (on_output * call.scaling_factor, unweighted))
    return [torch.cat(part, 1) for part in parts]


def weights_of(kind, dtype, matrices, expert, outputs, inputs):
    """One expert's matrix in fp32."""
    start = matrices.data + expert * matrices.expert_bytes
    assert start % 16 == matrices.row_bytes % 16 == 0
    if kind == "w16a16":
        return at(start, dtype, outputs, inputs, byte_strides=(matrices.row_bytes, 2)).float()

    scale_type, group = TYPES[matrices.scale_type], 1 << matrices.scale_shift
    if kind == "fp8":
        format, storage, items = Format("e4m3", (128, 128)), torch.float8_e4m3fn, inputs
    else:
        format, storage, items = (
            {
                torch.float8_e4m3fn: Format("e2m1", (1, group // 2), "e4m3"),  # read in pairs
                torch.float8_e8m0fnu: Format("e2m1", (1, group), "e8m0"),
            }.get(scale_type, Format("int4", (1, group))),
            torch.uint8,
            inputs // 2,
        )
    first = matrices.scales + expert * matrices.scale_expert_bytes
    strides = (matrices.scale_output_bytes, scale_type.itemsize if kind == "w4a16" else matrices.scale_input_bytes)
    check_scales(kind, matrices, first)
    scales = at(first, scale_type, *format.grid_of(outputs, inputs), byte_strides=strides)
    whole = at(matrices.global_scales + 4 * expert, torch.float32, 1) if matrices.global_scales else 1
    values = format.decode(at(start, storage, outputs, items, byte_strides=(matrices.row_bytes, 1)), scales)
    return (values.to(dtype).float() if kind == "w4a16" else values) * whole


def check_scales(kind, matrices, first):
    scale_type = TYPES[matrices.scale_type]
    if kind == "fp8":
        assert scale_type == torch.float32
    elif kind == "w4a8":  # a group's are copied 16 bytes at a time
        assert first % 16 == matrices.scale_input_bytes % 16 == 0
        assert matrices.scale_output_bytes == scale_type.itemsize
    else:  # TMA copies them, and the kernels read nvfp4's in pairs
        assert scale_type in (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e8m0fnu)
        assert matrices.scale_input_bytes == (1 if scale_type == torch.float8_e8m0fnu else 2)
        assert first % 16 == matrices.scale_output_bytes % 16 == 0 < matrices.scale_output_bytes


def activate(form, gate, up):
    def cap(x, limit):
        return limit * torch.tanh(x / limit) if limit else x

    gate = gate.clamp(max=form.limit_before)
    opened = cap(gate, form.gate_cap) * torch.sigmoid(gate * (form.linear + form.cubic * gate**2))
    up = cap(up.clamp(-form.up_limit, form.up_limit), form.up_cap)
    return opened.clamp(max=form.limit_after) * (up + form.up_offset)
