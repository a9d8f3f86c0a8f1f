"""Declares the `torch` backend, which runs anywhere, and is what every other backend is compared with."""

import functools

import torch

from moe_dispatch import hookimpl
from moe_dispatch.backend import Backend, Backward, Call, Capabilities, Experts
from moe_dispatch.ops.reference import FEATURES, Rounding, run_chunks
from moe_dispatch.ops.reference_backward import differentiate

from .int4 import TorchInt4


class TorchBackend(Backend):
    name = "torch"
    priority = 0
    capabilities = Capabilities(
        architectures=None,
        dtypes=(torch.bfloat16, torch.float16, torch.float32),
        formats=None,
        activations=("silu", "gelu", "gelu_tanh", "relu2"),
        features=FEATURES | {"backward"},
        prepares_views=True,
    )

    def run(self, prepared: Experts, call: Call) -> None:
        _keep_freed_memory()
        run_chunks(prepared, call, Rounding(self.activation_format(call.problem)))

    def backward(self, prepared: Experts, backward: Backward) -> dict[str, torch.Tensor]:
        return differentiate(prepared, backward, Rounding(self.activation_format(backward.call.problem)))


@functools.cache
def _keep_freed_memory() -> None:
    """Frees one large block, untouched. glibc then keeps up to twice that, and does not return it to the system.

    Otherwise each piece of expanded weights may be fresh pages, whose faults double a CPU's time.
    """
    torch.empty(30 << 20, dtype=torch.uint8, device="cpu")


@hookimpl
def moe_dispatch_backends() -> list[Backend]:
    return [TorchBackend(), TorchInt4()]
