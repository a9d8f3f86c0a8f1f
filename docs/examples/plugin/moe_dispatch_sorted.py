"""A backend for the CPU: it sorts the tokens by expert, and multiplies each expert's run of rows."""

from itertools import pairwise

import torch
from torch import Tensor

from moe_dispatch import ExpertWeights, Format, hookimpl, ops
from moe_dispatch.backend import Backend, Call, Capabilities, Problem, Projection


class Sorted(Backend):
    name = "sorted"
    priority = 10  # above `torch`, which has 0
    capabilities = Capabilities(
        architectures=["cpu"],
        dtypes=[torch.bfloat16, torch.float32],
        formats=[None, Format("int8", (1, None))],  # floats, and int8 with a scale per row
        activations=["silu", "gelu_tanh"],
        features=["bias", "shared_experts", "expert_map", "scaling_factor", "split_gate_up", "strided_weights"],
    )

    def activation_format(self, problem: Problem) -> None:
        """Activations stay unquantized, even where quant="int8" allows less."""

    def run(self, prepared: ExpertWeights, call: Call) -> None:
        gate, up, down = prepared.projections()
        alignment = ops.align(call.topk_ids, call.problem.experts, shared=prepared.shared, expert_map=call.expert_map)
        rows = ops.expand(call.hidden, alignment)
        for expert, (start, end) in enumerate(pairwise(alignment.offsets.tolist())):
            if start < end:
                x = rows[start:end].float()
                x = prepared.activate(project(gate, expert, x), project(up, expert, x))
                rows[start:end] = project(down, expert, x)
        factor = call.routed_scaling_factor
        call.out.copy_(ops.finalize(rows, alignment, call.topk_weights, routed_scaling_factor=factor))


def project(projection: Projection, expert: int, x: Tensor) -> Tensor:
    """Your kernel goes here."""
    weight = projection.weight
    if isinstance(weight, Tensor):
        product = x @ weight[expert].float().T
    else:
        product = x @ weight.data[expert].float().T * weight.scales[expert].T
    return product if projection.bias is None else product + projection.bias[expert]


@hookimpl
def moe_dispatch_backends() -> list[Backend]:
    return [Sorted()]
