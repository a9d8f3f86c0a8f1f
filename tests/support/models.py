"""Tiny random transformers models."""

import pytest
import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from moe_dispatch.transformers.reading import uses_hook
from tests.support.backends import DEVICE

SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SPARSE = {"mlp_layer_types": ["sparse"] * 2, "moe_intermediate_size": 48}
FAMILIES = {
    "mixtral": {"num_local_experts": 8},
    "granitemoe": {"num_local_experts": 8},
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 48, "norm_topk_prob": False},
    "gpt_oss": {"num_local_experts": 8, "head_dim": 16},
    "deepseek_v3": {
        "n_routed_experts": 16,
        "n_group": 4,
        "topk_group": 2,
        "moe_intermediate_size": 48,
        "first_k_dense_replace": 0,
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
    },
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 3,
        "moe_intermediate_size": 48,
        "vocab_size_per_layer_input": 96,
    },
    "openai_privacy_filter": {"num_local_experts": 8},
    "minimax_m3_vl_text": {"num_local_experts": 8, "shared_intermediate_size": 48},
    "deepseek_v4": {
        "n_routed_experts": 8,
        "moe_intermediate_size": 48,
        "mlp_layer_types": ["moe"] * 2,
        "head_dim": 128,
        "q_lora_rank": 16,
        "o_lora_rank": 16,
    },
    "bailing_hybrid": {
        **SPARSE,
        "num_experts": 16,
        "num_experts_per_token": 3,
        "linear_head_dim": 16,
        "expert_swiglu_limit_list": [4.0, 0],  # the second layer has no limit
    },
    "inkling2_text": {"n_routed_experts": 8, "moe_intermediate_size": 48},
    "nemotron_h": {
        "layers_block_type": ["moe", "full_attention", "moe"],
        "moe_intermediate_size": 48,
        "moe_shared_expert_intermediate_size": 48,
        "moe_latent_size": 32,
    },
    "ergo": {**SPARSE, "num_experts": 8},
    "aria_text": {"moe_topk": 3},
    "muse_spark_text": {**SPARSE, "num_local_experts": 8, "moe_hidden_size": 32},
    "beam": {**SPARSE, "num_experts": 16},
}
LLAMA4 = {"num_local_experts": 8, "intermediate_size_mlp": 48, "head_dim": 16}  # It has a hook only once we are asked.


@torch.no_grad()
def tiny_model(family, **changes):
    """Returns a model with two layers of experts."""
    if family not in CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {family}")
    config = AutoConfig.for_model(family, **SIZES | (FAMILIES | {"llama4_text": LLAMA4}).get(family, {}) | changes)
    kind = AutoModelForCausalLM if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else AutoModel
    model = kind.from_config(config, experts_implementation="eager", dtype=torch.float32)
    if family in FAMILIES and not experts_of(model):
        pytest.skip(f"in this release of transformers, {family} does not use the hook")
    for name, tensor in model.state_dict().items():
        if "gate_up_proj" in name:
            tensor.normal_(std=0.5)  # reaches past the clamps at 7 and 10
        elif any(word in name for word in ("mlp", "moe", "experts")) and tensor.is_floating_point():
            tensor.normal_(std=0.1)
    return model.eval().to(DEVICE)


def tiny_llama4_composite():
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 32)
    config = AutoConfig.for_model("llama4", text_config=SIZES | LLAMA4, vision_config=vision)
    return AutoModelForImageTextToText.from_config(config).eval().to(DEVICE)


def experts_of(model):
    return [module for module in model.modules() if uses_hook(module)]


def logits(model):
    return model(torch.arange(3, 10, device=DEVICE)[None], use_cache=False)[0]


def first_block(model):
    layer = model.model.layers[0]
    return layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe


def count_calls(monkeypatch, backend):
    """Returns a list that gains each `Call` that reaches the backend."""
    calls, stock = [], backend.run
    monkeypatch.setattr(backend, "run", lambda prepared, call: calls.append(call) or stock(prepared, call))
    return calls
