"""Declares the CUTLASS backends. The native code is loaded when weights are."""

from dataclasses import replace
from typing import Any

import torch

from moe_dispatch import Format, hookimpl
from moe_dispatch.backend import Backend, Call, Capabilities, Experts, Problem, Target, target_of

from . import schedule
from .builder import Library
from .schedule import Kernels

FEATURES = ("shared_experts", "modified_activation", "scaling_factor", "expert_map", "uncombined", "graph_capture")
HOPPER_FEATURES = ("bias", "interleaved", "split_gate_up", "strided_weights", "weight_on_input", "static_scales")
ON_HOPPER = Capabilities(
    architectures=("sm90",),
    dtypes=(torch.bfloat16, torch.float16),
    activations=("silu", "gelu_tanh"),
    features=(*FEATURES, *HOPPER_FEATURES),
    needs=("aligned_rows", "unmixed_blocks"),
    prepares_views=True,
    most_experts=4096,  # the sort counts in shared memory
)
FP8_BLOCKS = (Format("e4m3", (128, 128)),)
ON_BLACKWELL = replace(ON_HOPPER, formats=FP8_BLOCKS, dtypes=(torch.bfloat16,), features=FEATURES, size_multiple=128)
INT4_GROUPS = tuple(Format("int4", (1, group)) for group in (32, 64, 128))


class CutlassBackend(Backend):
    priority = 70
    caveat = "compiled, not run on hardware"
    kernels: Kernels  # on sm90

    def __init__(self, *libraries: Library) -> None:
        self.libraries = {library.architecture: library for library in libraries}

    def is_compiled(self, target: Target) -> bool:
        return self.libraries[target.architecture].is_built()

    def compile(self, target: Target) -> None:
        self.libraries[target.architecture].build()

    def missing_tools(self, target: Target) -> str | None:
        return self.libraries[target.architecture].missing_tools()

    def prepare(self, weights: Experts) -> Any:
        library = self.libraries[target_of(weights.device).architecture]
        if library.architecture == "sm100":
            from .blackwell import BlackwellLayer

            return BlackwellLayer(weights, library.load())
        from .hopper import HopperLayer

        return HopperLayer(weights, library.load(), self.kernels)

    def run(self, prepared: Any, call: Call) -> None:
        prepared.run(call)

    def build(self, prepared: Any, problem: Problem) -> None:
        prepared.build(problem)

    def activation_format(self, problem: Problem) -> Format | None:
        plan = self._schedule(problem)
        return None if plan and plan.gemv else problem.activation_format

    def notes(self, problem: Problem) -> list[str]:
        return [f"kernels: {plan}"] if (plan := self._schedule(problem)) else []

    def _schedule(self, problem: Problem) -> schedule.Schedule | None:
        library = self.libraries[problem.target.architecture]
        return schedule.of(problem, self.kernels) if library.architecture == "sm90" else None


class CutlassFp8(CutlassBackend):
    name = "cutlass_fp8"
    kernels = Kernels(weight_bytes=1, max_gemv_width=16384, narrow=512)
    capabilities = replace(
        ON_HOPPER,
        architectures=("sm90", "sm100"),
        untested=("sm100",),
        on_trial=("sm100",),
        formats=FP8_BLOCKS,
        size_multiple=16,
        requires=("triton",),
        needs=(*ON_HOPPER.needs, "quantized_activations"),
        narrower={"sm100": ON_BLACKWELL},
    )


class CutlassW4a8(CutlassBackend):
    name = "cutlass_w4a8"
    kernels = Kernels(weight_bytes=0.5, short_tiles=((36, 64),), activated_bytes=5)  # fp32 too, until scaled
    capabilities = replace(
        ON_HOPPER,
        formats=tuple(Format("int4", (1, group)) for group in (128, 256, 512, 1024, None)),
        size_multiple=32,
        scale_alignment=16,
        needs=(*ON_HOPPER.needs, "quantized_activations"),
    )


class CutlassW4a16(CutlassBackend):
    name = "cutlass_w4a16"
    kernels = Kernels(weight_bytes=0.5, max_gemv_width=16384, short_tiles=((32, 32),))
    priority = 65  # below cutlass_w4a8, whose weights it takes too
    capabilities = replace(
        ON_HOPPER,
        formats=(*INT4_GROUPS, Format("e2m1", (1, 16), "e4m3"), Format("e2m1", (1, 32), "e8m0")),
        dtypes=(torch.bfloat16,),
        features=(*ON_HOPPER.features, "expert_input_scales"),  # it leaves activations unquantized
        size_multiple=64,
        scale_alignment=16,
        narrower=dict.fromkeys(INT4_GROUPS, replace(ON_HOPPER, formats=INT4_GROUPS, needs=("bf16_scales",))),
    )

    def activation_format(self, problem: Problem) -> None:
        return None


class CutlassW16a16(CutlassBackend):
    name = "cutlass_w16a16"
    kernels = Kernels(weight_bytes=2, max_gemv_width=8192, short_tiles=((10, 32), (24, 64)))
    capabilities = replace(ON_HOPPER, size_multiple=8)


@hookimpl
def moe_dispatch_backends() -> list[Backend]:
    return [
        CutlassFp8(Library("fp8", "sm90", seconds=40), Library("fp8", "sm100", seconds=150)),
        CutlassW4a8(Library("w4a8", "sm90", seconds=45)),
        CutlassW4a16(Library("w4a16", "sm90", seconds=45)),
        CutlassW16a16(Library("w16a16", "sm90", seconds=30)),
    ]
