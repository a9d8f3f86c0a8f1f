"""SGLang's MoE paths, called as SGLang calls them, without its server.

Each builder takes a workload and bf16 weights and returns call(hidden, weights, ids).
install_peers.sh installs the releases that they are written for.
"""

import functools
import importlib.abc
import importlib.machinery
import importlib.util
import inspect
import os
import sys

import torch

FP8 = torch.float8_e4m3fn
SERVER_ONLY = {"meteorjson", "zmq", "IPython", "openai", "fastapi", "starlette", "setproctitle", "blake3"}
batch_sizes = []  # all that will be timed


class _Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stands in for packages that SGLang imports for serving and its kernels never call."""

    def find_spec(self, name, path, target=None):
        if name.split(".")[0] in SERVER_ONLY:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module):
        def attribute(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return type(name, (), {})

        module.__getattr__ = attribute


@functools.cache
def start_sglang() -> None:
    sys.meta_path.append(_Absent())
    os.environ["SGLANG_JIT_DEEPGEMM_PRECOMPILE"] = "0"
    from sglang.srt.runtime_context import get_context, get_parallel

    get_context().override_server_args().install()
    get_parallel().override_permanently(tp_group=None)

    import sgl_kernel

    # sglang-kernel 0.4.4 lacks the ninth argument, "ignore invalid ids". It sorts them into blocks that are skipped.
    align = sgl_kernel.moe_align_block_size
    sgl_kernel.moe_align_block_size = lambda *arguments: align(*arguments[:8])


def fp8_blocks(w):
    experts, n, k = w.shape
    blocks = w.view(experts, n // 128, 128, k // 128, 128)
    scale = blocks.abs().amax((2, 4), keepdim=True).float() / 448
    values = torch.stack([(b / s).to(FP8) for b, s in zip(blocks, scale, strict=True)])
    return values.view(w.shape), scale.view(experts, n // 128, k // 128)


def _fp8_rows(w):
    scale = w.abs().amax(-1, keepdim=True).float() / 448
    return torch.stack([(rows / s).to(FP8) for rows, s in zip(w, scale, strict=True)]), scale


def _int4_groups(w, size=128):
    experts, n, k = w.shape
    groups = w.view(experts, n, k // size, size)
    scale = groups.abs().amax(-1, keepdim=True) / 7
    values = (groups / scale).round().clamp(-8, 7).to(torch.int8).view(experts, n, k)
    return (values[..., 1::2] << 4) | (values[..., ::2] & 15), scale.squeeze(-1)


def _runner(w, backend, quant_info):
    from sglang.srt.layers.moe.moe_runner import MoeRunner, MoeRunnerConfig
    from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput
    from sglang.srt.layers.moe.topk import StandardTopKOutput
    from sglang.srt.layers.moe.utils import MoeRunnerBackend

    config = MoeRunnerConfig(
        num_experts=w.experts * w.ranks, num_local_experts=w.experts, hidden_size=w.hidden, top_k=w.top_k,
        intermediate_size_per_partition=w.intermediate, params_dtype=w.dtype, inplace=False,
    )  # fmt: skip
    runner = MoeRunner(MoeRunnerBackend(backend), config)

    def call(hidden, weights, ids):
        topk = StandardTopKOutput(weights, ids, None)
        batch = StandardDispatchOutput(hidden_states=hidden, hidden_states_scale=None, topk_output=topk)
        return runner.run(batch, quant_info).hidden_states

    return call


def sglang_triton(w, w13, w2):
    from sglang.srt.layers.moe.moe_runner.triton import TritonMoeQuantInfo

    if w.quant == "bf16":
        return _runner(w, "triton", TritonMoeQuantInfo(w13, w2))
    if w.quant == "fp8_channel":
        (q13, s13), (q2, s2) = _fp8_rows(w13), _fp8_rows(w2)
        info = TritonMoeQuantInfo(q13, q2, use_fp8_w8a8=True, per_channel_quant=True, w13_scale=s13, w2_scale=s2)
        return _runner(w, "triton", info)
    (q13, s13), (q2, s2) = fp8_blocks(w13), fp8_blocks(w2)
    info = TritonMoeQuantInfo(q13, q2, use_fp8_w8a8=True, w13_scale=s13, w2_scale=s2, block_shape=[128, 128])
    return _runner(w, "triton", info)


def sglang_deep_gemm(w, w13, w2):
    from sglang.srt.layers.moe.moe_runner import deep_gemm

    deep_gemm.set_masked_standard_layout_memory_budget(16 << 30)
    if w.quant == "bf16":
        return _runner(w, "deep_gemm", deep_gemm.DeepGemmMoeQuantInfo(w13, w2))
    (q13, s13), (q2, s2) = fp8_blocks(w13), fp8_blocks(w2)
    return _runner(w, "deep_gemm", deep_gemm.DeepGemmMoeQuantInfo(q13, q2, True, s13, s2, [128, 128]))


def sglang_deep_gemm_compact(w, w13, w2):
    from sglang.srt.environ import envs

    call = sglang_deep_gemm(w, w13, w2)

    def compact(*batch):
        with envs.SGLANG_DEEPGEMM_STANDARD_LAYOUT.override("compact"):
            return call(*batch)

    return compact


def _full(shape, value, dtype=torch.int64):
    return torch.full(shape, value, device="cuda", dtype=dtype)


def _problem_buffers(experts):
    return [_full(shape, 0, torch.int32) for shape in ((experts + 1,), (experts, 3), (experts, 3))]


def sglang_cutlass_fp8(w, w13, w2):
    from sglang.srt.layers.moe.cutlass_moe import cutlass_fused_experts_fp8

    (q13, s13), (q2, s2) = fp8_blocks(w13), fp8_blocks(w2)
    tensors = [t.transpose(1, 2) for t in (q13, q2, s13, s2)]
    strides = [_full((w.experts,), n) for n in (w.hidden, 2 * w.intermediate, w.intermediate, w.hidden)]
    pointers = [_full((w.experts,), 0) for _ in range(5)]
    scratch = [*strides, _full((1 << 20,), 0, torch.uint8), *pointers, *_problem_buffers(w.experts)]
    return lambda hidden, weights, ids: cutlass_fused_experts_fp8(
        hidden, *tensors, weights, ids, *scratch, enable_es=(True, True)
    )


def sglang_cutlass_w4a8(w, w13, w2):
    from sglang.srt.layers.moe.cutlass_w4a8_moe import cutlass_w4a8_moe
    from sglang.srt.layers.quantization.w4afp8 import interleave_scales

    (q13, s13), (q2, s2) = _int4_groups(w13), _int4_groups(w2)
    s13, s2 = interleave_scales(s13), interleave_scales(s2)
    a1, c1, a2, c2 = (_full((w.experts, 3), n) for n in (w.hidden, 2 * w.intermediate, w.intermediate, w.hidden))
    static_scales = [_full((1,), amax / 448, torch.float32) for amax in (8.0, 32.0)]
    scratch = [a1, a1, c1, a2, a2, c2, c1, c2, *_problem_buffers(w.experts), *static_scales]
    return lambda hidden, weights, ids: cutlass_w4a8_moe(hidden, q13, q2, s13, s2, weights, ids, *scratch)


def _skip_fused_moe_init():
    """This package's __init__ imports the whole server; Marlin and Humming need one name from it."""
    from sglang.srt.layers.moe.moe_runner.triton_utils.moe_align_block_size import moe_align_block_size

    spec = importlib.util.find_spec("sglang.srt.layers.moe.fused_moe_triton")
    package = sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec))
    package.moe_align_block_size = moe_align_block_size


def sglang_marlin(w, w13, w2):
    """Runs random bits in Marlin's layout, so the time is real and the output is not comparable."""
    _skip_fused_moe_init()
    from sglang.srt.layers.moe.fused_moe_triton.fused_marlin_moe import fused_marlin_moe

    group, scale_dtype = {
        "w4a16": (32, w.dtype), "gptq": (128, w.dtype), "awq": (128, w.dtype),
        "nvfp4": (16, FP8), "mxfp4": (32, torch.float8_e8m0fnu),
    }[w.quant]  # fmt: skip

    def bits(*shape):
        return torch.randint(-(2**31), 2**31 - 1, (w.experts, *shape), device="cuda", dtype=torch.int32)

    def packed(n, k):
        scale = (torch.rand(w.experts, k // group, n, device="cuda") + 1) * (128 if group == 16 else k**-0.5 / 6)
        return bits(k // 16, 2 * n), scale.to(scale_dtype), bits(k // group, n // 8)

    inner, width = (-(-size // 128) * 128 for size in (w.intermediate, w.hidden))  # Marlin's tiles need it
    (q13, s13, z13), (q2, s2, z2) = packed((1 + w.gated) * inner, width), packed(width, inner)
    extra = {
        "num_bits": 4,
        "workspace": _full((132 * 4,), 0, torch.int32),
        "activation": w.activation,
        "is_gated": w.gated,
    }
    if w.quant == "awq":
        extra |= {"w1_zeros": z13, "w2_zeros": z2}
    if w.quant == "nvfp4":
        scale = _full((w.experts,), 2.0**110, torch.bfloat16)
        extra |= {"w1_global_scale": scale, "w2_global_scale": scale}

    def call(hidden, weights, ids):
        if width != w.hidden:
            hidden = torch.nn.functional.pad(hidden, (0, width - w.hidden))
        return fused_marlin_moe(hidden, q13, q2, s13, s2, weights, weights, ids, **extra)

    return call


HUMMING_FORMATS = {
    "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "w4a8": {"quant_method": "w4afp8"},
    "w4a16": {"quant_method": "humming", "b_dtype": "uint4", "weight_scale_group_size": 32},
    "awq": {"quant_method": "humming", "b_dtype": "uint4", "weight_scale_group_size": 128, "has_zero_point": True},
    "mxfp4": {
        "quant_method": "humming", "b_dtype": "float4e2m1", "bs_dtype": "float8e8m0", "weight_scale_group_size": 32,
    },
    "nvfp4": {
        "quant_method": "humming", "b_dtype": "float4e2m1", "bs_dtype": "float8e4m3",
        "weight_scale_group_size": 16, "weight_scale_2_type": "tensor",
    },
}  # fmt: skip


def _keep_humming_to(slot_counts):
    """It would compile its kernel for every range of batch sizes, several times as many as are timed."""
    from sglang.srt.layers.moe.moe_runner.humming import HummingMethod

    every = inspect.unwrap(HummingMethod.get_default_tuning_configs)

    @functools.wraps(every)
    def timed(*arguments, **named):
        return [entry for entry in every(*arguments, **named) if any(entry[0] < n <= entry[1] for n in slot_counts)]

    HummingMethod.get_default_tuning_configs = staticmethod(timed)


def sglang_humming(w, w13, w2):
    """Runs what `--quantization humming` makes of a checkpoint in the workload's format."""
    _skip_fused_moe_init()
    from sglang.srt.layers.moe.moe_runner.humming import HummingMoeQuantInfo
    from sglang.srt.layers.quantization.humming import HummingConfig, HummingMoEMethod

    _keep_humming_to([1, *(tokens * w.top_k for tokens in batch_sizes)])  # Every launch looks up one row too.
    config = HummingConfig(HUMMING_FORMATS[w.quant]).get_quant_config_for_layer("experts", "moe")

    def checkpoint(weight, input_amax):
        if w.quant in ("nvfp4", "mxfp4", "awq"):
            schema = config.weight_schema
            return schema.quant_tensor(weight, schema, w.dtype, allow_negative_scale=False)
        if w.quant == "w4a16":
            values, scale = _int4_groups(weight, 32)
            return {"weight": (values.view(torch.uint8) ^ 0x88).view(torch.int32), "weight_scale": scale}
        if w.quant == "fp8":
            return dict(zip(("weight", "weight_scale_inv"), fp8_blocks(weight), strict=True))
        values, scale = _int4_groups(weight)
        return {
            "weight": values,
            "weight_scale_inv": scale,
            "input_scale": _full((1,), input_amax / 448, torch.float32),
        }

    method, layer = HummingMoEMethod(config), torch.nn.Module()
    layer.hidden_size, layer.intermediate_size_per_partition = w.hidden, w.intermediate
    layer.params_dtype = w.dtype
    with torch.device("cuda"):
        method.create_weights(layer, w.experts, w.hidden, w.intermediate, w.dtype)
    for prefix, weight, input_amax in (("w13", w13, 8.0), ("w2", w2, 32.0)):
        for name, tensor in checkpoint(weight, input_amax).items():
            getattr(layer, f"{prefix}_{name}").data = tensor
    method.process_weights_after_loading(layer)
    return _runner(w, "humming", HummingMoeQuantInfo(layer))


def sglang_humming_grouped(w, w13, w2):
    from sglang.srt.environ import envs

    call = sglang_humming(w, w13, w2)

    def grouped(*batch):
        with envs.SGLANG_HUMMING_MOE_GEMM_TYPE.override("grouped"):
            return call(*batch)

    return grouped


HUMMING = [sglang_humming, sglang_humming_grouped]
PEERS = {
    "bf16": [sglang_triton, sglang_deep_gemm, sglang_deep_gemm_compact],
    "fp8": [sglang_triton, sglang_deep_gemm, sglang_deep_gemm_compact, sglang_cutlass_fp8, *HUMMING],
    "w4a8": [sglang_cutlass_w4a8, *HUMMING],
    "w4a16": [sglang_marlin, *HUMMING],
    "nvfp4": [sglang_marlin, *HUMMING],
    "mxfp4": [sglang_marlin, *HUMMING],
    "awq": [sglang_marlin, *HUMMING],
    "gptq": [sglang_marlin],
    "fp8_channel": [sglang_triton],
}
UNCHECKED = {"sglang_marlin"}


def for_workload(w):
    """Returns the builders that take it. Only Marlin is set up for ungated experts, and CUTLASS skips no ids."""
    if not w.gated:
        return [sglang_marlin]
    return [build for build in PEERS.get(w.quant, []) if w.ranks == 1 or build is not sglang_cutlass_fp8]
