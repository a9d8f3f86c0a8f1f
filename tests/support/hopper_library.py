"""A stand-in for the sm90 libraries, which computes a layer from nothing but the structs that it is given."""

import ctypes
import math
from types import SimpleNamespace

import torch

from moe_dispatch import Format
from moe_dispatch_backends.cutlass import native

SCRATCH_BYTES = 1000
TYPES = {number: dtype for dtype, number in native.DTYPES.items()}
FORMATS = {number: kind for kind, number in native.FORMATS.items()}
ROUNDINGS = {"fp8": Format("e4m3", (1, 128)), "w4a8": Format("e4m3", (1, None))}


def at(address, dtype, *shape, byte_strides=None):
    """The host memory at an address, as a tensor."""
    dense = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    strides = [stride // dtype.itemsize for stride in byte_strides] if byte_strides else dense
    count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    flat = torch.frombuffer((ctypes.c_byte * (count * dtype.itemsize)).from_address(address), dtype=dtype)
    return flat.as_strided(shape, strides)


def of_expert(view, expert, *shape):
    strides = (view.row_bytes, view.column_bytes)[: len(shape)]
    return at(view.data + expert * view.expert_bytes, TYPES[view.type], *shape, byte_strides=strides)


def library(kind):
    return SimpleNamespace(
        scratch_bytes=lambda layer, call: SCRATCH_BYTES, run=lambda layer, call: run(kind, layer._obj, call._obj)
    )


def run(kind, layer, call):
    assert call.hidden % 16 == call.out % 16 == call.scratch % 16 == 0
    at(call.scratch, torch.uint8, SCRATCH_BYTES).fill_(0xFF)
    dtype, (gate, up, down) = TYPES[call.type], layer.projections

    def rounded(rows, static):
        if kind == "w4a8" and call.static_scales:
            return Format("e4m3", (None, None)).round(rows, of_expert(static, 0, 1))
        quantizes = kind in ROUNDINGS and not call.schedule.gemv
        return ROUNDINGS[kind].round(rows) if quantizes else rows.to(dtype).float()

    def project(rows, projection, expert, outputs):
        bias = of_expert(projection.bias, expert, outputs) if projection.bias.data else 0
        return rows @ weights_of(kind, FORMATS[layer.format], projection, expert, outputs, rows.shape[1]).T + bias

    experts, on_input, on_output = slots_of(layer, call)
    hidden = rounded(at(call.hidden, dtype, call.tokens, layer.hidden).float(), layer.input_scales[0])
    terms = torch.zeros(*experts.shape, layer.hidden)
    for expert in experts[experts >= 0].unique().tolist():
        token, _ = slots = (experts == expert).nonzero(as_tuple=True)
        inputs = hidden[token] * on_input[slots][:, None]
        halves = (project(inputs, half, expert, layer.intermediate) for half in (gate, up))
        activated = rounded(activate(layer.activation, *halves), layer.input_scales[1])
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


def weights_of(kind, format, projection, expert, outputs, inputs):
    """Returns one expert's matrix in fp32."""
    view = projection.weights
    assert view.data % 16 == view.expert_bytes % 16 == view.row_bytes % 16 == 0  # TMA needs it
    data = of_expert(view, expert, outputs, inputs // (2 if TYPES[view.type] == torch.uint8 else 1))
    if format is None:
        return data.float()

    element, scale = format
    format = Format(element, (128 if element == "e4m3" else 1, 1 << projection.scale_shift), scale)
    assert (projection.scale_rows, projection.scale_columns) == format.grid_of(outputs, inputs)
    values = format.decode(data, of_expert(projection.scales, expert, *format.grid_of(outputs, inputs)))
    whole = of_expert(projection.global_scales, expert, 1) if projection.global_scales.data else 1
    return (values.bfloat16().float() if kind == "w4a16" else values) * whole


def activate(form, gate, up):
    def cap(x, limit):
        return limit * torch.tanh(x / limit) if limit else x

    gate = gate.clamp(max=form.limit_before)
    opened = cap(gate, form.gate_cap) * torch.sigmoid(gate * (form.linear + form.cubic * gate**2))
    up = cap(up.clamp(-form.up_limit, form.up_limit), form.up_cap)
    return opened.clamp(max=form.limit_after) * (up + form.up_offset)
