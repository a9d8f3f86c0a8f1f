"""The declarations of `cutlass_fp8` and `cutlass_w4a8`. Triton and the native code are loaded when weights are."""

from dataclasses import replace
from typing import Any

import torch

from moe_dispatch import ExpertWeights, Format, hookimpl
from moe_dispatch.backend import Backend, Call, Capabilities, Problem, Target, target_of

from .builder import Library

ON_HOPPER = Capabilities(
    architectures=("sm90",),
    dtypes=(torch.bfloat16, torch.float16),
    activations=("silu", "gelu_tanh"),
    features=(
        "bias",
        "shared_experts",
        "interleaved",
        "split_gate_up",
        "strided_weights",
        "modified_activation",
        "scaling_factor",
        "expert_map",
        "weight_on_input",
        "uncombined",
        "graph_capture",
        "static_scales",
    ),
    needs=("aligned_rows", "unmixed_blocks"),
    requires=("triton",),
)
FP8_BLOCKS = (Format("e4m3", (128, 128)),)


def layer_class(architecture: str) -> Any:
    """Hopper's kernel reads activation scales transposed within each expert's rows; Blackwell's, as they are."""
    from .blackwell import BlackwellLayer
    from .hopper import HopperLayer

    return {"sm90": HopperLayer, "sm100": BlackwellLayer}[architecture]


class CutlassBackend(Backend):
    priority = 70
    caveat = "compiled, not run on hardware"

    def __init__(self, *libraries: Library) -> None:
        self.libraries = {library.architecture: library for library in libraries}

    def is_compiled(self, target: Target) -> bool:
        return self.libraries[target.architecture].is_built()

    def compile(self, target: Target) -> None:
        self.libraries[target.architecture].build()

    def missing_tools(self, target: Target) -> str | None:
        return self.libraries[target.architecture].missing_tools()

    def prepare(self, weights: ExpertWeights) -> Any:
        architecture = target_of(weights.device).architecture
        return layer_class(architecture)(weights, self.libraries[architecture].load())

    def run(self, prepared: Any, call: Call) -> None:
        prepared.run(call)

    def build(self, prepared: Any, problem: Problem) -> None:
        prepared.build(problem)


class CutlassFp8(CutlassBackend):
    name = "cutlass_fp8"
    capabilities = replace(
        ON_HOPPER,
        architectures=("sm90", "sm100"),
        untested=("sm100",),
        on_trial=("sm100",),
        formats=FP8_BLOCKS,
        size_multiple=16,
        narrower={
            "sm100": replace(
                ON_HOPPER,
                formats=FP8_BLOCKS,
                dtypes=(torch.bfloat16,),
                features=(
                    "shared_experts",
                    "modified_activation",
                    "scaling_factor",
                    "expert_map",
                    "uncombined",
                    "graph_capture",
                ),
                size_multiple=128,
            )
        },
    )


class CutlassW4a8(CutlassBackend):
    name = "cutlass_w4a8"
    capabilities = replace(
        ON_HOPPER,
        formats=tuple(Format("int4", (1, group)) for group in (128, 256, 512, 1024, None)),
        size_multiple=32,
        needs=(*ON_HOPPER.needs, "quantized_activations"),
    )


@hookimpl
def moe_dispatch_backends() -> list[Backend]:
    return [
        CutlassFp8(Library("fp8", "sm90", seconds=40), Library("fp8", "sm100", seconds=150)),
        CutlassW4a8(Library("w4a8", "sm90", seconds=45)),
    ]
