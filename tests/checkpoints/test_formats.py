"""Each quantized layout loads, decodes to what its writer's library gives, and runs."""

import re

import pytest
import torch
from torch.nn import functional
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import moe_dispatch
from moe_dispatch import Format, load
from moe_dispatch.testing.cases import Case, make_topk, normal
from moe_dispatch.testing.suite.checks import check
from tests.checkpoints import writers
from tests.checkpoints.writers import BLOCK, PROJECTIONS, E, H, I, compressed
from tests.support.backends import DEVICE
from tests.support.shards import assert_shards_hold_the_layer

ROWS, WHOLE, BLOCKS = (Format("e4m3", block) for block in ((1, None), (None, None), (128, 128)))
NVFP4, MXFP4, INT8 = Format("e2m1", (1, 16), "e4m3"), Format("e2m1", (1, 32), "e8m0"), Format("int8", (1, None))
MXFP8 = Format("e4m3", (1, 32))
CHANNEL = {"strategy": "channel", "group_size": None}
STATIC_FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
STATIC_INT8 = {"num_bits": 8, "type": "int", "strategy": "tensor"}


def int4(group):
    return Format("int4", (1, group))


def static_fp8():
    return writers.transformers_fp8("weight_scale", weight_block_size=None, activation_scheme="static")


def nvfp4(quantization=None):
    return writers.by_matrix(writers.nvfp4_matrix, quantization)


def described(checkpoint, **keys):
    checkpoint.config["quantization_config"] |= keys
    return checkpoint


def modelopt_blocks(quantization):
    checkpoint = compressed("FP8_BLOCK")
    checkpoint.config["quantization_config"] = quantization
    checkpoint.tensors |= {name: t[:, None, :, None] for name, t in checkpoint.tensors.items() if "scale" in name}
    return checkpoint


def mixed(algorithm):
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"model.layers": {"quant_algo": algorithm}}}


def mxfp4_under_fp8(key):
    return writers.by_matrix(
        writers.mxfp4_matrix, {"quant_method": "fp8", "weight_block_size": [128, 128], key: "mxfp4"}
    )


# How it is written, its format, the quant that runs it, and whether it has static activation scales.
CASES = {
    "fp8 block": (writers.transformers_fp8, BLOCKS, "fp8", False),
    "fp8 block, 64 rows": (
        lambda: writers.transformers_fp8(weight_block_size=(64, 128)),
        Format("e4m3", (64, 128)),
        "fp8",
        False,
    ),
    "fp8 block, ue8m0": (lambda: writers.transformers_fp8("scale", scale_fmt="ue8m0"), BLOCKS, "fp8", False),
    "fp8 block, ue8m0 bytes": (
        lambda: writers.transformers_fp8("qscale_weight", as_bytes=True, scale_fmt="ue8m0"),
        BLOCKS,
        "fp8",
        False,
    ),
    "fp8 partial blocks": (lambda: writers.block_fp8(hidden=320, intermediate=192), BLOCKS, "fp8", False),
    "fp8 tensor": (lambda: writers.transformers_fp8(weight_block_size=None), WHOLE, "fp8_tensor", False),
    "fp8 tensor, static": (static_fp8, WHOLE, "fp8_tensor", True),
    "ModelOpt fp8": (lambda: writers.modelopt(static_fp8(), "FP8"), WHOLE, "fp8_tensor", True),
    "ModelOpt mixed, fp8": (lambda: writers.modelopt(static_fp8(), "MIXED_PRECISION"), WHOLE, "fp8_tensor", True),
    "ModelOpt fp8 channel": (
        lambda: writers.modelopt(compressed("FP8_DYNAMIC"), "FP8_PER_CHANNEL_PER_TOKEN"),
        ROWS,
        "fp8_channel",
        False,
    ),
    "ModelOpt fp8 blocks": (lambda: modelopt_blocks({"quant_algo": "fp8_pb_wo"}), BLOCKS, "fp8_w8a16", False),
    "ModelOpt mixed, fp8 blocks": (lambda: modelopt_blocks(mixed("FP8_BLOCK_SCALES")), BLOCKS, "fp8", False),
    "ModelOpt mxfp8": (
        lambda: writers.by_matrix(writers.mxfp8_matrix, {"quant_algo": "MXFP8"}),
        MXFP8,
        "fp8_w8a16",
        False,
    ),
    "ModelOpt mixed, mxfp8": (
        lambda: writers.by_matrix(writers.mxfp8_matrix, mixed("MXFP8")),
        MXFP8,
        "fp8_w8a16",
        False,
    ),
    "mxfp8": (
        lambda: writers.by_matrix(
            lambda weight: writers.mxfp8_matrix(weight, "weight_scale_inv"), {"quant_method": "mxfp8"}
        ),
        MXFP8,
        "fp8_w8a16",
        False,
    ),
    "CT fp8 tensor": (lambda: compressed("FP8"), WHOLE, "fp8_tensor", True),
    "CT fp8 channel": (lambda: compressed("FP8_DYNAMIC"), ROWS, "fp8_channel", False),
    "CT fp8 channel, static": (lambda: compressed("FP8_DYNAMIC", inputs=STATIC_FP8), ROWS, "fp8_channel", True),
    "CT fp8 block": (lambda: compressed("FP8_BLOCK"), BLOCKS, "fp8", False),
    "CT w8a8": (lambda: compressed("W8A8"), INT8, "int8", False),
    "CT w8a8, static": (lambda: compressed("W8A8", inputs=STATIC_INT8), INT8, "int8", False),
    "CT w8a8, asymmetric": (
        lambda: compressed("W8A8", inputs=STATIC_INT8 | {"symmetric": False}),
        INT8,
        "w8a16",
        False,
    ),
    "CT w8a16": (lambda: compressed("W8A16", weights=CHANNEL), INT8, "w8a16", False),
    "CT w8a16, groups": (lambda: compressed("W8A16"), Format("int8", (1, 128)), "w8a16", False),
    "CT int4": (lambda: compressed("W4A16", weights={"group_size": 32}), int4(32), "w4a16", False),
    "CT int4, asymmetric": (lambda: compressed("W4A16_ASYM"), int4(128), "w4a16", False),
    "CT int4, padded words": (
        lambda: compressed("W4A16_ASYM", weights=CHANNEL, hidden=36, intermediate=20),
        int4(None),
        "w4a16",
        False,
    ),
    "CT int4, weight order": (lambda: compressed("W4A16", weights={"actorder": "weight"}), int4(128), "w4a16", False),
    "CT w4afp8": (lambda: compressed("W4AFP8"), int4(128), "w4a8", False),
    "CT w4afp8, packed": (lambda: compressed("W4AFP8", format="pack-quantized"), int4(128), "w4a8", False),
    "CT int4, fp8 inputs in groups": (
        lambda: compressed(
            "W4AFP8", inputs={"num_bits": 8, "type": "float", "strategy": "group", "group_size": 128, "dynamic": True}
        ),
        int4(128),
        "w4a16",
        False,
    ),
    "CT int4, int8 inputs": (lambda: compressed("W4A8"), int4(128), "w4a16", False),
    "W4AFP8": (writers.w4afp8, int4(128), "w4a8", True),
    "W4AFP8, mixed": (lambda: writers.modelopt(writers.w4afp8(), "MIXED_PRECISION"), int4(128), "w4a8", True),
    "GPTQ": (writers.gptq, int4(32), "w4a16", False),
    "GPTQ, symmetric rows": (lambda: writers.gptq(-1, sym=True), int4(None), "w4a16", False),
    "GPTQ v2": (lambda: writers.gptq(checkpoint_format="gptq_v2"), int4(32), "w4a16", False),
    "GPTQ, symmetric, with v2's zeros": (
        lambda: described(writers.gptq(sym=True, checkpoint_format="gptq_v2"), checkpoint_format="gptq"),
        int4(32),
        "w4a16",
        False,
    ),
    "GPTQ v2, symmetric, with v1's zeros": (
        lambda: described(writers.gptq(sym=True), checkpoint_format="gptq_v2"),
        int4(32),
        "w4a16",
        False,
    ),
    "GPTQ, 8 bits": (lambda: writers.gptq(sym=True, bits=8), Format("int8", (1, 32)), "w8a16", False),
    "GPTQ, by module": (
        lambda: described(writers.gptq(), group_size=128, dynamic={"-:.*attn": {}, "+:.*_proj": {"group_size": 32}}),
        int4(32),
        "w4a16",
        False,
    ),
    "AutoRound": (lambda: writers.auto_round(writers.gptq(sym=True), "auto_round:auto_gptq"), int4(32), "w4a16", False),
    "AutoRound, v1's zeros": (
        lambda: writers.auto_round(writers.gptq(), "auto_round:auto_gptq"),
        int4(32),
        "w4a16",
        False,
    ),
    "AutoRound, bare": (
        lambda: writers.auto_round(writers.gptq(checkpoint_format="gptq_v2"), "auto_round"),
        int4(32),
        "w4a16",
        False,
    ),
    "AutoRound as AWQ": (lambda: writers.auto_round(writers.awq(), "auto_round:auto_awq"), int4(64), "w4a16", False),
    "AWQ": (writers.awq, int4(64), "w4a16", False),
    "ModelOpt nvfp4": (lambda: nvfp4({"quant_method": "modelopt", "quant_algo": "NVFP4"}), NVFP4, "nvfp4", True),
    "ModelOpt nvfp4, own file": (lambda: writers.modelopt(nvfp4(), "NVFP4"), NVFP4, "nvfp4", True),
    "ModelOpt mixed, nvfp4": (lambda: writers.modelopt(nvfp4(), "MIXED_PRECISION"), NVFP4, "nvfp4", True),
    "ModelOpt nvfp4 weights": (lambda: writers.modelopt(nvfp4(), "W4A16_NVFP4"), NVFP4, "nvfp4", False),
    "ModelOpt mixed, nvfp4 weights": (
        lambda: nvfp4(
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {f"{BLOCK}experts": {"quant_algo": "W4A16_NVFP4"}}}
        ),
        NVFP4,
        "nvfp4",
        False,
    ),
    "nvfp4 under fp8": (lambda: nvfp4({"quant_method": "fp8", "moe_quant_algo": "NVFP4"}), NVFP4, "nvfp4", True),
    "CT nvfp4": (lambda: compressed("NVFP4"), NVFP4, "nvfp4", True),
    "CT nvfp4 weights": (lambda: compressed("NVFP4A16"), NVFP4, "nvfp4", False),
    "CT mxfp4": (lambda: compressed("MXFP4A16"), MXFP4, "mxfp4", False),
    "MiMo mxfp4": (lambda: mxfp4_under_fp8("store_dtype"), MXFP4, "mxfp4", False),
    "Ling mxfp4": (lambda: mxfp4_under_fp8("routed_experts_quant_method"), MXFP4, "mxfp4", False),
    "ERNIE mxfp4": (lambda: mxfp4_under_fp8("expert_dtype"), MXFP4, "mxfp4", False),
    "DeepSeek-V4 fp4": (writers.deepseek_v4_fp4, MXFP4, "mxfp4", False),
}
# The largest relative rounding of an activation; int8's is relative to the row's largest.
ACTIVATION_ROUNDING = {None: 2.0**-17, "int8": 2.0**-6, "e4m3": 2.0**-4, "e2m1": 2.0**-2}


def assert_decodes_to(stored, wanted):
    """Bit for bit. The three factors of nvfp4 may be multiplied in either order, which can move the last bits."""
    got = stored.dequantize(torch.float32)
    if stored.format != NVFP4:
        assert torch.equal(got.to(wanted.dtype), wanted)
        return
    below, above = ((got * (1 + sign * 2.0**-21)).abs().to(wanted.dtype) for sign in (-1, 1))
    assert ((below <= wanted.abs()) & (wanted.abs() <= above) & (got.sign() == wanted.sign())).all()


def input_scale(checkpoint, expert, projections):
    pattern = re.compile(rf"experts\.{expert}\.({projections})\.input.*scale")
    found = {name: tensor.float() for name, tensor in checkpoint.tensors.items() if pattern.search(name)}
    return max(1 / scale if "global" in name else scale for name, scale in found.items()).item()


@pytest.mark.parametrize("case", CASES)
def test_a_layout(tmp_path, case):
    write, format, quant, is_static = CASES[case]
    checkpoint = write()
    weights = load(checkpoint.save(tmp_path), 1)
    assert (weights.format, weights.scheme(None).name) == (format, quant)
    for projection, name in zip(weights.projections(), PROJECTIONS, strict=True):
        assert_decodes_to(projection.weight, checkpoint.stacked(name))
    assert all(tensor.is_contiguous() for tensor in weights.tensors())
    assert (weights.input_scales is not None) == is_static
    if is_static:
        for scales, names in zip(weights.input_scales, ("gate_proj|up_proj|w1|w3", "down_proj|w2"), strict=True):
            assert scales.tolist() == [input_scale(checkpoint, expert, names) for expert in range(E)]
    assert_shards_hold_the_layer(weights, 2, "experts")
    assert_shards_hold_the_layer(weights, min(2, -(-weights.w2.shape[2] // (format.block[1] or 1))), "intermediate")

    gate, up, down = (projection.weight.dequantize(torch.float32) for projection in weights.projections())
    hidden, scores = torch.randn(16, down.shape[1]), torch.rand(16, E)
    rows = (functional.silu(hidden @ gate.mT) * (hidden @ up.mT)) @ down.mT
    wanted = torch.einsum("eth,te->th", rows, scores)
    got = moe_dispatch.run(hidden, weights, (scores, torch.arange(E).expand(16, E)))
    rounded_to = moe_dispatch.explain(weights, tokens=16, k=E).activation_format
    allowed = 3**0.5 * ACTIVATION_ROUNDING[rounded_to and rounded_to.element]  # through gate, up and down
    assert (got - wanted).norm() < allowed * wanted.norm()


@pytest.mark.parametrize("case", ["GPTQ", "AWQ", "fp8 partial blocks", "CT w8a8", "CT nvfp4", "DeepSeek-V4 fp4"])
def test_what_is_loaded_runs_on_the_kernels(tmp_path, case, all_backends):
    weights = load(CASES[case][0]().save(tmp_path), 1, device=DEVICE)
    check(Case(normal(5, weights.w2.shape[1]).to(weights.dtype), weights, *make_topk(5, E, 2)), "triton")


def test_gptqs_lowest_zero_point_wraps_around(tmp_path):
    checkpoint = writers.gptq()
    checkpoint.tensors[f"{BLOCK}experts.0.down_proj.qzeros"].fill_(-1)
    assert (load(checkpoint.save(tmp_path), 1).w2.zero_points[0] == -8).all()


@pytest.mark.parametrize(
    "case, is_pair",
    [("fp8 block", False), ("CT int4", False), ("fp8 partial blocks", True), ("fp8 tensor", True), ("CT nvfp4", True)],
)
def test_gate_and_up_are_one_tensor_unless_their_scales_forbid_it(tmp_path, case, is_pair):
    assert isinstance(load(CASES[case][0]().save(tmp_path), 1).w13, tuple) == is_pair


def test_a_symmetric_checkpoint_keeps_no_zero_points_and_no_wider_scales(tmp_path):
    weights = load(writers.gptq(sym=True).save(tmp_path), 1)
    assert weights.nbytes == 3 * E * H * I // 2 + 3 * E * H * I // 32 * 2


def test_a_layer_that_was_left_unquantized(tmp_path):
    checkpoint = writers.unquantized()
    checkpoint.config["quantization_config"] = {"quant_method": "fp8", "ignored_layers": ["model.layers.1.mlp"]}
    assert torch.equal(load(checkpoint.save(tmp_path), 1).w2, checkpoint.stacked("down_proj"))


@pytest.mark.parametrize("target", [r"re:.*\.experts\.", "Linear"])
def test_the_config_group_is_the_one_that_targets_the_experts(tmp_path, target):
    checkpoint = compressed("W8A8")
    groups = checkpoint.config["quantization_config"]["config_groups"]
    other = "re:.*self_attn" if target == "Linear" else "Linear"
    groups["group_1"] = groups["group_0"] | {"targets": [target]}
    groups["group_0"] = groups["group_0"] | {"targets": [other], "input_activations": None}
    assert load(checkpoint.save(tmp_path), 1).scheme(None).name == "int8"


def test_a_quantization_config_under_text_config(tmp_path):
    checkpoint = writers.transformers_fp8()
    checkpoint.config = {"model_type": "kimi_k25", "text_config": checkpoint.config | {"dtype": "float16"}}
    weights = load(checkpoint.save(tmp_path), 1)
    assert (weights.format, weights.dtype) == (BLOCKS, torch.float16)


def test_gpt_oss_mxfp4(tmp_path):
    config = {"model_type": "gpt_oss", "num_local_experts": E, "quantization_config": {"quant_method": "mxfp4"}}
    checkpoint, wanted = writers.Checkpoint(config), {}
    for name, rows in (("gate_up_proj", 128), ("down_proj", 64)):  # I = H, as in the real model
        packed, _ = writers.mxfp4_matrix(torch.randn(E, rows, 64))
        blocks, scales = packed["weight"].view(torch.uint8).view(E, rows, 2, 16), packed["scale"].view(torch.uint8)
        parts = {"blocks": blocks, "scales": scales.view(E, rows, 2), "bias": torch.randn(E, rows).bfloat16()}
        checkpoint.tensors |= {f"{BLOCK}experts.{name}_{suffix}": part for suffix, part in parts.items()}
        wanted[name] = convert_moe_packed_tensors(blocks, parts["scales"]).mT, parts["bias"]
    weights = load(checkpoint.save(tmp_path), 1, experts=[2, 0])
    assert weights.format == MXFP4 and weights.interleaved
    loaded = ((weights.w13, weights.bias13), (weights.w2, weights.bias2))
    for (stored, bias), (values, wanted_bias) in zip(loaded, wanted.values(), strict=True):
        assert_decodes_to(stored, values[[2, 0]])
        assert torch.equal(bias, wanted_bias[[2, 0]])
    assert_shards_hold_the_layer(weights, 2, "intermediate")
    assert weights.shard(1, 2).expert_map.tolist() == [0] + [-1] * (E - 1)


def test_llama4_nvfp4_is_fused_and_transposed_with_its_scales(tmp_path):
    config = {"model_type": "llama4_text", "num_local_experts": E}
    checkpoint, wanted = writers.modelopt(writers.Checkpoint(config), "NVFP4"), []
    for name, shape in (("gate_up_proj", (2 * I, H)), ("down_proj", (H, I))):  # 2I = H
        tensors, values = writers.nvfp4_matrix(torch.randn(E * shape[0], shape[1]))
        for suffix, tensor in tensors.items():
            full = f"model.layers.1.feed_forward.experts.{name}" + f"_{suffix}" * (suffix != "weight")
            checkpoint.tensors[full] = tensor.unflatten(0, (E, -1)).mT if tensor.dim() else tensor
        wanted += values.view(E, *shape).chunk(2 if name == "gate_up_proj" else 1, 1)
    for projection, values in zip(load(checkpoint.save(tmp_path), 1).projections(), wanted, strict=True):
        assert_decodes_to(projection.weight, values)


@pytest.mark.parametrize("preset", ["FP8_BLOCK", "FP8", "W8A8", "W4A16_ASYM", "NVFP4"])
def test_a_wide_shared_expert_is_cut_into_experts_of_the_routed_size(tmp_path, preset):
    checkpoint = compressed(preset, shared=2)
    weights = load(checkpoint.save(tmp_path), 1, shared=True)
    assert weights.shared == 2
    for projection, name in zip(weights.projections(), PROJECTIONS, strict=True):
        pieces = checkpoint.values[f"{BLOCK}shared_experts.{name}"].chunk(2, int(name == "down_proj"))
        assert_decodes_to(projection.weight, torch.cat([checkpoint.stacked(name), torch.stack(pieces)]))


@pytest.mark.parametrize("write", [writers.unquantized, static_fp8], ids=["one w13", "a pair"])
def test_biases_of_separate_experts(tmp_path, write):
    checkpoint = write()
    biases = {name: torch.randn(E, H if name == "down_proj" else I) for name in PROJECTIONS}
    checkpoint.tensors |= {f"{BLOCK}experts.{e}.{name}.bias": biases[name][e] for name in biases for e in range(E)}
    for projection, bias in zip(load(checkpoint.save(tmp_path), 1).projections(), biases.values(), strict=True):
        assert torch.equal(projection.bias, bias)
