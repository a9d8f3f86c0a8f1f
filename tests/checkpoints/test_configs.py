"""A config is read as transformers reads it, or refused."""

import copy
import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig

from moe_dispatch import Activation, InvalidInputError, MoEDispatchError, UnsupportedError, load, run
from tests.checkpoints import writers
from tests.checkpoints.test_families import (
    GEMMA,
    HIDDEN,
    LLAMA,
    MODELS,
    NEMOTRON,
    assert_close,
    block_of,
    routed_part,
    saved_layer,
)

ABSENT = object()
# Every family is given every key, its own or not.
VALUES = {
    "hidden_act": ["gelu"],
    "hidden_activation": ["relu2"],
    "mlp_hidden_act": ["gelu"],
    "swiglu_limit": [0.5],
    "swiglu_alpha": [1.0],
    "norm_topk_prob": [True, False],
    "scoring_func": ["sigmoid", "softmax"],
    "topk_method": ["group_limited_greedy", "noaux_tc"],
    "routed_scaling_factor": [3.0],
    "n_group": [3],
    "topk_group": [1],
    "num_experts_per_tok": [2],
    "moe_latent_size": [],
}


def rewrite(folder, config):
    (folder / "config.json").write_text(json.dumps({key: v for key, v in config.items() if v is not ABSENT}))
    return folder


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def rebuilt(block, folder):
    """Returns the block with the settings that transformers reads from the folder."""
    config = AutoConfig.from_pretrained(folder, experts_implementation="eager")
    twin = type(block)(config, 1) if config.model_type == "deepseek_v4" else type(block)(config)
    twin.load_state_dict(block.state_dict())
    return twin.eval()


@pytest.mark.parametrize("case", [case for case in MODELS if " " not in case])
@torch.no_grad()
def test_each_key_changed_null_or_absent(tmp_path, case):
    block, hidden = block_of(saved_layer(tmp_path, case, MODELS[case])), torch.randn(16, HIDDEN)
    saved, compared, different = config_of(tmp_path), 0, []
    for key, values in VALUES.items():
        if case == "gpt_oss" and key.startswith("swiglu") and not hasattr(transformers.GptOssConfig, key):
            continue  # Older releases ignore what the checkpoint says.
        for value in (*values, None, ABSENT) if key in saved else values:
            rewrite(tmp_path, saved | {key: value})
            try:
                weights = load(tmp_path, 1)
                _, ids, scores, wanted = routed_part(rebuilt(block, tmp_path), hidden)
            except (MoEDispatchError, StrictDataclassError, KeyError, TypeError, UnboundLocalError):
                continue  # One of the two has no reading of this config.
            got = run(hidden, weights, weights.router(hidden) if weights.router else (scores, ids))
            compared += 1
            if (got - wanted).norm() > 1e-5 * wanted.norm():
                different.append((key, value))
    assert not different and compared >= 12


@pytest.mark.parametrize(
    "case, key", [("gpt_oss", "swiglu_limit"), ("deepseek_v4", "swiglu_limit"), ("mixtral", "hidden_act")]
)
def test_null_is_not_the_default(tmp_path, case, key):
    saved_layer(tmp_path, case, MODELS[case])
    with pytest.raises(InvalidInputError, match=f"{key} is missing or null"):
        load(rewrite(tmp_path, config_of(tmp_path) | {key: None}), 1)


def test_gemma_ignores_the_activation_of_other_families(tmp_path):
    saved_layer(tmp_path, "gemma4_text", GEMMA)
    rewrite(tmp_path, config_of(tmp_path) | {"hidden_activation": ABSENT, "hidden_act": "silu"})
    assert load(tmp_path, 1).activation == Activation("gelu_tanh")


@pytest.fixture
def small():
    return writers.unquantized(hidden=16, intermediate=8)


def nested(checkpoint, outer, inner):
    text = {key: value for key, value in checkpoint.config.items() if key != "model_type"}
    checkpoint.config = outer | {"text_config": text | inner}
    return checkpoint


@pytest.mark.parametrize(
    "outer, inner, message",
    [
        ({"model_type": "kimi_k25"}, {"swiglu_limit": 0.5}, "text_config.swiglu_limit is 0.5"),
        ({"model_type": "qwen3_5_moe"}, {"swiglu_limit": 0.5, "model_type": None}, "text_config.swiglu_limit is 0.5"),
        ({"model_type": "novel", "swiglu_limit": 0.5}, {"model_type": "deepseek_v3"}, "json: swiglu_limit is 0.5"),
        ({"model_type": "novel", "swiglu_limit": 0.5}, {"model_type": "deepseek_v4"}, "json: swiglu_limit is 0.5"),
        ({"model_type": "glm5_next"}, {"model_type": "minimax_m2"}, "activation is"),
    ],
)
def test_a_clamp_is_not_lost_between_a_config_and_its_text_config(tmp_path, small, outer, inner, message):
    with pytest.raises(UnsupportedError, match=message):
        load(nested(small, outer, inner).save(tmp_path), 1)


def test_the_outer_config_names_the_family_and_the_dtype(tmp_path):
    outer, inner = {"model_type": "gemma4", "dtype": "float16"}, {"model_type": "mixtral"}
    weights = load(nested(writers.transformers_fp8(), outer, inner).save(tmp_path), 1)
    assert (weights.activation, weights.dtype) == (Activation("gelu_tanh"), torch.float16)


def test_a_family_that_has_no_text_config_ignores_one(tmp_path, small):
    small.config["text_config"] = small.config | {"hidden_act": "gelu"}
    assert load(small.save(tmp_path), 1).activation == Activation("silu")


@pytest.mark.parametrize("key", ["hidden_activation", "mlp_hidden_act", "moe_hidden_act", "expert_activation"])
def test_an_unlisted_family_must_name_one_activation(tmp_path, small, key):
    small.config |= {"model_type": "novel", key: "silu", "moe_router_activation": "sigmoid"}
    assert load(small.save(tmp_path), 1).activation == Activation("silu")
    small.config[key] = "gelu"
    with pytest.raises(UnsupportedError, match=f'{key} is "gelu"'):
        load(small.save(tmp_path), 1)


def test_no_family_of_transformers_is_given_an_activation_that_its_code_does_not_take(tmp_path, small):
    """Each family whose experts do more than apply `hidden_act` is listed or refused."""
    # These clamp only if a list in the config says so, which is refused. Beam's only widens to fp32.
    plain_by_default = {"bailing_hybrid", "beam"}
    tested = {case.split()[0] for case in MODELS} | {"gemma4", "diffusion_gemma", "lfm2_moe", "minimax_m3_vl"}
    tested.add("step3p7")
    own = []
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        for body in re.findall(r"^class \w+Experts\(nn.Module\):\n(?:(?: .*)?\n)+", path.read_text(), re.MULTILINE):
            is_plain = "ACT2FN[config.hidden_act]" in body and not re.search("def _apply_gate|expert_norm", body)
            if not is_plain and re.search("(up|down)_proj", body):
                own.append(path.parent.name)
    assert "lfm2_moe" in own
    for name in sorted(set(own) - tested - plain_by_default):
        small.config |= {"model_type": name, "hidden_act": "gelu"}
        with pytest.raises(UnsupportedError, match=f'model_type is "{name}"'):
            load(small.save(tmp_path), 1)


@pytest.mark.parametrize(
    "model_type, options, key",
    [
        ("mixtral", MODELS["mixtral"], "hidden_size"),
        ("mixtral", MODELS["mixtral"], "intermediate_size"),
        ("gpt_oss", MODELS["gpt_oss"], "intermediate_size"),
        ("phimoe", MODELS["mixtral"], "hidden_size"),
        ("qwen3_moe", MODELS["qwen3_moe"], "moe_intermediate_size"),
        ("deepseek_v3", MODELS["deepseek_v3"], "n_shared_experts"),
        ("llama4_text", LLAMA, "intermediate_size"),
        ("nemotron_h", NEMOTRON, "moe_shared_expert_intermediate_size"),
        ("nemotron_h", NEMOTRON | {"moe_latent_size": 24}, "moe_latent_size"),
        ("nemotron_h", NEMOTRON | {"moe_latent_size": 24}, "hidden_size"),
    ],
)
def test_a_size_that_contradicts_the_tensors(tmp_path, model_type, options, key):
    saved_layer(tmp_path, model_type, options)
    config = config_of(tmp_path)
    with pytest.raises(InvalidInputError, match=f"{key} is {2 * config[key]}, but the tensors have {config[key]}"):
        load(rewrite(tmp_path, config | {key: 2 * config[key]}), 1, shared="shared" in key)


@pytest.mark.parametrize("case", [case for case in MODELS if " " not in case])
def test_the_dense_width_is_not_taken_for_the_experts(tmp_path, case):
    options = MODELS[case] | ({} if case == "deepseek_v4" else {"intermediate_size": 24})
    block = block_of(saved_layer(tmp_path, case, {"moe_intermediate_size": 8} | options))
    weights, hidden = load(tmp_path, 1), torch.randn(4, HIDDEN)
    with torch.no_grad():
        assert_close(run(hidden, weights, weights.router(hidden)), routed_part(block, hidden)[-1])


def test_more_experts_than_are_stored_even_if_few_are_read(tmp_path, small):
    small.config["n_routed_experts"] += 1
    with pytest.raises(InvalidInputError, match=f"are missing.*n_routed_experts is {writers.E + 1}"):
        load(small.save(tmp_path), 1, experts=[0])


def test_an_unlisted_family_with_latent_experts(tmp_path, small):
    small.config |= {"model_type": "kimi_linear", "hidden_size": 64, "routed_expert_hidden_size": 16}
    assert load(small.save(tmp_path), 1).w2.shape[1] == 16


@pytest.mark.parametrize(
    "target",
    [
        "re:.*mlp.experts.*",
        r"re:.*mlp\.experts\.\d+\.(gate|up|down)_proj$",
        r"re:.*block_sparse_moe.*\.w[123]$",
        "model.layers.1.mlp.experts",
    ],
)
@pytest.mark.parametrize("other", ["re:.*self_attn.*", "Linear"])
def test_a_target_may_spell_the_experts_as_the_model_does(tmp_path, target, other):
    checkpoint = writers.as_mixtral(writers.compressed("W8A8", hidden=16, intermediate=8))
    groups = checkpoint.config["quantization_config"]["config_groups"]
    groups["group_1"] = copy.deepcopy(groups["group_0"]) | {"targets": [target]}
    groups["group_0"] |= {"targets": [other], "input_activations": None}
    assert load(checkpoint.save(tmp_path), 1).scheme(None).name == "int8"
