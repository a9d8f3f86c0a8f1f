"""Declares the CUTLASS backends. The native code is loaded when weights are."""

from dataclasses import replace

import torch

from moe_dispatch import Format, hookimpl
from moe_dispatch.backend import Backend, Capabilities, Problem

from .backend import BYTE_GROUPS, DTYPES, E4M7, FP8_BLOCKS, FP8_ROWS, INT4, INT8_ROWS, MXFP4, NVFP4, CutlassBackend
from .builder import Library
from .schedule import Kernels

FEATURES = ("shared_experts", "modified_activation", "scaling_factor", "expert_map", "uncombined", "graph_capture")
HOPPER_FEATURES = ("bias", "interleaved", "split_gate_up", "strided_weights", "weight_on_input", "static_scales")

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
    kernels = Kernels(weight_bytes=1, max_gemv_width=16384, short_tiles=((32, 32),), max_short_width=4096)
    libraries = _on_hopper("wna16", "e4m3_rows", "int8_rows", "e4m3_groups", "int8_groups")
    capabilities = replace(
        ON_HOPPER, formats=(FP8_BLOCKS, *FP8_ROWS, *INT8_ROWS, *BYTE_GROUPS), size_multiple=32, narrower=FOR_BLOCKS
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
        data_alignment=128,  # a cache line; memory gives at least half of one
    )


class CutlassW12a16(CutlassBackend):
    name = "cutlass_w12a16"
    kernels = Kernels(
        weight_bytes=1.5, max_gemv_width=8192, short_tiles=((16, 32),), max_short_width=1024, tall_from=128
    )
    libraries = _on_hopper("wna16", "e4m7")
    capabilities = replace(ON_HOPPER, formats=(E4M7,), size_multiple=32)


class CutlassW16a16(CutlassBackend):
    name = "cutlass_w16a16"
    kernels = Kernels(weight_bytes=2, max_gemv_width=8192, short_tiles=((10, 32), (24, 64)))
    libraries = _on_hopper("w16a16", "plain")
    capabilities = replace(ON_HOPPER, size_multiple=8)


@hookimpl
def moe_dispatch_backends() -> list[Backend]:
    kinds = (CutlassFp8, CutlassInt8, CutlassW4a8, CutlassW8a16, CutlassW4a16, CutlassW12a16, CutlassW16a16)
    return [kind() for kind in kinds]
