"""The `torch` backend: it runs anywhere, and is what every other backend is compared with."""

import torch

from moe_dispatch import hookimpl
from moe_dispatch.backend import Backend, Call, Capabilities, Experts
from moe_dispatch.ops.reference import Rounding, run_layer

SCRATCH_BYTES = 1 << 30


class TorchBackend(Backend):
    name = "torch"
    priority = 0
    capabilities = Capabilities(
        architectures=None,
        dtypes=(torch.bfloat16, torch.float16, torch.float32),
        formats=None,
        activations=("silu", "gelu", "gelu_tanh", "relu2"),
        features=(  # all but graph_capture: it reads the ids on the host
            "bias",
            "shared_experts",
            "interleaved",
            "split_gate_up",
            "strided_weights",
            "ungated",
            "modified_activation",
            "callable_activation",
            "scaling_factor",
            "expert_map",
            "weight_on_input",
            "uncombined",
            "static_scales",
            "expert_input_scales",
            "zero_points",
        ),
        prepares_views=True,
    )

    def run(self, prepared: Experts, call: Call) -> None:
        problem = call.problem
        token_bytes = 4 * problem.slots_per_token * (problem.hidden + 2 * problem.intermediate)
        for chunk in call.chunks(max(1, SCRATCH_BYTES // token_bytes)):
            chunk.out.copy_(run_layer(prepared, chunk, Rounding(self.activation_format(problem))))


@hookimpl
def moe_dispatch_backends() -> list[Backend]:
    return [TorchBackend()]
