"""Stands in for the engines' native kernels, so that whole_models.py can be rehearsed where there is no GPU.

Each function readies one engine's process, and returns the options that it then needs. No CUDA graph is captured.
"""

import importlib
import os
import sys
from unittest import mock

import torch
from torch.nn.functional import linear


def vllm(name, is_compiled):
    os.environ["VLLM_TARGET_DEVICE"], os.environ["CUDA_VISIBLE_DEVICES"] = "cpu", ""
    os.environ["TRITON_INTERPRET"] = "1"  # So the GPU's own model runner can prepare the batches.
    from vllm.platforms import current_platform

    configure = current_platform.check_and_update_config
    importlib.import_module(f"{__package__}.inside.in_vllm")

    def configure_but_compile_as_a_gpu(config):
        mode = config.compilation_config.mode
        configure(config)
        config.compilation_config.mode, config.compilation_config.custom_ops = mode, ["none"]

    type(current_platform).check_and_update_config = staticmethod(configure_but_compile_as_a_gpu)
    torch.ops._C.init_cpu_memory_env = torch.ops._C.cpu_attn_has_isa = lambda *_: False
    layers = "vllm.model_executor.layers"
    _replace(
        {
            "vllm._cpu_ops.cpu_attn_get_scheduler_metadata": lambda **_: None,
            "vllm._cpu_ops.cpu_attn_reshape_and_cache": _store_keys,
            "vllm._cpu_ops.cpu_attention_with_kv_cache": _attend,
            "vllm.compilation.passes.pass_manager.FixFunctionalizationPass.__call__": lambda *_: None,
            # The warm-up's attention writes nothing, and Triton's interpreter raises for the NaNs that may follow.
            "vllm.v1.worker.gpu.model_runner.GPUModelRunner._dummy_sampler_run": lambda *_: None,
            f"{layers}.utils.dispatch_cpu_unquantized_gemm": _keep_plain,
            f"{layers}.vocab_parallel_embedding.dispatch_cpu_unquantized_gemm": _keep_plain,
            f"{layers}.fused_moe.runner.moe_runner.MoERunner._select_forward": _op_of_a_gpu,
            f"{layers}.quantization.fp8.init_fp8_linear_kernel": mock.MagicMock(),
            **_dense_fp8(layers),
        }
    )
    return {"compilation_config": {"mode": 3, "cudagraph_mode": "NONE", "compile_sizes": []}} if is_compiled else {}


def sglang(name, is_compiled):
    importlib.import_module(f"{__package__}.inside.in_sglang")
    for module in ("vllm", "vllm._custom_ops", "sglang.srt.multimodal.exact_gpu_image_preprocess"):
        sys.modules[module] = mock.MagicMock()
    from sglang.benchmark import model_batch
    from sglang.srt.compilation.torch_compile_decoration import patch_model
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend as Attention
    from sglang.srt.runtime_context import get_parallel

    def compile_and_decode(ids, batch, runner, decode=model_batch.decode):
        with (
            patch_model(runner.model, True, len(ids), get_parallel().tp_group) as forward,
            mock.patch.object(runner.model, "forward", forward),
        ):
            return decode(ids, batch, runner)

    if is_compiled:  # On a GPU, the graph runner does this before it captures.
        model_batch.decode = compile_and_decode
        Attention.forward_decode = torch.compiler.disable(Attention.forward_decode)
    sys.modules["sgl_kernel"] = torch.ops.sgl_kernel = mock.MagicMock()
    layers = "sglang.srt.layers"
    _replace(
        {
            f"{layers}.quantization.awq.awq.AWQMarlinConfig.is_awq_marlin_compatible": lambda _: name == "awq",
            f"{layers}.quantization.marlin_utils._check_marlin_supported": lambda *_: (True, None),
            **_dense_fp8(layers),
        }
    )
    options = {"device": "cpu", "attention_backend": "torch_native", "enable_torch_compile": False}
    if name.startswith("gpt-oss"):  # It refuses that backend by name. Its sinks are lost, which errs by a hundredth.
        ATTENTION_BACKENDS["intel_amx"], attend = Attention, Attention.forward
        Attention.forward = lambda *arguments, sinks, **others: attend(*arguments, **others)
        options["attention_backend"] = "intel_amx"
    if name in ("modelopt", "gpt-oss"):  # It is the choice on an H100.
        options["moe_runner_backend"] = "marlin"
    return options | {"cuda_graph_backend_decode": "disabled"}


def _replace(stand_ins):
    for target, stand_in in stand_ins.items():
        mock.patch(target, stand_in).start()


def _dense_fp8(layers):
    def apply(_, layer, x, bias=None):
        scales = layer.weight_scale_inv.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return linear(x, (layer.weight.float() * scales).to(x.dtype), bias)

    method = f"{layers}.quantization.fp8.Fp8LinearMethod"
    return {f"{method}.apply": apply, f"{method}.process_weights_after_loading": lambda *_: None}


def _keep_plain(layer, remove_weight):
    layer.cpu_linear = linear


def _op_of_a_gpu(runner):
    return torch.ops.vllm.moe_forward_shared if runner.shared_experts else torch.ops.vllm.moe_forward


def _store_keys(keys, values, key_cache, value_cache, slots, *_, **__):
    rows, page = (slots >= 0).nonzero()[:, 0], key_cache.shape[2]
    for cache, new in (key_cache, keys), (value_cache, values):
        cache[slots[rows] // page, :, slots[rows] % page] = new[rows]


def _attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, s_aux, **_):
    """Ignores the sliding window, which is longer than these prompts."""
    heads, ends = query.shape[1], query_start_loc.tolist()
    for start, end, length, pages in zip(ends, ends[1:], seq_lens.tolist(), block_table, strict=False):
        keys, values = (
            cache[pages].transpose(0, 1).flatten(1, 2)[:, :length].float().repeat_interleave(heads // len(cache[0]), 0)
            for cache in (key_cache, value_cache)
        )
        scores = query[start:end].transpose(0, 1).float() @ keys.mT * scale
        scores.masked_fill_(torch.arange(length) > torch.arange(length - end + start, length)[:, None], -torch.inf)
        if s_aux is not None:  # These are gpt-oss's sinks.
            scores = torch.cat([scores, s_aux.float()[:, None, None].expand(-1, end - start, 1)], 2)
        output[start:end] = (scores.softmax(2)[..., :length] @ values).transpose(0, 1)
