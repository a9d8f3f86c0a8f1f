"""The launches of a call on sm90, for fp8 and for int4 weights."""

import ctypes
import math
from collections.abc import Iterator
from ctypes import c_float, c_int, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from moe_dispatch import Activation, ExpertWeights, QuantizedTensor
from moe_dispatch.backend import Call, Problem, Projection

from ..common import steps
from ..common.kernels.rows import Rows
from ..common.kernels.sort import Sorted
from ..common.launch import Launch
from ..common.sizes import ACTIVATION_GROUP, blocks
from .layer import Layer, NativeLaunch, address, as_fp32, conformed

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


# These three mirror csrc/sm90/arguments.cuh.
class Matrices(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        *_fields(c_int64, "expert_bytes row_bytes"),
        ("scales", c_void_p),
        *_fields(c_int64, "scale_expert_bytes scale_output_bytes scale_step_bytes"),
        ("bias", c_void_p),
        *_fields(c_int, "scale_type scale_shift"),
    )


class ActivationForm(ctypes.Structure):
    _fields_ = _fields(c_float, "linear cubic limit_before limit_after up_limit up_offset gate_cap up_cap")


class Gemm(ctypes.Structure):
    _fields_ = (
        ("halves", Matrices * 2),
        *_fields(c_void_p, "inputs input_scales bounds slot_of_row tiles_taken out out_scales"),
        *_fields(c_int, "experts outputs width slots_per_token out_type"),
        ("activation", ActivationForm),
    )


class HopperLayer(Layer):
    """The weights are read where they lie. Only scales and biases may be copied."""

    def __init__(self, weights: ExpertWeights, library: ctypes.CDLL) -> None:
        gate, up, down = weights.projections()
        assert gate and weights.format and isinstance(weights.activation, Activation)
        self.library, self.tensors = library, list[Tensor | None]()
        self.gate_up, self.down = (self._matrices(gate), self._matrices(up)), (self._matrices(down),) * 2
        self.static_scales = (up.input_scale, down.input_scale)
        self.whole_row = weights.format.element == "int4"
        self.form = _form(weights.activation)

    def slot_bytes(self, problem: Problem) -> int:
        scales = 4 * (blocks(problem.hidden, ACTIVATION_GROUP) + blocks(problem.intermediate, ACTIVATION_GROUP))
        return 2 * problem.hidden + problem.intermediate * (5 if self.whole_row else 1) + scales + 8

    def chunk_launches(self, call: Call) -> Iterator[Launch | NativeLaunch]:
        problem, slots = call.problem, steps.slots_of(call)
        order = steps.new_order(slots, inverse=True, counters=True)
        count, static = len(order.slot_of_row), "static_scales" in problem.features
        first_scale, second_scale = self.static_scales if static else (None, None)

        tokens = steps.new_quantized(call.hidden, *call.hidden.shape, whole_row=self.whole_row)
        yield steps.sort_and_quantize(slots, order, call.hidden, tokens, whole_row=self.whole_row, static=first_scale)
        inputs = Rows(tokens.data, tokens.scales.new_empty((count, tokens.scales.shape[1])))
        yield steps.transpose_scales(tokens.scales, inputs.scales, order, slots)

        activated = steps.new_quantized(call.hidden, count, problem.intermediate, whole_row=self.whole_row)
        if self.whole_row:  # no tile sees a whole row, so quantizing takes a pass of its own
            exact = call.hidden.new_empty(activated.data.shape, dtype=torch.float32)
            yield self._gemm(False, problem, order, inputs, Rows(exact, None))
            yield steps.quantize_rows(exact, activated, order, whole_row=True, static=second_scale)
            del exact
        else:
            yield self._gemm(False, problem, order, inputs, activated)
        del tokens, inputs

        rows = call.hidden.new_empty((count, problem.hidden))
        yield self._gemm(True, problem, order, activated, Rows(rows, None))
        yield steps.finalize(rows, call.out, slots, order.row_of_slot, call.combine)

    def _gemm(self, is_down: bool, problem: Problem, order: Sorted, inputs: Rows, out: Rows) -> NativeLaunch:
        assert order.counters is not None
        tensors = (*inputs, order.bounds, order.slot_of_row, order.counters[int(is_down)], *out)
        sizes = (problem.experts + problem.shared, out.data.shape[1], inputs.data.shape[1], problem.slots_per_token)
        function, halves = (self.library.down, self.down) if is_down else (self.library.gate_up, self.gate_up)
        gemm = Gemm(halves, *map(address, tensors), *sizes, FLOATS.index(problem.dtype), self.form)
        return NativeLaunch(function, gemm, tensors)

    def _matrices(self, projection: Projection) -> Matrices:
        weight = projection.weight
        assert isinstance(weight, QuantizedTensor)
        scales = _group_scales(weight.scales) if weight.format.element == "int4" else _block_scales(weight.scales)
        bias = None if projection.bias is None else as_fp32(projection.bias)
        self.tensors += (weight.data, scales, bias)
        _, group = weight.format.block_of(*weight.shape[1:])
        expert_bytes, output_bytes, step_bytes = (stride * scales.itemsize for stride in scales.stride())
        return Matrices(
            data=address(weight.data),
            expert_bytes=weight.data.stride(0),
            row_bytes=weight.data.stride(1),
            scales=address(scales),
            scale_expert_bytes=expert_bytes,
            scale_output_bytes=output_bytes,
            scale_step_bytes=step_bytes,
            bias=address(bias),
            scale_type=FLOATS.index(scales.dtype),
            scale_shift=(blocks(group, ACTIVATION_GROUP) - 1).bit_length(),
        )


def _block_scales(scales: Tensor) -> Tensor:
    return scales if scales.dtype == torch.float32 else as_fp32(scales)


def _group_scales(scales: Tensor) -> Tensor:
    """Laid out as [experts, groups, outputs], so that a step's scales lie side by side."""
    by_group = scales.mT
    expert, group, output = by_group.stride()
    conforms = output == 1 and (by_group.data_ptr() | (expert | group) * scales.itemsize) % 16 == 0
    return conformed(by_group, conforms, "by group", lambda source: source.new_empty(source.shape).copy_(source)).mT


def _form(activation: Activation) -> ActivationForm:
    # tanh(y) = 2 sigmoid(2y) - 1 turns gelu_tanh into a silu with a cubic term.
    linear = activation.alpha if activation.name == "silu" else math.sqrt(8 / math.pi)
    cubic = 0.0 if activation.name == "silu" else 0.044715 * linear
    limit = activation.limit or math.inf
    before, after = (math.inf, limit) if activation.clamp_after else (limit, math.inf)
    caps = (activation.gate_cap or 0.0, activation.up_cap or 0.0)
    return ActivationForm(linear, cubic, before, after, limit, activation.up_offset, *caps)
