"""Makes one layer's calls into flashinfer."""

from dataclasses import replace
from typing import Any, cast

import flashinfer
import torch
from flashinfer.fused_moe import trtllm_fp4_block_scale_routed_moe
from flashinfer.tllm_enums import RoutingMethodType, SfLayout
from torch import Tensor

from moe_dispatch import Activation, QuantizedTensor, UnsupportedError
from moe_dispatch.backend import Call, Experts, Problem, config_dir
from moe_dispatch.ops.launch import sample_call

from . import layout, operands, tactics
from .native import MAX_EXPERTS

MAX_TOKENS = 1 << 15  # flashinfer has no bound of its own, and is reported to crash near 300,000
MAX_VALUES = 1 << 30  # in a GEMM's result, so that padding it can't overflow a 32-bit index
ALIGNMENT = 32  # bytes: the widest vector that a kernel loads
SCALARS = ("output1_scale_scalar", "output1_scale_gate_scalar", "output2_scale_scalar")
UNUSED = ("routing_bias", "n_group", "topk_group", "routed_scaling_factor")


class FlashinferLayer:
    """Holds the matrices in the kernels' layout. Biases and scalars are small, and are arranged for each call."""

    def __init__(self, weights: Experts) -> None:
        gate, up, down = weights.projections()
        assert gate is not None and weights.format is not None
        (_, hidden, intermediate), multiple = weights.w2.shape, layout.HIDDEN_MULTIPLE[weights.format.scale]
        self.width, self.intermediate = layout.padded(hidden, multiple), layout.padded(intermediate)
        halves = [{"gate": gate, "up": up}[name] for name in layout.HALVES]
        self.first = layout.arrange([cast(QuantizedTensor, half.weight) for half in halves], self.width)
        self.second = layout.arrange([cast(QuantizedTensor, down.weight)], self.intermediate)
        self.projections, self.activation = (gate, up, down), cast(Activation, weights.activation)
        self.halves, self.is_nvfp4 = halves, weights.format.has_global_scale
        self.arguments = {
            **dict.fromkeys(UNUSED + SCALARS),
            "gemm1_weights": self.first[0],
            "gemm1_weights_scale": self.first[1].view(torch.float8_e4m3fn),  # e8m0 bytes too go under this type
            "gemm2_weights": self.second[0],
            "gemm2_weights_scale": self.second[1].view(torch.float8_e4m3fn),
            "intermediate_size": self.intermediate,
            "valid_hidden_size": None if self.width == hidden else hidden,
            "local_expert_offset": 0,
            "local_num_experts": len(self.first[0]),
            "routing_method_type": RoutingMethodType.Renormalize.value,  # given weights are used as they are
            "hidden_states_scale_layout": SfLayout.layout_linear,
            "nvfp4_4over6": None,  # or environment variables would choose the rounding
        }

    def run(self, call: Call) -> None:
        values_per_token = call.problem.slots_per_token * max(self.width, 2 * self.intermediate)
        try:
            tactics.load(call.problem.target, config_dir())
            for chunk in call.chunks(max(1, min(MAX_TOKENS, MAX_VALUES // values_per_token))):
                self._launch(chunk)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # it loads and downloads kernels as it goes, and raises many kinds
            raise UnsupportedError(f"flashinfer failed on {call.problem}: {type(error).__name__}: {error}") from error

    def warm_up(self, problem: Problem) -> None:
        """Makes a first call, in which flashinfer loads its modules."""
        call = sample_call(replace(problem, tokens=1, k=1, all_experts=None))
        tensors = {name: value for name, value in vars(call).items() if isinstance(value, Tensor)}
        zeros: Any = {name: torch.zeros_like(meta, device=self.first[0].device) for name, meta in tensors.items()}
        self.run(replace(call, **zeros))

    def _launch(self, call: Call) -> None:
        problem = call.problem
        encode_scale, scalars = operands.nvfp4_scalars(*self.projections) if self.is_nvfp4 else (None, {})
        data, scales = self._quantize(call.hidden, encode_scale)
        out = torch.empty_like(call.out) if call.out.data_ptr() % ALIGNMENT else call.out
        # Counting the experts held elsewhere keeps K within E, and has the tuner time a true share of the rows.
        everywhere = min(MAX_EXPERTS, max(problem.experts, problem.all_experts or 0) + problem.shared)
        trtllm_fp4_block_scale_routed_moe(
            topk_ids=operands.distinct_slots(call),
            hidden_states=data,
            # The tuner's cache is keyed by shape: a flat scale would miss it, and silently run a default tactic.
            hidden_states_scale=scales.view(torch.float8_e4m3fn).view(problem.tokens, -1),
            num_experts=everywhere,
            top_k=problem.slots_per_token,
            output=out.detach(),
            gemm1_bias=layout.arrange_bias(*(half.bias for half in self.halves)),
            gemm2_bias=layout.arrange_bias(self.projections[2].bias),
            **operands.activation_constants(self.activation, self.first[0]),
            **self.arguments | scalars,
        )
        if out is not call.out:
            call.out.copy_(out)

    def _quantize(self, hidden: Tensor, encode_scale: Tensor | None) -> Any:
        if hidden.shape[1] != self.width:
            hidden = torch.nn.functional.pad(hidden, (0, self.width - hidden.shape[1]))
        elif hidden.data_ptr() % ALIGNMENT:
            hidden = hidden.clone()
        hidden = hidden.detach().view(-1).view(-1, self.width)  # a lone row may have stride 1, which means transposed
        if encode_scale is None:
            data, scales = flashinfer.mxfp8_quantize(hidden, is_sf_swizzled_layout=False)
            return data.view(torch.float8_e4m3fn), scales
        return flashinfer.fp4_quantize(hidden, encode_scale, is_sf_swizzled_layout=False, nvfp4_4over6=None)
