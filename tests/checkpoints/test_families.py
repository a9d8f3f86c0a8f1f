"""Models saved by transformers load, and compute what their own modules do."""

import json
import pickle

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from moe_dispatch import Activation, UnsupportedError, load, run
from moe_dispatch.checkpoints.families import FAMILIES
from tests.checkpoints import writers
from tests.support import granite

HIDDEN, EXPERTS = 32, 12  # more than ten, whose names sort wrongly as text
SIZES = {
    "vocab_size": 8,
    "hidden_size": HIDDEN,
    "intermediate_size": 16,  # 2I = H, so that gate_up_proj is square
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LOCAL = {"num_local_experts": EXPERTS}
QWEN = {"num_experts": EXPERTS, "moe_intermediate_size": 16}
QWEN_SHARED = QWEN | {"shared_expert_intermediate_size": 16, "layer_types": ["full_attention"] * 2, "head_dim": 16}
ROUTED = {"n_routed_experts": EXPERTS, "moe_intermediate_size": 16, "routed_scaling_factor": 2.5}
GROUPED = ROUTED | {"n_group": 4, "topk_group": 2}
DEEPSEEK = GROUPED | {"first_k_dense_replace": 1, "kv_lora_rank": 8, "q_lora_rank": 8, "n_shared_experts": 2}
INDEXED = DEEPSEEK | {"index_n_heads": 2, "index_head_dim": 64}
V4 = ROUTED | {"head_dim": 16, "q_lora_rank": 8, "o_lora_rank": 8, "o_groups": 2, "index_n_heads": 2}
NEMOTRON = GROUPED | {"layers_block_type": ["mlp", "moe"], "moe_shared_expert_intermediate_size": 32}
GEMMA = QWEN | {"enable_moe_block": True, "top_k_experts": 3, "vocab_size_per_layer_input": 8}
LLAMA = LOCAL | {"intermediate_size_mlp": 16, "head_dim": 16}
MODELS = {
    "deepseek_v2": DEEPSEEK,
    "deepseek_v2 grouped": DEEPSEEK | {"topk_method": "group_limited_greedy"},
    "deepseek_v3": DEEPSEEK,
    "deepseek_v3 unnormalized": DEEPSEEK | {"norm_topk_prob": False, "n_group": 1, "topk_group": 1},
    "deepseek_v32": INDEXED,
    "deepseek_v4": V4 | {"mlp_layer_types": ["hash_moe", "moe"], "swiglu_limit": 2.0},
    "glm4_moe": DEEPSEEK,
    "glm4_moe_lite": DEEPSEEK,
    "glm_moe_dsa": INDEXED,
    "gpt_oss": LOCAL | {"intermediate_size": HIDDEN, "head_dim": 16},
    "granitemoe": LOCAL,
    "granitemoehybrid": LOCAL | {"layer_types": ["attention"] * 2, "mamba_n_heads": 2},
    "granitemoeshared": LOCAL | {"shared_intermediate_size": 16},
    "minimax_m2": LOCAL | {"head_dim": 16},
    "mixtral": LOCAL,
    "mixtral gelu": LOCAL | {"hidden_act": "gelu"},
    "mixtral gelu_new": LOCAL | {"hidden_act": "gelu_new"},
    "mixtral relu2": LOCAL | {"hidden_act": "relu2"},
    "nemotron_h": NEMOTRON,
    "olmoe": {"num_experts": EXPERTS},
    "qwen2_moe": QWEN_SHARED,
    "qwen3_5_moe_text": QWEN_SHARED,
    "qwen3_moe": QWEN,
    "qwen3_moe normalized": QWEN | {"norm_topk_prob": True},
    "qwen3_next": QWEN_SHARED,
    "qwen4_exp_text": QWEN_SHARED | {"layer_types": ["linear_attention"] * 2},
    "qwen3_vl_moe_text": QWEN | {"head_dim": 16},
}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def saved_layer(folder, model_type, options, **saving):
    """Saves a tiny model, and returns its layer 1."""
    config = AutoConfig.for_model(model_type, **SIZES | options)
    kind = AutoModel if model_type in ("qwen3_vl_moe_text", "mistral4") else AutoModelForCausalLM
    model = kind.from_config(config, experts_implementation="eager", dtype=torch.float32).eval()
    layer = getattr(model, "model", model).layers[1]
    for name, tensor in layer.state_dict().items():
        if tensor.is_floating_point():
            tensor.normal_(std=0.7 if "experts" in name else 0.2)  # reaches past the clamps
    model.save_pretrained(folder, **saving)
    return layer


def block_of(layer):
    return next(module for module in layer.children() if hasattr(module, "experts"))


def routed_part(block, hidden):
    """What goes into the block's experts, and what comes out."""
    seen = []
    hook = block.experts.register_forward_hook(lambda _, inputs, out: seen.extend((*inputs, out)))
    block(hidden[None])
    hook.remove()
    return seen


def assert_close(got, wanted):
    assert (got - wanted).norm() < 1e-5 * wanted.norm()


@pytest.mark.parametrize("case", MODELS)
def test_the_router_and_the_experts_match_transformers(tmp_path, case):
    model_type = case.split()[0]
    block, hidden = block_of(saved_layer(tmp_path, model_type, MODELS[case])), torch.randn(64, HIDDEN)
    weights = load(tmp_path, 1)
    assert_close(run(hidden, weights, weights.router(hidden)), routed_part(block, hidden)[-1])
    if FAMILIES[model_type.removesuffix("_text")].shared_key:
        whole = load(tmp_path, 1, shared=True)
        assert_close(run(hidden, whole, whole.router(hidden)), block(hidden[None])[0])
    else:
        with pytest.raises(UnsupportedError, match="shared=True needs"):
            load(tmp_path, 1, shared=True)


def test_every_family_with_a_router_is_tested():
    tested = {case.split()[0].removesuffix("_text") for case in MODELS}
    assert {name for name, family in FAMILIES.items() if family.router} == tested | {"kimi_k2"}
    assert FAMILIES["kimi_k2"] is FAMILIES["deepseek_v3"]  # as transformers reads it


@pytest.mark.parametrize("model_type", ["mixtral", "granitemoe", "nemotron_h", "deepseek_v4", "qwen3_vl_moe_text"])
def test_the_names_that_transformers_uses_in_memory(tmp_path, model_type):
    block = block_of(saved_layer(tmp_path, model_type, MODELS[model_type], save_original_format=False))
    weights, hidden = load(tmp_path, 1), torch.randn(64, HIDDEN)
    assert_close(run(hidden, weights, weights.router(hidden)), routed_part(block, hidden)[-1])


def test_qwen3_vl_as_published_is_transposed_and_has_a_vision_tower(tmp_path):
    block = block_of(saved_layer(tmp_path / "text", "qwen3_vl_moe_text", MODELS["qwen3_vl_moe_text"]))
    config = {"model_type": "qwen3_vl_moe", "text_config": json.loads((tmp_path / "text/config.json").read_text())}
    tensors = {
        f"model.{stack}.layers.1.mlp.{name}": tensor.mT if "experts" in name else tensor
        for name, tensor in block.state_dict().items()
        for stack in ("language_model", "visual", "mtp")
    }
    weights, hidden = load(writers.Checkpoint(config, tensors).save(tmp_path), 1), torch.randn(64, HIDDEN)
    assert weights.w13.is_contiguous() and weights.w2.is_contiguous()
    assert_close(run(hidden, weights, weights.router(hidden)), routed_part(block, hidden)[-1])


@pytest.mark.parametrize("model_type", ["deepseek_v3", "qwen3_moe", "gpt_oss"])
def test_bf16_logits_are_computed_as_transformers_does(tmp_path, model_type):
    saved_layer(tmp_path / "fp32", model_type, MODELS[model_type])
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "fp32", dtype=torch.bfloat16)
    model.save_pretrained(tmp_path)
    hidden = torch.randn(64, HIDDEN).bfloat16()
    _, _, scores, _ = routed_part(block_of(model.model.layers[1]), hidden)
    got = load(tmp_path, 1).router(hidden).weights
    rounding = 2.0**-20 if scores.dtype == torch.float32 else 2.0**-8
    torch.testing.assert_close(got.sort().values, scores.float().sort().values, rtol=rounding, atol=0)


def test_llama4s_weights_say_that_it_weights_the_input(tmp_path):
    block = block_of(saved_layer(tmp_path, "llama4_text", LLAMA))
    weights, hidden = load(tmp_path, 1, shared=True), torch.randn(64, HIDDEN)
    assert weights.router is None
    scores, ids = block.router(hidden)[0].topk(3)
    for options in ({}, {"weight_on_input": True}):
        assert_close(run(hidden, weights, (scores, ids), **options), block(hidden)[0])


@pytest.mark.parametrize(
    "model_type, options",
    [
        ("gemma4_text", GEMMA),
        ("phimoe", LOCAL),  # not a listed family
    ],
)
def test_experts_without_a_router(tmp_path, model_type, options):
    layer = saved_layer(tmp_path, model_type, options)
    experts = layer.experts if hasattr(layer, "experts") else block_of(layer).experts
    weights, hidden, (scores, ids) = load(tmp_path, 1), torch.randn(64, HIDDEN), torch.rand(64, EXPERTS).topk(3)
    assert weights.router is None
    assert_close(run(hidden, weights, (scores, ids)), experts(hidden, ids, scores))


def test_latent_experts_are_routed_by_the_full_hidden_state(tmp_path):
    block = block_of(saved_layer(tmp_path, "nemotron_h", NEMOTRON | {"moe_latent_size": 24}))
    weights, hidden = load(tmp_path, 1), torch.randn(64, HIDDEN)
    latent, *_, wanted = routed_part(block, hidden)
    assert_close(run(latent, weights, weights.router(hidden)), wanted)
    with pytest.raises(UnsupportedError, match="moe_latent_size"):
        load(tmp_path, 1, shared=True)


@pytest.mark.parametrize(
    "case, layer, changes",
    [
        ("deepseek_v4", 0, {}),  # by token id
        ("deepseek_v2", 1, {"norm_topk_prob": True}),
        ("deepseek_v3", 1, {"scoring_func": "softmax"}),
    ],
)
def test_no_router_for_a_rule_that_is_not_the_tested_one(tmp_path, case, layer, changes):
    saved_layer(tmp_path, case, MODELS[case] | changes)
    assert load(tmp_path, layer).router is None


def test_the_soft_capped_activation(tmp_path):
    checkpoint = writers.unquantized()
    checkpoint.config |= {"model_type": "kimi_linear", "hidden_act": "situ"}
    checkpoint.config |= {"activation_situ_beta": 4, "activation_situ_linear_beta": 25.0}
    assert load(checkpoint.save(tmp_path), 1).activation == Activation(gate_cap=4, up_cap=25)


@pytest.mark.parametrize("model_type", ["deepseek_v3", "gpt_oss"])
def test_subsets_of_experts_add_up_to_the_layer(tmp_path, model_type):
    block = block_of(saved_layer(tmp_path, model_type, MODELS[model_type], max_shard_size="20KB"))
    assert (tmp_path / "model.safetensors.index.json").exists()
    subsets = ([11, 2], range(3, 11), torch.tensor([0, 1]))
    parts, hidden = [load(tmp_path, 1, experts=ids) for ids in subsets], torch.randn(64, HIDDEN)
    assert [len(part.w2) for part in parts] == [2, 8, 2]
    assert_close(sum(run(hidden, part, part.router(hidden)) for part in parts), routed_part(block, hidden)[-1])


def test_the_router_follows_the_weights(tmp_path):
    saved_layer(tmp_path, "deepseek_v3", DEEPSEEK)
    weights, hidden = load(tmp_path, 1), torch.randn(2, 5, HIDDEN)
    for other in (weights.quantize("fp8"), pickle.loads(pickle.dumps(weights))):
        assert torch.equal(other.router(hidden).ids, weights.router(hidden).ids)
    for moved in (weights.to("meta"), load(tmp_path, 1, device="meta", experts=[1])):
        assert moved.w2.is_meta and moved.router.weight.is_meta and moved.router.bias.is_meta


@pytest.mark.granite
def test_every_layer_of_granite_matches_transformers():
    folder = snapshot_download(granite.NAME, allow_patterns=["config.json", "model*"])
    model = AutoModelForCausalLM.from_pretrained(granite.NAME, dtype=torch.bfloat16, experts_implementation="eager")
    hidden = torch.randn(32, model.config.hidden_size)
    for number, layer in enumerate(model.model.layers):
        weights = load(granite.NAME if number == granite.LAYER else folder, number)
        assert weights.dtype == torch.bfloat16
        block, layer.block_sparse_moe = layer.block_sparse_moe.float(), None  # one fp32 layer at a time
        got = run(hidden, weights.dequantize(torch.float32), weights.router(hidden))
        assert_close(got, block(hidden[None])[0])
