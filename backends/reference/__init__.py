"""Declares the `torch` backend, which runs anywhere, and is what every other backend is compared with."""

import torch

from moe_dispatch import hookimpl
from moe_dispatch.backend import Backend, Call, Capabilities, Experts
from moe_dispatch.ops.reference import FEATURES, Rounding, run_layer

SCRATCH_BYTES = 1 << 30


class TorchBackend(Backend):
    name = "torch"
    priority = 0
    capabilities = Capabilities(
        architectures=None,
        dtypes=(torch.bfloat16, torch.float16, torch.float32),
        formats=None,
        activations=("silu", "gelu", "gelu_tanh", "relu2"),
        features=FEATURES,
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
