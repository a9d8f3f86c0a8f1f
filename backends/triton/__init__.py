"""Declares the `triton` backend. Triton itself is imported at the first launch."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moe_dispatch import Format, hookimpl
from moe_dispatch.backend import (
    Backend,
    Backward,
    Bound,
    Call,
    Capabilities,
    Experts,
    Problem,
    RoutingRule,
    Target,
    Tuning,
)
from moe_dispatch.ops.compiler import MIN_TRITON, can_compile
from moe_dispatch.ops.sizes import ACTIVATION_GROUP

from . import plan, tiles
from .hardware import SHARED_MEMORY


class TritonBackend(Backend):
    name = "triton"
    priority = 50
    caveat = "compiled, not run on hardware"
    capabilities = Capabilities(
        architectures=tuple(SHARED_MEMORY),
        untested=tuple(name for name in SHARED_MEMORY if name != "sm90"),
        dtypes=(torch.bfloat16, torch.float16, torch.float32),
        formats=None,
        activations=("silu", "gelu", "gelu_tanh", "relu2"),
        features=(  # all but callable_activation
            "bias",
            "shared_experts",
            "interleaved",
            "split_gate_up",
            "strided_weights",
            "ungated",
            "modified_activation",
            "scaling_factor",
            "expert_map",
            "weight_on_input",
            "uncombined",
            "graph_capture",
            "static_scales",  # It does better without them.
            "expert_input_scales",
            "zero_points",
            "lora",
            "backward",
        ),
        requires=("triton",),
        scorings=("softmax", "sigmoid", "sqrtsoftplus"),
        most_routed_experts=1024,
        prepares_views=True,
    )

    def prepare(self, weights: Experts) -> Any:
        from .layer import TritonLayer

        return TritonLayer(weights)

    def run(self, prepared: Any, call: Call) -> None:
        prepared.run(call)

    def bind(self, prepared: Any, call: Call) -> Bound:
        bound: Bound = prepared.bind(call)
        return bound

    def keeps(self, problem: Problem) -> bool:
        return not plan.is_tiny(problem)

    def backward(self, prepared: Any, backward: Backward) -> dict[str, Tensor]:
        from .backward import BackwardPass

        return BackwardPass(prepared, backward).run()

    def build(self, prepared: Any, problem: Problem) -> None:
        prepared.build(problem)

    def is_compiled(self, target: Target) -> bool:
        return can_compile(target)

    def missing_tools(self, target: Target) -> str:
        return "needs Triton {}.{} or later on {}".format(*MIN_TRITON[target.architecture], target.architecture)

    def activation_format(self, problem: Problem) -> Format | None:
        if problem.format and tiles.multiplies_quantized(problem) and not plan.is_tiny(problem):
            return Format(problem.format.element, (1, ACTIVATION_GROUP))
        return None

    def notes(self, problem: Problem) -> list[str]:
        return plan.describe(problem)

    def tune(self, weights: Experts, tuning: Tuning) -> list[Path]:
        from .tuner import tune

        return tune(weights, tuning)

    def route(self, logits: Tensor, bias: Tensor | None, rule: RoutingRule) -> tuple[Tensor, Tensor]:
        from .routing import route

        return route(logits, bias, rule)


@hookimpl
def moe_dispatch_backends() -> list[Backend]:
    return [TritonBackend()]
