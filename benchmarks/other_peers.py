"""MoE paths from outside SGLang, as builders like those of peers.py.

Each imports its library when it is built, so a missing one fails alone. Colonels borrows SGLang's sort and
quantizer. Those that tune do so in their first call at each batch size, over a short list of their own configurations.
`openai_kernels` and `flashinfer_sources` are folders that install_peers.sh makes.
"""

import contextvars
import functools
import importlib.util
import itertools
import math
import os
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import peers
import torch
import triton
import triton.language as tl
import triton.testing


def _interleaved(w13, rows=1):
    """Gate and up rows in turn, this many at a time."""
    return w13.unflatten(1, (2, -1, rows)).transpose(1, 2).flatten(1, 3).contiguous()


def _tuned_at_each_size(fastest, run):
    """Returns call(*batch), which is run(fastest(batch), *batch) with the choice kept for batches of that size."""
    best = {}

    def call(*batch):
        if (tokens := len(batch[0])) not in best:
            best[tokens] = fastest(batch)
        return run(best[tokens], *batch)

    return call


def torch_grouped_mm(w, w13, w2):
    """transformers' default experts; its models hand over routing weights in the hidden dtype."""
    from transformers.integrations.moe import grouped_mm_experts_forward

    def swiglu(rows):
        gate, up = rows.chunk(2, -1)
        return torch.nn.functional.silu(gate) * up

    experts = SimpleNamespace(
        num_experts=w.experts, gate_up_proj=w13, down_proj=w2, _apply_gate=swiglu,
        has_gate=True, has_bias=False, is_transposed=False,
    )  # fmt: skip
    return lambda hidden, weights, ids: grouped_mm_experts_forward(experts, hidden, ids, weights.to(hidden.dtype))


@triton.jit
def _swiglu_pairs(pairs):
    gate, up = tl.split(tl.reshape(pairs.to(tl.float32), (pairs.shape[0], pairs.shape[1] // 2, 2)))
    return gate * up / (1 + tl.exp(-gate))


@triton.jit
def _ids_to_bits(ids, bits, tokens, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    token, word = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    chosen = tl.load(ids + token[:, None] * TOP_K + tl.arange(0, TOP_K), token[:, None] < tokens, -1)
    ones = tl.where(chosen >> 5 == word, 1 << (chosen & 31), 0)
    tl.store(bits + token * tl.num_programs(1) + word, tl.sum(ones, 1), token < tokens)


def openai_matmul_ogs(w, w13, w2):
    """triton_kernels as vLLM calls it, with the activation fused. Its sort needs top_k to be a power of two."""
    from openai_kernels import matmul_ogs as ogs
    from openai_kernels.matmul_ogs_details import opt_flags
    from openai_kernels.numerics_details.mxfp import downcast_to_mxfp
    from openai_kernels.routing import routing_from_bitmatrix
    from openai_kernels.tensor import FP4, Bitmatrix, convert_layout, wrap_torch_tensor
    from openai_kernels.tensor_details.layout import HopperMXScaleLayout, HopperMXValueLayout

    def operand(weight):
        if w.quant == "bf16":
            return weight.mT, ogs.PrecisionConfig()
        values, scale = downcast_to_mxfp(weight, torch.uint8, -1)
        values = convert_layout(wrap_torch_tensor(values.mT, FP4), HopperMXValueLayout, mx_axis=1)
        scale = convert_layout(wrap_torch_tensor(scale.mT), HopperMXScaleLayout, mx_axis=1, num_warps=8)
        return values, ogs.PrecisionConfig(weight_scale=scale)

    (b13, config13), (b2, config2) = operand(_interleaved(w13)), operand(w2)
    swiglu = ogs.FusedActivation(ogs.FnSpecs("swiglu_pairs", _swiglu_pairs, ()), (), 2)
    words = triton.cdiv(w.experts, 32)

    def call(hidden, weights, ids):
        opt_flags.update_opt_flags_constraints({"split_k": 1 if w.quant == "mxfp4" else None})
        tokens = len(ids)
        bits = ids.new_empty(tokens, words)
        _ids_to_bits[triton.cdiv(tokens, 64), words](ids, bits, tokens, w.top_k, 64)
        chosen = Bitmatrix(bits.view(torch.uint32), shape=[tokens, 32 * words], shape_max=[tokens, None])
        routing, gather, scatter = routing_from_bitmatrix(chosen, weights, ids, w.experts, w.top_k)
        rows = ogs.matmul_ogs(hidden, b13, None, routing, gather, None, config13, fused_activation=swiglu)
        return ogs.matmul_ogs(rows, b2, None, routing, None, scatter, config2, gammas=routing.gate_scal)

    # It replaces Triton's scratch allocator, which must not reach the other contenders.
    return lambda *batch: contextvars.copy_context().run(call, *batch)


SONIC_TILES = {(128, 256, False), (256, 128, False), (128, 192, True), (128, 128, True), (192, 128, True)}


@functools.cache
def _start_sonic():
    """Cuts its tuning from about 80 GEMM kernels to about 40: tile rows, tile columns, ping-pong."""
    os.environ.setdefault("QUACK_COMPILE_WORKERS", "1")
    from quack import gemm_interface as quack
    from sonicmoe.functional.reduction_over_k_gather import token_gather_sum_kernel as combine

    def listed(config):
        return (config.tile_m, config.tile_n, config.pingpong) in SONIC_TILES

    for tuner in (quack.gemm_tuned, quack.gemm_gated_tuned, quack.gemm_dgated_tuned):
        tuner.configs = [entry for entry in tuner.configs if listed(entry.kwargs["config"])]
        random.Random().shuffle(tuner.configs)  # processes that compile side by side then share the work
        tuner.cache_results = False  # their timings disturb each other, and must not be kept
    combine.configs = [c for c in combine.configs if c.kwargs["BLOCK_H"] >= 1024 and c.num_warps == 4]


def sonic_moe(w, w13, w2, training=False):
    """The steps of its top-k layer after the router; its entry point for given routings is slower."""
    _start_sonic()
    from sonicmoe import functional as sonic

    b13, b2 = (w13 if training else _interleaved(w13)).permute(1, 2, 0), w2.permute(1, 2, 0)

    def call(hidden, weights, ids):
        counts, offsets = ids.new_empty(w.experts), ids.new_empty(w.experts + 1)
        orders = [ids.new_empty(ids.numel()) for _ in range(3)]
        sonic.TC_topk_router_metadata_triton(ids, w.experts, counts, offsets, *orders)
        common = w.top_k, *orders, None, False, sonic.ActivationType.SWIGLU
        rows = sonic._UpProjection.apply(hidden, b13, None, offsets, ids.numel(), *common, not training, training)
        return sonic._DownProjection.apply(*rows, b2, None, weights, offsets, len(ids), *common)

    return call


def _flashinfer_sources() -> Path:
    return Path(*importlib.import_module("flashinfer_sources").__path__)


def _compile(name, source):
    """Builds one of flashinfer's kernels with its flags, once for all processes."""
    import filelock
    import tvm_ffi.libinfo

    library = Path.home() / ".cache" / "moe_dispatch_benchmarks" / f"{name}.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    folders = [_flashinfer_sources() / "csrc", _flashinfer_sources() / "include", *tvm_ffi.libinfo.include_paths()]
    flags = "-std=c++20 -O3 -DNDEBUG -use_fast_math --expt-relaxed-constexpr -static-global-template-stub=false"
    flags += " -gencode=arch=compute_90a,code=sm_90a -shared -Xcompiler=-fPIC -w"
    with filelock.FileLock(library.with_suffix(".lock")):
        if not library.exists():
            code, partial = library.with_suffix(".cu"), library.with_suffix(".partial")
            code.write_text(source)
            subprocess.run(["nvcc", *flags.split(), *(f"-I{f}" for f in folders), code, "-o", partial], check=True)
            partial.rename(library)
    return tvm_ffi.load_module(str(library))


def flashinfer_small_batch(w, w13, w2):
    """flashinfer's specialized fp8 kernel, at the batch sizes that flashinfer gives it."""
    module = _compile("small_batch", '#include "moe_fp8_grouped_smallt_sm90.cu"')
    operands = *peers.fp8_blocks(w13.roll(w.intermediate, 1)), *peers.fp8_blocks(w2)  # up rows first

    def call(hidden, weights, ids):
        if 16 < len(ids) < 256 or len(ids) > 4096:
            raise NotImplementedError("flashinfer declines this batch size")
        size = module.plan_workspace_bytes(len(ids), w.top_k, w.intermediate, w.hidden, w.experts)
        out = torch.empty_like(hidden)
        module.run(hidden, *operands, ids, weights, out, hidden.new_empty(size, dtype=torch.uint8))
        return out

    return call


def _colonels_tactics(w, tokens):
    """Yields (variant, BM, BN, WN, STAGES, RED_STORE, Z_SPLIT): tiles near an expert's rows, in deep pipelines."""
    rows, fp8 = tokens * w.top_k / w.experts, w.quant == "fp8"
    plain = "w8a8" if fp8 else "bf16"
    kinds = [(plain, 0), (f"{plain}_persistent", 0)] + [("w8a8_persistent", 1)] * fp8
    heights = (8, 16) if rows <= 12 else (48, 64) if rows <= 48 else (64, 80, 128)
    for (variant, reduce), bm, (bn, wn) in itertools.product(kinds, heights, ((32, 8), (64, 8), (64, 4))):
        if 2 * w.intermediate % (bn * wn) or (variant != plain and (bm % 16 or wn == 4)):
            continue
        up_bytes = [stages * (bn * wn + bm) * 128 + fp8 * bm * 224 for stages in range(6)]
        down_bytes = [
            stages * bn * wn * 128 + bm * ((bn * wn // 2 + 528) if fp8 else bn * wn + 272) for stages in range(6)
        ]
        depths = [stages for stages in range(2, 6) if max(up_bytes[stages], down_bytes[stages]) <= 224 << 10]
        yield from ((variant, bm, bn, wn, stages, reduce, 1) for stages in depths[-2:])
    if tokens <= 16 and not fp8:  # as far as flashinfer offers its GEMV
        yield from (("bf16_gemv", 64, bn, bn // 16, 4, 0, split) for bn in (32, 64, 128) for split in (1, 2))


@functools.cache
def _colonels_kernel(tactic):
    import jinja2

    variant, *sizes = tactic
    config = dict(zip(("BM", "BN", "WN", "STAGES", "RED_STORE", "Z_SPLIT"), sizes, strict=True), ACTIVATION="SWIGLU")
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(_flashinfer_sources() / "csrc" / "colonels"))
    source = templates.get_template(f"{variant}.jinja").render(
        variant=variant, config=config, arch=90, ratio=2, fp8=variant.startswith("w8a8")
    )
    return _compile("-".join(map(str, tactic)), source)


def flashinfer_colonels(w, w13, w2):
    """Runs both GEMMs in one kernel. flashinfer's own sort needs a download, so SGLang's stands in."""
    peers.start_sglang()
    from sglang.kernels.ops.quantization.fp8_kernel import sglang_per_token_group_quant_fp8
    from sglang.srt.layers.moe.moe_runner.triton_utils.moe_align_block_size import moe_align_block_size

    s13 = s2 = None
    if w.quant == "fp8":
        (w13, s13), (w2, s2) = peers.fp8_blocks(w13), peers.fp8_blocks(w2)
        s13 = _interleaved(s13)
    w13 = _interleaved(w13, 8)

    def prepare(tactic, hidden, weights, ids):
        """Everything before the kernel; returns the output and the launch, which says whether the tactic fits."""
        variant, block, _, _, stages, *_ = tactic
        x, scale = (hidden, None) if s13 is None else sglang_per_token_group_quant_fp8(hidden, 128)
        if variant == "bf16_gemv":
            routing = ids, ids, ids[0, :1]  # it reads only the first
        else:
            slots, experts, count = moe_align_block_size(ids, block, w.experts)
            routing = slots[: len(slots) // block * block], experts, count
        out, stream = torch.zeros_like(hidden), torch.cuda.current_stream().cuda_stream
        arguments = (
            x,
            w13,
            w2,
            *routing,
            weights,
            out,
            scale,
            s13,
            s2,
            None,
            None,
            w.top_k,
            stages,
            1.0,
            0.5,
            False,
            stream,
            0,
        )
        return out, functools.partial(_colonels_kernel(tactic).run, *arguments)

    def fastest(batch):
        tactics = list(_colonels_tactics(w, len(batch[0])))
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(_colonels_kernel, random.Random().sample(tactics, len(tactics))))
        launches = ((tactic, prepare(tactic, *batch)[1]) for tactic in tactics)
        return min((triton.testing.do_bench(go, 2, 10, return_mode="median"), t) for t, go in launches if go())[1]

    def run(tactic, *batch):
        out, launch = prepare(tactic, *batch)
        launch()
        return out

    return _tuned_at_each_size(fastest, run)


def flashinfer_cute_dsl(w, w13, w2):
    """vLLM's default for bf16. Its own tuner tries every pair of tactics, and this one each GEMM's in turn."""
    from flashinfer.fused_moe import cute_dsl_fused_moe_bf16

    w13 = _interleaved(w13.roll(w.intermediate, 1), 32)  # up rows first

    def run(choice, hidden, weights, ids):
        m, (up_n, swizzle), (down_n, cluster, adds_to_output) = choice
        tactic = m, ((m, up_n), swizzle), ((m, down_n), (1, cluster), False)
        return cute_dsl_fused_moe_bf16(
            hidden, ids, weights, w13, w2, w.experts, w.top_k, use_fused_finalize=adds_to_output, tactic=tactic
        )

    def fastest(batch):
        def ms(choice):
            try:
                return triton.testing.do_bench_cudagraph(lambda: run(choice, *batch), rep=1, return_mode="median")
            except ValueError:  # The tile does not fit this layer.
                return math.inf

        ups = list(itertools.product((256, 192, 128, 64), (1, 8, 16)))
        downs = list(itertools.product((256, 128, 64), (1, 2), (False, True)))
        halfway = (min(((m, up, downs[0]) for up in ups), key=ms) for m in (64, 128))
        return min(((m, up, down) for m, up, _ in halfway for down in downs), key=ms)

    return _tuned_at_each_size(fastest, run)


PEERS = {
    "bf16": [torch_grouped_mm, openai_matmul_ogs, flashinfer_colonels, flashinfer_cute_dsl, sonic_moe],
    "fp8": [flashinfer_colonels, flashinfer_small_batch],
    "mxfp4": [openai_matmul_ogs],
}


def for_workload(w):
    """Returns the builders that take it. None is set up for ungated experts or skipped ids."""
    return PEERS.get(w.quant, []) if w.gated and w.ranks == 1 else []
