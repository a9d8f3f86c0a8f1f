"""Tiny whole models whose linears outside libraries have quantized, each beside its twin in decoded floats."""

import json
from unittest import mock

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.checkpoints import writers
from tests.support.models import tiny_model

SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
WIDE = SIZES | {"moe_intermediate_size": 128}
FAMILIES = {
    "mixtral": SIZES,
    "qwen3_moe": WIDE,
    "deepseek_v3": WIDE | {"n_routed_experts": 8, "kv_lora_rank": 128, "q_lora_rank": 128, "qk_rope_head_dim": 128},
    "llama4_text": SIZES | {"head_dim": 64},
    "gpt_oss": SIZES,
}
FORMATS = {
    "compressed-tensors w4a16": lambda: writers.compressed("W4A16"),
    "compressed-tensors asymmetric": lambda: writers.compressed("W4A16_ASYM"),
    "compressed-tensors w8a16": lambda: writers.compressed("W8A16"),
    "compressed-tensors nvfp4": lambda: writers.compressed("NVFP4A16"),
    "compressed-tensors fp8": lambda: writers.compressed("FP8_DYNAMIC"),
    "awq": writers.awq,
    "gptq": writers.gptq,
    "auto-round": lambda: writers.auto_round(writers.gptq(sym=True), "auto_round:auto_gptq"),
    "modelopt": lambda: writers.modelopt(writers.by_matrix(writers.nvfp4_matrix, None), "W4A16_NVFP4"),
    "fp8": writers.transformers_fp8,
}


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **{"dtype": torch.float32} | options)


def write(family, format, folder, **changes):
    """Returns the folders of the quantized model and of its twin. gpt-oss's own format is "mxfp4"."""
    torch.manual_seed(0)
    tiny_model(family, **FAMILIES[family] | changes).bfloat16().save_pretrained(folder)
    floats, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    packed, decoded = _as_gpt_oss(floats) if format == "mxfp4" else _by_linear(floats, FORMATS[format])
    described = {key: value for key, value in packed.config.items() if key == "quantization_config"}
    packed.config = config | described
    return packed.save(folder / "packed"), writers.Checkpoint(config, decoded).save(folder / "decoded")


def _by_linear(floats, writer):
    """Quantizes the attention, and the shared and routed experts. Llama-4's are first cut apart, as published."""
    floats, fused = dict(floats), [name for name in floats if name.endswith("experts.down_proj")]
    for experts in (name.removesuffix("down_proj") for name in fused):
        parts = (*floats.pop(f"{experts}gate_up_proj").chunk(2, 2), floats.pop(f"{experts}down_proj"))
        for projection, stack in zip(writers.PROJECTIONS, parts, strict=True):
            floats |= {f"{experts}{e}.{projection}.weight": matrix.T.contiguous() for e, matrix in enumerate(stack)}
    is_linear = [name for name, tensor in floats.items() if tensor.dim() == 2 and ("attn" in name or "expert" in name)]
    linears = {name.removesuffix(".weight"): floats.pop(name) for name in is_linear}
    with mock.patch.object(writers, "float_weights", return_value=linears):
        packed = writer()
    packed.tensors |= floats
    decoded = floats | {f"{module}.weight": values for module, values in packed.values.items()}
    for experts in (name.removesuffix("down_proj") for name in fused):
        count = sum(name.startswith(experts) for name in decoded) // 3
        gate, up, down = (
            torch.stack([decoded.pop(f"{experts}{e}.{projection}.weight").T for e in range(count)])
            for projection in writers.PROJECTIONS
        )
        decoded |= {f"{experts}gate_up_proj": torch.cat([gate, up], 2), f"{experts}down_proj": down}
    return packed, decoded


def _as_gpt_oss(floats):
    packed, decoded = writers.Checkpoint({"quantization_config": {"quant_method": "mxfp4"}}, dict(floats)), dict(floats)
    for name in [name for name in floats if name.endswith("_proj")]:
        tensors, values = writers.mxfp4_matrix(packed.tensors.pop(name).mT.contiguous())
        packed.tensors[f"{name}_blocks"] = tensors["weight"].view(torch.uint8).unflatten(2, (-1, 16))
        packed.tensors[f"{name}_scales"], decoded[name] = tensors["scale"].view(torch.uint8), values.mT
    return packed, decoded
