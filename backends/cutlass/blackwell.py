"""The launches of a call on sm100, around CUTLASS's own grouped GEMM. Compiled, not run on hardware."""

import ctypes
from collections.abc import Iterator
from ctypes import c_int, c_int64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_dispatch import Activation, ExpertWeights, QuantizedTensor
from moe_dispatch.backend import Call, Problem, Target
from moe_dispatch.ops import steps
from moe_dispatch.ops.kernels.rows import Rows
from moe_dispatch.ops.kernels.sort import SortedRouting
from moe_dispatch.ops.launch import Launch, compile_all
from moe_dispatch.ops.sizes import tokens_that_fit

from .native import address, as_fp32, launch, num_sms

# For CUTLASS's tensor maps, and each expert's sizes, pointers and layouts. The launcher checks that it is enough.
WORKSPACE_BYTES, WORKSPACE_BYTES_PER_EXPERT = 1 << 20, 256


class Gemm(ctypes.Structure):
    """Mirrors the struct in csrc/fp8_sm100.cu."""

    _fields_ = (
        *((name, c_void_p) for name in ("weights", "weight_scales", "inputs", "input_scales", "expert_offsets", "out")),
        ("workspace", c_void_p),
        ("workspace_bytes", c_int64),
        *((name, c_int) for name in ("experts", "outputs", "width", "rows_per_expert")),
    )


class NativeLaunch(NamedTuple):
    function: Any
    gemm: Gemm
    tensors: tuple[Tensor, ...]  # what `gemm` points to, kept alive until it is launched

    def start(self, target: Target) -> None:
        device = self.tensors[0].device
        launch(self.function, ctypes.byref(self.gemm), num_sms(device), device=device)


class BlackwellLayer:
    def __init__(self, weights: ExpertWeights, library: ctypes.CDLL) -> None:
        w13, w2 = weights.w13, weights.w2
        assert isinstance(w13, QuantizedTensor) and isinstance(w2, QuantizedTensor)
        assert isinstance(weights.activation, Activation)
        self.library, self.form = library, steps.form_of(weights.activation)
        self.w13, self.w2 = (w13.data, as_fp32(w13.scales)), (w2.data, as_fp32(w2.scales))

    def run(self, call: Call) -> None:
        for step in self._launches(call):
            step.start(call.problem.target)

    def build(self, problem: Problem) -> None:
        compile_all(self._launches, problem)

    def _launches(self, call: Call) -> Iterator[Launch | NativeLaunch]:
        hidden, intermediate = call.problem.hidden, call.problem.intermediate
        for chunk in call.chunks(tokens_that_fit(call.problem, 4 * hidden + 10 * intermediate, 2 * hidden)):
            yield from self._chunk_launches(chunk)

    def _chunk_launches(self, call: Call) -> Iterator[Launch | NativeLaunch]:
        problem, slots = call.problem, steps.slots_of(call)
        order = steps.new_routing(slots, inverse=True)
        count = len(order.slot_of_row)

        tokens = steps.new_quantized(call.hidden, *call.hidden.shape)
        yield steps.sort_and_quantize(slots, order, call.hidden, tokens)
        inputs = steps.new_quantized(call.hidden, count, problem.hidden)
        for source, expanded in zip(tokens, inputs, strict=True):
            yield steps.permute_rows(source, expanded, order, problem.slots_per_token)

        gate_up = call.hidden.new_empty((count, 2 * problem.intermediate), dtype=torch.float32)
        yield _gemm(self.library.gate_up, self.w13, problem, order, inputs, gate_up)
        activated = steps.new_quantized(call.hidden, count, problem.intermediate)
        yield steps.quantize_activated(gate_up, activated, order, self.form)

        rows = call.hidden.new_empty((count, problem.hidden))
        yield _gemm(self.library.down, self.w2, problem, order, activated, rows)
        yield steps.finalize(rows, call.out, slots, order.row_of_slot, call.combine)


def _gemm(
    function: Any, weights: tuple[Tensor, Tensor], problem: Problem, order: SortedRouting, inputs: Rows, out: Tensor
) -> NativeLaunch:
    experts, outputs, width = weights[0].shape
    workspace = out.new_empty(WORKSPACE_BYTES + experts * WORKSPACE_BYTES_PER_EXPERT, dtype=torch.uint8)
    tensors = (*weights, *inputs, order.expert_offsets, out, workspace)
    sizes = (len(workspace), experts, outputs, width, round(problem.rows_per_expert))
    return NativeLaunch(function, Gemm(*map(address, tensors), *sizes), tensors)
