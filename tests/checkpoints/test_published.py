"""Tiny rebuilds of published checkpoints whose configs or tensors are out of the ordinary."""

import pytest
import torch
import transformers

from moe_dispatch import Activation, InvalidInputError, load, run
from tests.checkpoints import writers
from tests.checkpoints.test_checkpoint import in_memory
from tests.checkpoints.test_configs import nested
from tests.checkpoints.test_families import (
    DEEPSEEK,
    HIDDEN,
    LOCAL,
    QWEN,
    SIZES,
    assert_close,
    block_of,
    routed_part,
    saved_layer,
)
from tests.checkpoints.test_formats import NVFP4, WHOLE, assert_decodes_to, nvfp4, static_fp8
from tests.checkpoints.writers import BLOCK, PROJECTIONS, E, H, I

STEP = {"n_routed_experts": 8, "moe_intermediate_size": 16, "mlp_layer_types": ["sparse"] * 2, "head_dim": 16}
WITHOUT_ROUTER = {
    "lfm2_moe": QWEN | {"num_dense_layers": 1, "layer_types": ["full_attention"] * 2},
    "minimax_m3_vl_text": LOCAL | {"shared_intermediate_size": 16, "swiglu_limit": 2.0, "swiglu_alpha": 1.3},
    "mistral4": DEEPSEEK,
}


@torch.no_grad()
@pytest.mark.parametrize("model_type", WITHOUT_ROUTER)
def test_the_experts_match_transformers(tmp_path, model_type):
    block = block_of(saved_layer(tmp_path, model_type, WITHOUT_ROUTER[model_type]))
    hidden, ids, scores, wanted = routed_part(block, torch.randn(64, HIDDEN))
    assert_close(run(hidden, load(tmp_path, 1), (scores, ids)), wanted)


@pytest.mark.parametrize(
    "outer, inner, activation",
    [
        ({"model_type": "deepseek_v41"}, {"swiglu_limit": 9.0}, Activation(limit=9.0)),
        ({"model_type": "deepseek_ref"}, {}, Activation(limit=10.0)),
        (
            {"model_type": "minimax_m3_vl"},
            {"model_type": "minimax_m2", "hidden_act": "swigluoai", "swiglu_alpha": 1.5, "swiglu_limit": 6.0},
            Activation(alpha=1.5, limit=6.0, up_offset=1.0),
        ),
    ],
)
def test_a_familys_clamp_is_read(outer, inner, activation):
    written = writers.unquantized(hidden=16, intermediate=8)
    del written.config["hidden_act"]
    assert in_memory(nested(written, outer, inner)).read_layer(1).activation == activation


@torch.no_grad()
def test_step_clamps_each_layer_as_transformers_does(tmp_path):
    text = SIZES | STEP | {"swiglu_limits": [0, 2], "swiglu_limits_shared": [0, 16]}
    vision = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
    config = transformers.Step3p7Config(text_config=text, vision_config=vision)
    model = transformers.Step3p7ForConditionalGeneration(config)
    for tensor in model.parameters():
        tensor.normal_(std=0.7)  # reaches past the clamp
    model.save_pretrained(tmp_path)
    for number, layer in enumerate(model.model.language_model.layers):
        hidden, ids, scores, wanted = routed_part(layer.mlp, torch.randn(64, HIDDEN))
        weights = load(tmp_path, number)
        assert_close(run(hidden, weights, (scores, ids)), wanted)
        assert weights.shared_undecided


@pytest.mark.parametrize("write", [writers.block_fp8, lambda: writers.modelopt(nvfp4(), "NVFP4")])
def test_step_stacks_each_quantized_projection(write):
    written = write()
    written.config |= {"model_type": "step3p5", "swiglu_limits": [0.0, 7.0]}
    written.tensors = {
        name.replace("mlp.experts.0", "moe"): torch.stack(
            [written.tensors[name.replace(".0.", f".{e}.")] for e in range(E)]
        )
        for name in written.tensors
        if ".experts.0." in name
    }
    checkpoint = in_memory(written)
    weights = checkpoint.read_layer(1)
    assert weights.activation == Activation(limit=7.0, clamp_after=True)
    assert not weights.shared_undecided and not checkpoint.quantized_linears()
    for name, projection in zip(PROJECTIONS, weights.projections(), strict=True):
        assert_decodes_to(projection.weight, written.stacked(name))
    written.config["swiglu_limits"] = [7.0]
    with pytest.raises(InvalidInputError, match="swiglu_limits has no entry for layer 1"):
        in_memory(written).read_layer(1)


def test_mistral_small_4_is_fused_static_fp8():
    quantization = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    text = {"model_type": "mistral4", "n_routed_experts": E, "moe_intermediate_size": I}
    written = writers.Checkpoint({"model_type": "mistral3", "text_config": text, "quantization_config": quantization})
    wanted = []
    for name, shape in (("gate_up_proj", (E, 2 * I, H)), ("down_proj", (E, H, I))):
        data, scales = torch.randn(shape).to(torch.float8_e4m3fn), torch.rand(E, 1, 1)
        parts = {"": data, "_scale_inv": scales, "_activation_scale": torch.full((E,), 0.5)}
        written.tensors |= {f"language_model.{BLOCK}experts.{name}{suffix}": part for suffix, part in parts.items()}
        wanted.append(data.float() * scales)
    weights = in_memory(written).read_layer(1)
    assert weights.format == WHOLE and [scale.item() for scale in weights.input_scales] == [0.5, 0.5]
    assert all(map(torch.equal, weights.dequantize(torch.float32).matrices(), wanted))


@pytest.mark.parametrize("pattern", [r"model.layers.0.self_attn.o_proj", r"self_attn\.o_.*"])
def test_auto_rounds_extra_config_gives_a_linear_its_own_bits(pattern):
    written, wide = writers.auto_round(writers.gptq(sym=True), "auto_round:auto_gptq"), writers.gptq(64, bits=8)
    written.config["quantization_config"]["extra_config"] = {pattern: {"bits": 8, "group_size": 64, "sym": False}}
    first, linear = f"{BLOCK}experts.0.up_proj", "model.layers.0.self_attn.o_proj"
    written.tensors |= {name.replace(first, linear): t for name, t in wide.tensors.items() if name.startswith(first)}
    assert torch.equal(in_memory(written).decode(linear, torch.float16), wide.values[first])
    assert_decodes_to(in_memory(written).read_experts(1).w2, written.stacked("down_proj"))


@pytest.mark.parametrize("in_files, target", [("w1 w3 w2", "(gate|up|down)_proj"), (" ".join(PROJECTIONS), "w[123]")])
def test_a_target_may_spell_the_projections_the_other_way(in_files, target):
    written = writers.compressed("NVFP4")
    for old, new in zip(("model.", "mlp", *PROJECTIONS), ("", "ffn", *in_files.split()), strict=True):
        written.tensors = {name.replace(old, new): tensor for name, tensor in written.tensors.items()}
    groups = written.config["quantization_config"]["config_groups"]
    groups["group_0"]["targets"] = [f"re:.*ffn.*{target}$"]
    groups["group_1"] = {"targets": ["re:.*attn.*"], "weights": {"num_bits": 8, "type": "float", "strategy": "channel"}}
    assert in_memory(written).read_experts(1).format == NVFP4


@pytest.mark.parametrize("idle", [0, 2])
@pytest.mark.parametrize("write, algorithm", [(nvfp4, "NVFP4"), (static_fp8, "FP8")])
def test_an_uncalibrated_expert_leaves_the_layers_activations_unquantized(write, algorithm, idle):
    written = writers.modelopt(write(), algorithm)
    for name in PROJECTIONS:
        del written.tensors[f"{BLOCK}experts.{idle}.{name}.input_scale"]
    weights = in_memory(written).read_experts(1)
    assert weights.input_scales is None and weights.scheme(None).activations is None
    assert_decodes_to(weights.w2, written.stacked("down_proj"))
