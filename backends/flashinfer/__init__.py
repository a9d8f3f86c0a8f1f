"""Declares `flashinfer_fp4`. It has never run on its hardware: only against stand-ins for the kernels."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moe_dispatch import Format, QuantizedTensor, hookimpl
from moe_dispatch.backend import Backend, Call, Capabilities, Experts, Problem, Target, Tuning

from . import layout, native

ARCHITECTURES = ("sm100", "sm103", "sm107")  # flashinfer's own checks admit later ones, which have no kernels
NVFP4, MXFP4 = Format("e2m1", (1, 16), "e4m3"), Format("e2m1", (1, 32), "e8m0")
FEATURES = (
    "shared_experts",
    "interleaved",
    "split_gate_up",
    "strided_weights",
    "scaling_factor",
    "expert_map",
    "graph_capture",
    "static_scales",
    "expert_input_scales",
)
EITHER_FORMAT = Capabilities(
    architectures=ARCHITECTURES,
    untested=ARCHITECTURES,
    on_trial=ARCHITECTURES,
    dtypes=(torch.bfloat16,),
    formats=(NVFP4, MXFP4),
    features=(*FEATURES, "bias", "modified_activation"),
    needs=("clamps_only_inputs",),
    size_multiple=32,
    most_experts=native.MAX_EXPERTS,
    most_slots=native.MAX_SLOTS,
    own_layout=True,
    prepares_views=True,
    requires=("flashinfer",),
)


class FlashinferFp4(Backend):
    name = "flashinfer_fp4"
    priority = 80
    # The kernel adds biases and clamps before it applies nvfp4's global scales, with one limit for gate and up.
    capabilities = replace(
        EITHER_FORMAT, narrower={NVFP4: replace(EITHER_FORMAT, features=FEATURES, needs=("input_scales",))}
    )

    def is_compiled(self, target: Target) -> bool:
        return native.is_built(target.architecture)

    def compile(self, target: Target) -> None:
        native.build(target.architecture)

    def missing_tools(self, target: Target) -> str | None:
        return native.missing_tools()

    def prepare(self, weights: Experts) -> Any:
        from .layer import FlashinferLayer

        return FlashinferLayer(weights)

    def rearranged(self, prepared: Any) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
        return prepared.first, prepared.second

    def restore(self, matrices: QuantizedTensor) -> tuple[Tensor, Tensor]:
        return layout.restore(matrices)

    def run(self, prepared: Any, call: Call) -> None:
        prepared.run(call)

    def build(self, prepared: Any, problem: Problem) -> None:
        prepared.warm_up(problem)

    def tune(self, weights: Experts, tuning: Tuning) -> list[Path]:
        from .tactics import tune

        return tune(self.prepare(weights).run, tuning)

    def notes(self, problem: Problem) -> list[str]:
        return ["tactic: flashinfer's default, unless `moe-dispatch tune` or flashinfer.autotune() has found one"]


@hookimpl
def moe_dispatch_backends() -> list[Backend]:
    return [FlashinferFp4()]
