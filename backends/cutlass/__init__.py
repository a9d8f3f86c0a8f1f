"""The declarations of the CUTLASS backends. The native code is loaded when weights are."""

from dataclasses import replace
from typing import Any

import torch

from moe_dispatch import ExpertWeights, Format, hookimpl
from moe_dispatch.backend import Backend, Call, Capabilities, Problem, Target, target_of

from . import schedule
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
    most_experts=4096,  # the sort counts in shared memory
)
FP8_BLOCKS = (Format("e4m3", (128, 128)),)
INT4_GROUPS = tuple(Format("int4", (1, group)) for group in (32, 64, 128))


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
        library = self.libraries[target_of(weights.device).architecture]
        if library.architecture == "sm100":
            from .blackwell import BlackwellLayer

            return BlackwellLayer(weights, library.load())
        from .hopper import HopperLayer

        return HopperLayer(weights, library.load(), library.name)

    def run(self, prepared: Any, call: Call) -> None:
        prepared.run(call)

    def build(self, prepared: Any, problem: Problem) -> None:
        prepared.build(problem)

    def activation_format(self, problem: Problem) -> Format | None:
        cut = self._schedule(problem)
        return None if cut and cut.gemv else problem.activation_format

    def notes(self, problem: Problem) -> list[str]:
        return [f"kernels: {cut}"] if (cut := self._schedule(problem)) else []

    def _schedule(self, problem: Problem) -> schedule.Schedule | None:
        library = self.libraries[problem.target.architecture]
        return schedule.of(problem, library.name) if library.architecture == "sm90" else None


class CutlassFp8(CutlassBackend):
    name = "cutlass_fp8"
    capabilities = replace(
        ON_HOPPER,
        architectures=("sm90", "sm100"),
        untested=("sm100",),
        on_trial=("sm100",),
        formats=FP8_BLOCKS,
        size_multiple=16,
        requires=("triton",),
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


class CutlassW4a16(CutlassBackend):
    name = "cutlass_w4a16"
    priority = 65  # below cutlass_w4a8, whose weights it takes too
    capabilities = replace(
        ON_HOPPER,
        formats=(*INT4_GROUPS, Format("e2m1", (1, 16), "e4m3"), Format("e2m1", (1, 32), "e8m0")),
        dtypes=(torch.bfloat16,),
        features=(*ON_HOPPER.features, "expert_input_scales"),  # it leaves activations unquantized
        size_multiple=64,
        narrower=dict.fromkeys(INT4_GROUPS, replace(ON_HOPPER, formats=INT4_GROUPS, needs=("bf16_scales",))),
    )

    def activation_format(self, problem: Problem) -> None:
        return None


class CutlassW16a16(CutlassBackend):
    name = "cutlass_w16a16"
    capabilities = replace(ON_HOPPER, size_multiple=8)


@hookimpl
def moe_dispatch_backends() -> list[Backend]:
    return [
        CutlassFp8(Library("fp8", "sm90", seconds=40), Library("fp8", "sm100", seconds=150)),
        CutlassW4a8(Library("w4a8", "sm90", seconds=45)),
        CutlassW4a16(Library("w4a16", "sm90", seconds=45)),
        CutlassW16a16(Library("w16a16", "sm90", seconds=30)),
    ]
