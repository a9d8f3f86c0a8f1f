"""Launches a call on sm100, around CUTLASS's own grouped GEMM. It is compiled, not run on hardware."""

import bisect
import ctypes
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_dispatch import Activation, QuantizedTensor
from moe_dispatch.backend import Call, Experts, Problem, Target
from moe_dispatch.ops import steps
from moe_dispatch.ops.kernels.rows import Rows
from moe_dispatch.ops.kernels.sort import SortedRouting
from moe_dispatch.ops.launch import Launch, compile_all
from moe_dispatch.ops.sizes import tokens_that_fit

from . import native

# For CUTLASS's tensor maps, and each expert's sizes, pointers and layouts. The launcher checks that it is enough.
WORKSPACE_BYTES, WORKSPACE_BYTES_PER_EXPERT = 1 << 20, 256
TILE_LIMITS = (32, 192)  # the most rows of the average expert, for each TileShape but the last


class NativeLaunch(NamedTuple):
    function: Any
    gemm: native.GroupedGemm
    tensors: tuple[Tensor, ...]  # what `gemm` points to, kept alive until it is launched

    def start(self, target: Target) -> None:
        native.launch(self.function, ctypes.byref(self.gemm), device=self.tensors[0].device)


class BlackwellLayer:
    def __init__(self, weights: Experts, library: ctypes.CDLL) -> None:
        w13, w2 = weights.w13, weights.w2
        assert isinstance(w13, QuantizedTensor) and isinstance(w2, QuantizedTensor)
        assert isinstance(weights.activation, Activation)
        self.library, self.form = library, steps.form_of(weights.activation)
        self.w13, self.w2 = w13, w2

    def run(self, call: Call) -> None:
        for step in self._launches(call):
            step.start(call.problem.target)

    def build(self, problem: Problem) -> None:
        compile_all(self._launches, problem)

    def _launches(self, call: Call) -> Iterator[Launch | NativeLaunch]:
        hidden, intermediate = call.problem.hidden, call.problem.intermediate
        # The whole call picks the tile, so that the trial reaches each one even where its batch goes in chunks.
        tile = bisect.bisect_left(TILE_LIMITS, round(call.problem.rows_per_expert))
        for chunk in call.chunks(tokens_that_fit(call.problem, 4 * hidden + 10 * intermediate, 2 * hidden)):
            yield from self._chunk_launches(chunk, tile)

    def _chunk_launches(self, call: Call, tile: int) -> Iterator[Launch | NativeLaunch]:
        problem, slots = call.problem, steps.slots_of(call)
        routing = steps.new_routing(slots, inverse=True)
        count = len(routing.slot_of_row)

        tokens = steps.new_quantized(call.hidden, *call.hidden.shape)
        yield steps.sort_and_quantize(slots, routing, call.hidden, tokens)
        inputs = steps.new_quantized(call.hidden, count, problem.hidden)
        for source, expanded in zip(tokens, inputs, strict=True):
            yield steps.permute_rows(source, expanded, routing, problem.slots_per_token)

        gate_up = call.hidden.new_empty((count, 2 * problem.intermediate), dtype=torch.float32)
        yield _gemm(self.library.gate_up, self.w13, tile, routing, inputs, gate_up)
        activated = steps.new_quantized(call.hidden, count, problem.intermediate)
        yield steps.quantize_activated(gate_up, activated, routing, self.form)

        rows = call.hidden.new_empty((count, problem.hidden))
        yield _gemm(self.library.down, self.w2, tile, routing, activated, rows)
        yield steps.finalize(rows, call.out, slots, routing.row_of_slot, call.combine)


def _gemm(
    function: Any, weights: QuantizedTensor, tile: int, routing: SortedRouting, inputs: Rows, out: Tensor
) -> NativeLaunch:
    experts, outputs, width = weights.shape
    workspace = out.new_empty(WORKSPACE_BYTES + experts * WORKSPACE_BYTES_PER_EXPERT, dtype=torch.uint8)
    tensors = (weights.data, weights.scales.float().contiguous(), *inputs, routing.expert_offsets, out, workspace)
    sizes = (len(workspace), experts, outputs, width, native.num_sms(out.device), tile)
    return NativeLaunch(function, native.GroupedGemm(*map(native.address, tensors), *sizes), tensors)
