"""Stand-ins for flashinfer's native modules, under its real Python layer and autotuner.

They restate the launcher's checks, add the conditions that it leaves unchecked, and compute from nothing but their
arguments. Layouts are undone by flashinfer's own index functions, never by the backend's.
"""

import functools
import re
from pathlib import Path
from types import SimpleNamespace

import flashinfer
import torch
from flashinfer.autotuner import AutoTuner
from flashinfer.fused_moe import core
from flashinfer.quantization import fp4_quantization, fp8_quantization
from flashinfer.trace.templates.moe import _unswizzle_batched_sf_128x4

from moe_dispatch import Format

NVFP4, MXFP4 = Format("e2m1", (1, 16), "e4m3"), Format("e2m1", (1, 32), "e8m0")
MXFP8 = Format("e4m3", (1, 32), "e8m0")
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
DEFAULT_TACTIC, TACTICS = [-1, -1], ([8, 0], [64, 1])
SEPARATE_IDS_AND_WEIGHTS, SWIGLU, LLAMA4_ROUTING, LINEAR_SCALES = 2, 3, 3, 2


@functools.cache
def launcher_parameters():
    source = (Path(flashinfer.__file__).parent / "data/csrc/trtllm_fused_moe_kernel_launcher.cu").read_text("utf-8")
    signature = re.search(r"> trtllm_fp4_block_scale_moe\((.*?)\) \{", source, re.DOTALL)[1]
    return [parameter.split()[-1] for parameter in signature.split(",")]


class Kernels:
    """All three modules in one. `launches` holds the arguments of each launch of the layer."""

    def __init__(self):
        self.launches, self.timed = [], []

    def __getattr__(self, name):
        def refuse(*arguments):
            raise AssertionError(f"{name} has no stand-in")

        return refuse

    def install(self, monkeypatch):
        module = SimpleNamespace(build_and_load=lambda: self, get_library_paths=list)
        namespace = core._build_trtllm_moe_namespace(module)
        monkeypatch.setattr(core, "get_trtllm_moe_sm100_module", lambda: namespace)
        monkeypatch.setattr(core, "gen_trtllm_gen_fused_moe_sm100_module", lambda enable_rubin: module)
        monkeypatch.setattr(fp4_quantization, "gen_fp4_quantization_module", lambda flags, architecture: module)
        monkeypatch.setattr(fp8_quantization, "gen_mxfp8_quantization_sm100_module", lambda: module)
        for owner, getter in (
            (fp4_quantization, "get_fp4_quantization_module"),
            (fp8_quantization, "get_mxfp8_quantization_sm100_module"),
        ):
            monkeypatch.setattr(owner, getter, functools.cache(getattr(owner, getter).__wrapped__))
        # What flashinfer asks of the GPU itself.
        monkeypatch.setattr(fp4_quantization, "get_compute_capability", lambda device: (10, 0))
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        monkeypatch.setattr(AutoTuner, "_profile_single_kernel", self.time)
        AutoTuner.get().clear_cache()

    def time(self, runner, inputs, tactic, *others, **options):
        """The small tile wins up to 256 tokens, and the large one above."""
        tokens = len(inputs[0])
        self.timed.append(tokens)
        return 1.0 if tactic != -1 and list(tactic) == TACTICS[tokens > 256] else 2.0

    def trtllm_get_valid_moe_configs(self, *arguments):
        return list(TACTICS)

    def fp4_quantize(self, rows, global_scale, data, scales, group, e8m0, swizzled, by_8x4, inversed, pdl, recipe):
        require_vectors(rows, torch.bfloat16)
        require(global_scale, torch.float32, 1)
        assert (group, e8m0, swizzled, inversed, recipe) == (16, False, False, False, 0)
        fill((data, scales), NVFP4.encode(rows, 1 / global_scale))

    def mxfp8_quantize_host(self, rows, data, scales, layout):
        """flashinfer calls this one for CPU tensors. It is held to the conditions of the GPU's."""
        require_vectors(rows, torch.bfloat16)
        assert layout == LINEAR_SCALES
        fill((data, scales), MXFP8.encode(rows))

    def trtllm_fp4_block_scale_moe(self, *values):
        given = SimpleNamespace(**dict(zip(launcher_parameters(), values, strict=True)))
        self.launches.append(given)
        given.output.copy_(compute(given, check_launch(given)))
        return [given.output]


def fill(outputs, results):
    for output, result in zip(outputs, results, strict=True):
        output.copy_(result.view(torch.uint8).reshape(output.shape))


def require(tensor, dtype, *shape):
    """The launcher takes raw pointers."""
    assert (tensor.dtype, tensor.shape) == (dtype, shape), f"{tensor.dtype} {list(tensor.shape)}, not {dtype} {shape}"
    assert tensor.is_contiguous()


def require_vectors(tensor, dtype):
    assert tensor.dtype == dtype and tensor.is_contiguous() and tensor.data_ptr() % 32 == 0


def check_launch(given):
    """Returns the weights' format, which the launcher infers from the number of scales."""
    tokens, held, intermediate = len(given.hidden_states), given.local_num_experts, given.intermediate_size
    is_fp4 = given.hidden_states.dtype == torch.uint8
    width = given.hidden_states.shape[1] * (2 if is_fp4 else 1)
    group = 32 if held * 2 * intermediate * width // given.gemm1_weights_scale.numel() > 16 else 16
    hidden = given.valid_hidden_size or width
    down_rows = -(-hidden // 128) * 128
    assert tokens > 0, "the launcher divides by the number of scales"
    assert width % 256 == intermediate % 128 == 0 and down_rows <= width and given.valid_intermediate_size is None
    assert is_fp4 == (group == 16), "nvfp4 weights go with nvfp4 activations, and only they do"
    assert 1 <= given.top_k <= min(given.num_experts, 32) and held <= given.num_experts <= 2048
    assert given.routing_input_mode == SEPARATE_IDS_AND_WEIGHTS and given.routing_method_type != LLAMA4_ROUTING
    assert given.act_type == SWIGLU and given.do_finalize and not given.num_fused_shared_experts
    assert given.local_expert_offset == 0 and given.per_token_scales is None and given.gemm1_lora_delta is None
    assert list(given.config_index) in (DEFAULT_TACTIC, *TACTICS)

    require(given.topk_ids, torch.int32, tokens, given.top_k)
    require(given.topk_weights, torch.float32, tokens, given.top_k)
    require_vectors(given.hidden_states, torch.uint8 if is_fp4 else E4M3)
    require(given.hidden_states_scale, E4M3, tokens, width // group)
    require(given.gemm1_weights, torch.uint8, held, 2 * intermediate, width // 2)
    require(given.gemm1_weights_scale, E4M3, held, 2 * intermediate, width // group)
    require(given.gemm2_weights, torch.uint8, held, down_rows, intermediate // 2)
    require(given.gemm2_weights_scale, E4M3, held, down_rows, intermediate // group)
    require(given.output, torch.bfloat16, tokens, hidden)
    require_vectors(given.output, torch.bfloat16)
    scalars = (given.output1_scales_scalar, given.output1_scales_gate_scalar, given.output2_scales_scalar)
    assert not is_fp4 or all(scalar is not None for scalar in scalars)
    for each in (*scalars, given.gemm1_alpha, given.gemm1_beta, given.gemm1_clamp_limit):
        if each is not None:
            require(each, torch.float32, held)
    for bias, rows in ((given.gemm1_bias, 2 * intermediate), (given.gemm2_bias, down_rows)):
        if bias is not None:
            require(bias, torch.float32, held, rows)
    return NVFP4 if is_fp4 else MXFP4


def decode(format, data, scales):
    return format.decode(data, scales.view(E4M3 if format.scale == "e4m3" else E8M0))


def project(rows, format, data, scales, bias, expert, source_rows):
    """Raw sums, in the order that the weights' rows had before they were shuffled."""
    linear = _unswizzle_batched_sf_128x4(scales[expert, None], 1, *scales.shape[1:])[0]
    shuffled = rows @ decode(format, data[expert], linear).T + (0 if bias is None else bias[expert])
    return shuffled[:, source_rows({}, data[expert], 128).argsort()]


def compute(given, format):
    activations = NVFP4 if format is NVFP4 else MXFP8
    inputs = decode(activations, given.hidden_states, given.hidden_states_scale)
    first = (given.gemm1_weights, given.gemm1_weights_scale, given.gemm1_bias)
    second = (given.gemm2_weights, given.gemm2_weights_scale, given.gemm2_bias)
    result = torch.zeros(given.output.shape)
    for expert in range(given.local_num_experts):

        def own(values, default, expert=expert):
            return default if values is None else values[expert].item()

        chosen = given.topk_ids.short() == expert  # one routing kernel narrows the ids
        if len(inputs) <= 16:  # those for small batches keep one copy of a repeated id
            chosen &= chosen.cumsum(1) == 1
        token, slot = chosen.nonzero(as_tuple=True)
        if not len(token):
            continue
        up, gate = project(inputs[token], format, *first, expert, core._maybe_get_cached_w3_w1_permute_indices).chunk(
            2, 1
        )
        limit = own(given.gemm1_clamp_limit, torch.inf)
        gate = gate.clamp(max=limit) * own(given.output1_scales_gate_scalar, 1)
        up = (up.clamp(-limit, limit) + own(given.gemm1_beta, 0)) * own(given.output1_scales_scalar, 1)
        activated = activations.round(up * gate * torch.sigmoid(own(given.gemm1_alpha, 1) * gate))
        rows = project(activated, format, *second, expert, core.get_w2_permute_indices_with_cache)
        rows = (rows[:, : result.shape[1]] * own(given.output2_scales_scalar, 1)).bfloat16()
        result.index_add_(0, token, rows * given.topk_weights[token, slot, None])
    return result
