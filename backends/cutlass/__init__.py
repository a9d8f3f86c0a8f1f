"""Declares the CUTLASS backends. The native code is loaded when weights are."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from moe_dispatch import Format, hookimpl
from moe_dispatch.backend import Backend, Call, Capabilities, Experts, Problem, Target
from moe_dispatch.ops.sizes import ACTIVATION_GROUP

from . import builder, schedule, toolchain
from .builder import Library
from .schedule import Kernels

FEATURES = ("shared_experts", "modified_activation", "scaling_factor", "expert_map", "uncombined", "graph_capture")
HOPPER_FEATURES = ("bias", "interleaved", "split_gate_up", "strided_weights", "weight_on_input", "static_scales")
DTYPES = {torch.bfloat16: "bf16", torch.float16: "fp16"}
FP8_BLOCKS = Format("e4m3", (128, 128))
FP8_ROWS, INT8_ROWS = ((Format(element, (1, None)), Format(element, (None, None))) for element in ("e4m3", "int8"))
INT4 = tuple(Format("int4", (1, group)) for group in (32, 64, 128, 256, 512, 1024, None))
INT8_GROUPS = tuple(Format("int8", (1, group)) for group in (128, 256, 512, 1024))
NVFP4, MXFP4 = Format("e2m1", (1, 16), "e4m3"), Format("e2m1", (1, 32), "e8m0")

ON_HOPPER = Capabilities(
    architectures=("sm90",),
    dtypes=tuple(DTYPES),
    activations=("silu", "gelu", "gelu_tanh", "relu2"),
    features=(*FEATURES, *HOPPER_FEATURES, "ungated"),
    needs=("aligned_rows",),
    prepares_views=True,
    most_experts=4096,  # the sort counts in shared memory
)
QUANTIZING = replace(ON_HOPPER, needs=("aligned_rows", "quantized_activations"), size_multiple=16)
FOR_BLOCKS = {FP8_BLOCKS: replace(ON_HOPPER, formats=(FP8_BLOCKS,), needs=("unmixed_blocks",))}
ON_BLACKWELL = replace(
    QUANTIZING,
    formats=(FP8_BLOCKS,),
    dtypes=(torch.bfloat16,),
    activations=("silu", "gelu_tanh"),
    features=FEATURES,
    size_multiple=128,
)


class CutlassBackend(Backend):
    """Has a library for each architecture, format and dtype. Its variant for a problem has only that problem's."""

    priority = 70
    caveat = "compiled, not run on hardware"
    kernels: Kernels  # on sm90
    libraries: Sequence[Library]

    @functools.lru_cache(maxsize=4096)  # noqa: B019, since a backend lasts as long as its process
    def variant_for(self, problem: Problem) -> "CutlassBackend":
        wanted = (problem.target.architecture, self._format_of(problem), DTYPES[problem.dtype])
        return _narrowed(self, next(of for of in self.libraries if (of.architecture, of.format, of.dtype) == wanted))

    def is_compiled(self, target: Target) -> bool:
        return all(library.is_built() for library in self._libraries_for(target))

    def compile(self, target: Target) -> None:
        builder.build_all(self._libraries_for(target))

    def missing_tools(self, target: Target) -> str | None:
        tools = toolchain.find(target.architecture)
        return tools if isinstance(tools, str) else None

    def prepare(self, weights: Experts) -> Any:
        (library,) = self.libraries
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
        if problem.format is None or not self._quantizes() or (plan and plan.gemv):
            return None
        return Format(problem.format.element, (1, ACTIVATION_GROUP))

    def notes(self, problem: Problem) -> list[str]:
        return [f"kernels: {plan}"] if (plan := self._schedule(problem)) else []

    def _format_of(self, problem: Problem) -> str:
        """Returns the name that csrc/sm90/formats/variant.cuh has for the weights."""
        if problem.format in INT4:
            if f"{DTYPES[problem.dtype]}_scales" not in problem.conditions:
                return "int4_any_scale"
            return "int4" if "zero_points" in problem.features or problem.dtype == torch.float16 else "int4_symmetric"
        if problem.format in (*FP8_ROWS, *INT8_ROWS):
            return f"{problem.format.element}_rows"
        if problem.format in (FP8_BLOCKS, *INT8_GROUPS):
            return f"{problem.format.element}_{'blocks' if self._quantizes() else 'groups'}"
        return {None: "plain", NVFP4: "nvfp4", MXFP4: "mxfp4"}[problem.format]

    def _quantizes(self) -> bool:
        return "quantized_activations" in self.capabilities.needs

    def _libraries_for(self, target: Target) -> list[Library]:
        return [library for library in self.libraries if library.architecture == target.architecture]

    def _schedule(self, problem: Problem) -> schedule.Schedule | None:
        return None if problem.target.architecture == "sm100" else schedule.of(problem, self.kernels)


@functools.cache
def _narrowed(backend: CutlassBackend, library: Library) -> CutlassBackend:
    variant = copy.copy(backend)
    variant.libraries = [library]
    return variant


def _on_hopper(source: str, *formats: str) -> list[Library]:
    return [Library(source, "sm90", format, dtype) for format in formats for dtype in DTYPES.values()]


class CutlassFp8(CutlassBackend):
    name = "cutlass_fp8"
    kernels = Kernels(weight_bytes=1, max_gemv_width=16384, narrow=512)
    libraries = (*_on_hopper("w8a8", "e4m3_blocks", "e4m3_rows"), Library("w8a8", "sm100", "e4m3_blocks", "bf16"))
    capabilities = replace(
        QUANTIZING,
        architectures=("sm90", "sm100"),
        untested=("sm100",),
        on_trial=("sm100",),
        formats=(FP8_BLOCKS, *FP8_ROWS),
        requires=("triton",),
        narrower={"sm100": ON_BLACKWELL, **FOR_BLOCKS},
    )


class CutlassInt8(CutlassBackend):
    name = "cutlass_int8"
    kernels = CutlassFp8.kernels
    libraries = _on_hopper("w8a8", "int8_rows")
    capabilities = replace(QUANTIZING, formats=INT8_ROWS)


class CutlassW4a8(CutlassBackend):
    name = "cutlass_w4a8"
    kernels = Kernels(weight_bytes=0.5, short_tiles=((36, 64),), activated_bytes=5)  # fp32 too, until scaled
    libraries = _on_hopper("w4a8", "int4_any_scale")
    capabilities = replace(QUANTIZING, formats=INT4[2:], size_multiple=32, scale_alignment=16)

    def activation_format(self, problem: Problem) -> Format | None:
        return problem.activation_format

    def _format_of(self, problem: Problem) -> str:
        return "int4_any_scale"


class CutlassW8a16(CutlassBackend):
    name = "cutlass_w8a16"
    priority = 65  # below those that quantize activations, whose weights it takes too
    kernels = Kernels(weight_bytes=1, max_gemv_width=16384, short_tiles=((32, 32),))
    libraries = _on_hopper("wna16", "e4m3_rows", "int8_rows", "e4m3_groups", "int8_groups")
    capabilities = replace(
        ON_HOPPER, formats=(FP8_BLOCKS, *FP8_ROWS, *INT8_ROWS, *INT8_GROUPS), size_multiple=32, narrower=FOR_BLOCKS
    )


class CutlassW4a16(CutlassBackend):
    name = "cutlass_w4a16"
    priority = CutlassW8a16.priority
    kernels = replace(CutlassW8a16.kernels, weight_bytes=0.5)
    libraries = (
        Library("wna16", "sm90", "int4_symmetric", "bf16"),
        *_on_hopper("wna16", "int4", "int4_any_scale", "nvfp4", "mxfp4"),
    )
    capabilities = replace(
        ON_HOPPER,
        formats=(*INT4, NVFP4, MXFP4),
        features=(*ON_HOPPER.features, "zero_points", "expert_input_scales"),  # it leaves activations unquantized
        size_multiple=32,
        scale_alignment=16,
    )


class CutlassW16a16(CutlassBackend):
    name = "cutlass_w16a16"
    kernels = Kernels(weight_bytes=2, max_gemv_width=8192, short_tiles=((10, 32), (24, 64)))
    libraries = _on_hopper("w16a16", "plain")
    capabilities = replace(ON_HOPPER, size_multiple=8)


@hookimpl
def moe_dispatch_backends() -> list[Backend]:
    return [CutlassFp8(), CutlassInt8(), CutlassW4a8(), CutlassW8a16(), CutlassW4a16(), CutlassW16a16()]
