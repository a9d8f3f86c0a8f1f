"""Describes a layer and its calls to an sm90 library."""

import ctypes
import functools
import math

import torch
from torch import Tensor

from moe_dispatch import Activation
from moe_dispatch.backend import Call, Experts, Problem, Projection
from moe_dispatch.ops.sizes import ACTIVATION_GROUP, cdiv, tokens_that_fit

from . import native, schedule
from .native import DTYPES, FUNCTIONS, address, view


class HopperLayer:
    """Holds only where the tensors lie. The library reads their values on every call."""

    def __init__(self, weights: Experts, library: ctypes.CDLL, kernels: schedule.Kernels) -> None:
        gate, up, down = self.projections = weights.projections()  # kept, so that the addresses stay valid
        assert isinstance(weights.activation, Activation)
        self.library, self.kernels = library, kernels
        library.scratch_bytes.restype = ctypes.c_int64
        held, hidden, intermediate = weights.w2.shape
        sizes = (held - weights.shared, weights.shared, hidden, intermediate, native.num_sms(weights.device))
        projections = tuple(map(_projection, (gate or up, up, down)))
        input_scales = (view(up.input_scale), view(down.input_scale))
        self.layer = native.Layer(projections, input_scales, _activation(weights.activation), *sizes)

    def build(self, problem: Problem) -> None:
        """Does nothing, since the library serves every batch size."""

    def run(self, call: Call) -> None:
        plan = schedule.of(call.problem, self.kernels)
        if plan.gemv:
            self._run(call, plan)
            return
        # A last chunk stays grouped however short it is, since the GEMV kernels don't quantize activations.
        for chunk in call.chunks(_max_tokens(call.problem, self.kernels)):
            own = plan if chunk is call else schedule.grouped(chunk.problem, self.kernels)
            # `keeps` has answered for the whole call's tiles, and shorter ones may not.
            self._run(chunk, own if call.kept is None else own._replace(block_m=plan.block_m))

    def _run(self, call: Call, plan: schedule.Schedule) -> None:
        problem, expert_map = call.problem, call.expert_map
        # The kernels move 16 bytes at a time.
        hidden = call.hidden.clone() if call.hidden.data_ptr() % 16 else call.hidden
        out = torch.empty_like(call.out) if call.out.data_ptr() % 16 else call.out
        ids, weights = call.topk_ids, call.topk_weights
        weights = weights if weights.dtype in (torch.float32, torch.bfloat16, torch.float16) else weights.float()
        described = native.Call(
            *map(address, (hidden, ids, weights, expert_map, out, call.kept, None)),
            DTYPES[ids.dtype],
            DTYPES[weights.dtype],
            0 if expert_map is None else DTYPES[expert_map.dtype],
            problem.tokens,
            problem.k,
            0 if expert_map is None else len(expert_map),
            call.weight_on_input,
            call.combine,
            "static_scales" in problem.features,
            call.routed_scaling_factor,
            tuple(plan),
        )
        arguments = (ctypes.byref(self.layer), ctypes.byref(described))
        scratch = hidden.new_empty(self.library.scratch_bytes(*arguments), dtype=torch.uint8)
        described.scratch = scratch.data_ptr()
        native.launch(self.library.run, *arguments, device=hidden.device)
        if out is not call.out:
            call.out.copy_(out)


@functools.lru_cache(maxsize=1024)
def _max_tokens(problem: Problem, kernels: schedule.Kernels) -> int:
    """Returns the longest chunk whose scratch fits."""
    hidden = cdiv(problem.hidden, schedule.BLOCK_N) * schedule.BLOCK_N
    intermediate = cdiv(problem.intermediate, ACTIVATION_GROUP) * ACTIVATION_GROUP
    return tokens_that_fit(problem, 2 * hidden + kernels.activated_bytes * intermediate + 24, 2 * hidden)


def _projection(projection: Projection) -> native.Projection:
    weight, bias = projection.weight, view(projection.bias)
    if isinstance(weight, Tensor):
        return native.Projection(view(weight), bias=bias)
    _, outputs, inputs = weight.shape
    data, *exponents = weight.planes()
    if exponents:  # To the kernels, a byte of them is the scale of two weights.
        views = map(view, (data, *exponents, None, weight.scales))
        return native.Projection(*views, bias, outputs, inputs // 2, 1, 0)
    height, group = weight.format.block
    scales = weight.scales if height else weight.scales.expand(-1, outputs, -1)  # one for all is read as each row's
    views = map(view, (data, scales, weight.zero_points, weight.global_scales))
    shifts = ((size - 1).bit_length() for size in (group or inputs, height or 1))
    return native.Projection(*views, bias, *scales.shape[1:], *shifts)


def _activation(activation: Activation) -> native.Activation:
    # tanh(y) = 2 sigmoid(2y) - 1 turns gelu_tanh into a silu with a cubic term.
    linear = activation.alpha if activation.name == "silu" else math.sqrt(8 / math.pi)
    cubic = 0.0 if activation.name == "silu" else 0.044715 * linear
    limit = activation.limit or math.inf
    before, after = (math.inf, limit) if activation.clamp_after else (limit, math.inf)
    caps = (activation.gate_cap or 0.0, activation.up_cap or 0.0)
    kind = (FUNCTIONS[activation.name], activation.gated)
    return native.Activation(*kind, linear, cubic, before, after, limit, activation.up_offset, *caps)
