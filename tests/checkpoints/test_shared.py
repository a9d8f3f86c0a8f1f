"""A loaded layer is the model's, or `MoELayer` refuses it."""

import pytest
import torch

from moe_dispatch import InvalidInputError, MoELayer, load
from tests.checkpoints import writers
from tests.checkpoints.test_families import DEEPSEEK, GEMMA, LLAMA, MODELS, saved_layer

CASES = MODELS | {"gemma4_text": GEMMA, "llama4_text": LLAMA}
SHARING = ["deepseek_v3", "deepseek_v4", "nemotron_h", "qwen2_moe", "granitemoeshared", "gemma4_text", "llama4_text"]


@pytest.mark.parametrize("case", SHARING)
def test_a_layer_with_shared_experts_needs_a_decision(tmp_path, case):
    saved_layer(tmp_path, case, CASES[case])
    undecided, routed = load(tmp_path, 1), load(tmp_path, 1, shared=False)
    assert undecided.shared == 0 and torch.equal(undecided.w2, routed.w2)
    with pytest.raises(InvalidInputError, match="shared=True"):
        MoELayer(undecided)
    assert MoELayer(routed).weights.shared == 0


@pytest.mark.parametrize("case", ["mixtral", "qwen3_moe", "granitemoe", "gpt_oss", "minimax_m2", "deepseek_v3"])
def test_a_layer_without_shared_experts_needs_none(tmp_path, case):
    saved_layer(tmp_path, case, DEEPSEEK | {"n_shared_experts": 0} if case == "deepseek_v3" else CASES[case])
    assert MoELayer(load(tmp_path, 1)).weights.shared == 0


@pytest.mark.parametrize(
    "name, is_shared",
    [
        ("1.mlp.shared_mlp.gate_up_proj.weight", True),
        ("1.share_expert.down_proj.qweight", True),
        ("1.mlp.shared_w13_weight", True),
        ("1.residual_mlp.w2.weight", True),
        ("1.mlps.0.down_proj.weight", True),
        ("1.shared_head.norm.weight", False),
        ("1.self_attn.down_proj.weight", False),
        ("1.mlp.routed_expert_down_proj.weight", False),
        ("11.mlp.shared_experts.down_proj.weight", False),
    ],
)
def test_the_tensors_tell_in_an_unlisted_family(tmp_path, name, is_shared):
    checkpoint = writers.unquantized(hidden=16, intermediate=8)
    checkpoint.config |= {"model_type": "novel", "n_shared_experts": 0}
    checkpoint.tensors[f"model.layers.{name}"] = torch.ones(16, 8)
    assert load(checkpoint.save(tmp_path), 1).shared_undecided == is_shared
