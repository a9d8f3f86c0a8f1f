"""A call on sm90: what the native library is told of it, and how it is cut up."""

import ctypes
import functools
import math
from ctypes import c_float, c_int, c_int64, c_uint32, c_void_p
from typing import Any

import torch
from torch import Tensor

from moe_dispatch import Activation, ExpertWeights, QuantizedTensor
from moe_dispatch.backend import Call, Problem, Projection
from moe_dispatch.ops.sizes import ACTIVATION_GROUP, cdiv, tokens_that_fit

from . import schedule
from .native import address, as_fp32, conformed, launch, num_sms

NUMBERS = {
    dtype: number
    for number, dtype in enumerate(
        (
            *(torch.bfloat16, torch.float16, torch.float32),
            *(torch.int32, torch.int64),
            *(torch.float8_e4m3fn, torch.float8_e8m0fnu),
        )
    )
}


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


# These mirror csrc/sm90/arguments.cuh.
class Matrices(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "data scales"),
        *_fields(c_int64, "expert_bytes scale_expert_bytes"),
        *_fields(c_uint32, "row_bytes scale_output_bytes scale_input_bytes"),
        *_fields(c_int, "scale_type scale_shift"),
        *_fields(c_void_p, "global_scales bias"),
    )


class ActivationForm(ctypes.Structure):
    _fields_ = _fields(c_float, "linear cubic limit_before limit_after up_limit up_offset gate_cap up_cap")


class NativeLayer(ctypes.Structure):
    _fields_ = (
        ("projections", Matrices * 3),
        ("activation", ActivationForm),
        *_fields(c_int, "routed_experts shared_experts hidden intermediate num_sms"),
    )


class Schedule(ctypes.Structure):
    _fields_ = _fields(c_int, "gemv block_m n_splits")


class NativeCall(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "hidden ids weights expert_map static_hidden_scale static_activated_scale out scratch"),
        *_fields(c_int, "type id_type weight_type map_type tokens k mapped_ids weight_on_input combine"),
        ("scaling_factor", c_float),
        ("schedule", Schedule),
    )


class HopperLayer:
    """The weights are read where they lie. Only scales and biases may be copied."""

    def __init__(self, weights: ExpertWeights, library: ctypes.CDLL, kind: str) -> None:
        gate, up, down = weights.projections()
        assert gate and isinstance(weights.activation, Activation)
        self.library, self.kind, self.tensors = library, kind, list[Tensor | None]()
        library.scratch_bytes.restype = c_int64
        held, hidden, intermediate = weights.w2.shape
        unlike = _scale_dtype(gate) != _scale_dtype(up)  # a tile reads both as one type
        matrices = (self._matrices(gate, unlike), self._matrices(up, unlike), self._matrices(down, False))
        sizes = (held - weights.shared, weights.shared, hidden, intermediate, num_sms(weights.device))
        self.layer = NativeLayer(matrices, _form(weights.activation), *sizes)
        self.static_scales = [_optional_fp32(projection.input_scale) for projection in (up, down)]

    def build(self, problem: Problem) -> None:
        """The library serves every batch size."""

    def run(self, call: Call) -> None:
        cut = schedule.of(call.problem, self.kind)
        if cut.gemv:
            self._run(call, cut)
            return
        # A last chunk stays grouped however short it is, since the other kernels don't quantize activations.
        for chunk in call.chunks(_max_tokens(call.problem, self.kind)):
            self._run(chunk, cut if chunk is call else schedule.grouped(chunk.problem, self.kind))

    def _run(self, call: Call, cut: schedule.Schedule) -> None:
        problem, expert_map = call.problem, call.expert_map
        # The kernels move 16 bytes at a time.
        hidden = call.hidden.clone() if call.hidden.data_ptr() % 16 else call.hidden
        out = torch.empty_like(call.out) if call.out.data_ptr() % 16 else call.out
        ids, weights = call.topk_ids, call.topk_weights
        weights = weights if weights.dtype in (torch.float32, torch.bfloat16, torch.float16) else weights.float()
        static = self.static_scales if "static_scales" in problem.features else (None, None)
        native = NativeCall(
            *map(address, (hidden, ids, weights, expert_map, *static, out, None)),
            NUMBERS[problem.dtype],
            NUMBERS[ids.dtype],
            NUMBERS[weights.dtype],
            0 if expert_map is None else NUMBERS[expert_map.dtype],
            problem.tokens,
            problem.k,
            0 if expert_map is None else len(expert_map),
            call.weight_on_input,
            call.combine,
            call.routed_scaling_factor,
            tuple(cut),
        )
        arguments = (ctypes.byref(self.layer), ctypes.byref(native))
        scratch = hidden.new_empty(self.library.scratch_bytes(*arguments), dtype=torch.uint8)
        native.scratch = scratch.data_ptr()
        launch(self.library.run, *arguments, device=hidden.device)
        if out is not call.out:
            call.out.copy_(out)

    def _matrices(self, projection: Projection, widen_scales: bool) -> Matrices:
        weight = projection.weight
        data = weight if isinstance(weight, Tensor) else weight.data
        bias = _optional_fp32(projection.bias)
        self.tensors += (data, bias)
        matrices = Matrices(data=address(data), bias=address(bias))
        matrices.expert_bytes, matrices.row_bytes, _ = _byte_strides(data)
        if isinstance(weight, QuantizedTensor):
            scales = SCALE_LAYOUTS[self.kind](as_fp32(weight.scales) if widen_scales else weight.scales)
            global_scales = _optional_fp32(weight.global_scales)
            self.tensors += (scales, global_scales)
            matrices.scales, matrices.global_scales = address(scales), address(global_scales)
            matrices.scale_expert_bytes, matrices.scale_output_bytes, matrices.scale_input_bytes = _byte_strides(scales)
            _, group = weight.format.block_of(*weight.shape[1:])
            matrices.scale_type = NUMBERS[scales.dtype]
            together = 2 if group == 16 else 1  # nvfp4's are read in pairs
            matrices.scale_shift = (together * group - 1).bit_length()
            matrices.scale_input_bytes *= together
        return matrices


@functools.lru_cache(maxsize=1024)
def _max_tokens(problem: Problem, kind: str) -> int:
    """A row of any kind takes at most 2 bytes a value, and 5 where fp32 is kept until its scale is known."""
    hidden = cdiv(problem.hidden, schedule.BLOCK_N) * schedule.BLOCK_N
    intermediate = cdiv(problem.intermediate, ACTIVATION_GROUP) * ACTIVATION_GROUP
    return tokens_that_fit(problem, 2 * hidden + (5 if kind == "w4a8" else 2) * intermediate + 24, 2 * hidden)


def _optional_fp32(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else as_fp32(tensor)


def _scale_dtype(projection: Projection) -> torch.dtype | None:
    return projection.weight.scales.dtype if isinstance(projection.weight, QuantizedTensor) else None


def _byte_strides(tensor: Tensor) -> list[int]:
    return [stride * tensor.itemsize for stride in tensor.stride()]


def _as_they_are(scales: Tensor) -> Tensor:
    return scales if scales.dtype == torch.float32 else as_fp32(scales)


def _by_group(scales: Tensor) -> Tensor:
    """Laid out as [experts, groups, outputs], so that a step's scales lie side by side."""
    by_group = scales.mT
    expert, group, output = _byte_strides(by_group)
    conforms = output == scales.itemsize and (by_group.data_ptr() | expert | group) % 16 == 0
    return conformed(by_group, conforms, "by group", _compact).mT


def _by_row(scales: Tensor) -> Tensor:
    """With each row's side by side, and at a multiple of 16 bytes, as TMA wants them."""
    expert, row, group = _byte_strides(scales)
    conforms = group == scales.itemsize and min(expert, row) > 0 and (scales.data_ptr() | expert | row) % 16 == 0
    return conformed(scales, conforms, "by row", _padded)


def _padded(source: Tensor) -> Tensor:
    *outer, groups = source.shape
    width = cdiv(groups * source.itemsize, 16) * 16 // source.itemsize
    return source.new_empty(*outer, width)[..., :groups].copy_(source)


def _compact(source: Tensor) -> Tensor:
    return source.new_empty(source.shape).copy_(source)


SCALE_LAYOUTS = {"fp8": _as_they_are, "w4a8": _by_group, "w4a16": _by_row}


def _form(activation: Activation) -> ActivationForm:
    # tanh(y) = 2 sigmoid(2y) - 1 turns gelu_tanh into a silu with a cubic term.
    linear = activation.alpha if activation.name == "silu" else math.sqrt(8 / math.pi)
    cubic = 0.0 if activation.name == "silu" else 0.044715 * linear
    limit = activation.limit or math.inf
    before, after = (math.inf, limit) if activation.clamp_after else (limit, math.inf)
    caps = (activation.gate_cap or 0.0, activation.up_cap or 0.0)
    return ActivationForm(linear, cubic, before, after, limit, activation.up_offset, *caps)
