"""Turns packed `ExpertWeights` into a checkpoint's named tensors, and the config that describes them."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from ..api.weights import ExpertWeights
from ..base.errors import InvalidInputError, summary
from ..layer.experts import Projection
from ..quant.schemes import MXFP4, NVFP4
from ..quant.tensor import QuantizedTensor, quantize
from .config import Config
from .families import family_name, language_config
from .forms import Form
from .quantization import OWN_METHOD, OWN_VERSION
from .tensors import LONG, LOOKALIKES, SHORT

# These families' files have the short names, within this module. transformers and vLLM know them by no others.
WITH_SHORT_NAMES = {
    "deepseek_v4": "ffn",
    "deepseek_v41": "ffn",
    "lfm2_moe": "feed_forward",
    "mistral_large4": "",  # Its experts lie in the layer itself.
    **dict.fromkeys(
        ("kimi_linear", "minimax", "minimax_m2", "minimax_m3", "minimax_m3_vl", "mixtral", "phimoe"), "block_sparse_moe"
    ),
}
MODULES = WITH_SHORT_NAMES | {"step3p5": "moe", "step3p7": "moe"}
GRIDS = {"scales", "zero_points"}
BLOCK = re.compile(r"((?:.*\.)?layers\.(\d+)\.)(?:\w+\.)?")
GPT_OSS_FLOATS = ("model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head")


def quantize_to_save(weights: ExpertWeights, quant: str, group_size: int | None = None) -> ExpertWeights:
    """Quantizes as `ExpertWeights.quantize` does, but gives nvfp4's gate and up one global scale, as vLLM needs."""
    if weights.format is None and quant in ("nvfp4", "fp4"):
        floats = cast(list[Tensor], weights.dequantize().matrices())  # It joins gate and up.
        weights = weights.with_own_matrices([quantize(matrices, NVFP4) for matrices in floats])
    return weights.quantize(quant, group_size=group_size)


def write_experts(
    weights: ExpertWeights, block: str, config: Mapping[str, Any], *, mixed: bool = False
) -> dict[str, Tensor]:
    """Returns packed experts as the tensors of a checkpoint, under the names that the family's files have.

    They are contiguous and don't overlap, and are views of `weights` where they can be.
    block: the module that holds the experts, with the final dot, as the files or transformers name it.
    config: what the model's config.json holds.
    mixed: other layers are packed in another format, which gpt-oss's own form can't describe.
    """
    layer, module = _parse(block)[1], MODULES.get(family_of(config))
    return name_experts(weights, block if module is None else layer + (module and f"{module}."), config, mixed=mixed)


def name_experts(
    weights: ExpertWeights, block: str, config: Mapping[str, Any], is_short: bool = False, mixed: bool = False
) -> dict[str, Tensor]:
    """Does the same within exactly this block. `is_short` asks for w1, w3 and w2 whatever the family."""
    form, family = _form(weights, block), family_of(config)
    weights = weights.restored()
    if family == "gpt_oss" and not mixed and _fits_gpt_oss(weights, form):
        return _as_gpt_oss(weights, block)
    tensors: dict[str, Tensor] = {}
    names = SHORT if is_short or family in WITH_SHORT_NAMES else LONG
    for name, projection in zip(names, weights.projections(), strict=True):
        for expert, parts in enumerate(_matrices(projection, form) if projection else ()):
            module, bias = f"{block}experts.{expert}.{name}", parts.pop("bias", None)
            by_suffix = form.pack(module, parts) | ({} if bias is None else {"bias": bias})
            tensors |= {f"{module}.{suffix}": tensor.detach().contiguous() for suffix, tensor in by_suffix.items()}
    return tensors


def quantization_config(layers: Mapping[str, ExpertWeights], config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns config.json's `quantization_config` for what `write_experts` gives. It declares all else to be floats.

    layers: from each block to its weights, which may be on the meta device.
    """
    if not layers:
        raise InvalidInputError("layers must hold the packed experts of one layer or more, got none")
    forms = {int(_parse(block)[2]): _form(weights, block) for block, weights in layers.items()}
    if family_of(config) == "gpt_oss" and all(map(_fits_gpt_oss, layers.values(), forms.values())):
        floats = [f"model.layers.{n}.mlp.experts" for n in range(config.get("num_hidden_layers", 0)) if n not in forms]
        return {"quant_method": "mxfp4", "modules_to_not_convert": [*GPT_OSS_FLOATS, *floats]}
    groups = {}
    for index, form in enumerate(dict.fromkeys(forms.values())):
        experts = _experts_pattern([layer for layer in forms if forms[layer] == form])
        groups[f"group_{index}"] = {"targets": [rf"re:{experts}\.\d+\.\w+$"], **form.describe()}
    names = {form.name for form in forms.values()}
    if OWN_METHOD in names or any(map(_has_two_global_scales, layers.values())):
        return {"quant_method": OWN_METHOD, "version": OWN_VERSION, "config_groups": groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": min(names) if len(names) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": [rf"re:(?!{_experts_pattern(list(forms))}\b)"],
    }


def family_of(config: Mapping[str, Any]) -> str:
    if not isinstance(config, Mapping):
        raise InvalidInputError(f"config must be a mapping, got {summary(config)}")
    return family_name(language_config(Config(dict(config), "config: ")))


def _parse(block: str) -> re.Match[str]:
    if not isinstance(block, str) or not (match := BLOCK.fullmatch(block)):
        raise InvalidInputError(f'block must be a name such as "model.layers.3.mlp.", got {summary(block)}')
    return match


def _experts_pattern(layers: list[int]) -> str:
    """Matches these layers' experts, however an engine spells the modules around them."""
    return rf"(?!.*({LOOKALIKES.pattern}))(.*\.)?layers\.({'|'.join(map(str, sorted(layers)))})\.(\w+\.)?experts"


def _form(weights: ExpertWeights, block: str) -> Form:
    if not isinstance(weights, ExpertWeights) or not (scheme := weights.scheme(None)) or not weights.format:
        raise InvalidInputError(f"{block}experts must be quantized ExpertWeights, got {summary(weights)}")
    if weights.shared or weights.expert_map is not None:
        raise InvalidInputError(f"{block}experts must be all the routed experts, with no shared ones or expert_map")
    _, hidden, intermediate = weights.w2.shape
    height, width = weights.format.block
    if height and weights.mixes_halves(weights.format):  # Gate and up are stored apart, so their blocks must be lower.
        height = 1 if weights.interleaved else math.gcd(height, intermediate)
    format = replace(weights.format, block=(height, width))
    is_static = bool(weights.input_scales and scheme.static)
    return Form(format, scheme, (hidden, intermediate), weights.has_zero_points(), is_static)


def _has_two_global_scales(weights: ExpertWeights) -> bool:
    """Tells whether gate's and up's may differ. vLLM would then apply gate's to both, with no more than a warning."""
    if not isinstance(weights.w13, tuple):
        return False
    gate, up = (cast(QuantizedTensor, half).global_scales for half in weights.w13)
    return gate is not None and up is not None and (gate.is_meta or not torch.equal(gate, up))


def _matrices(projection: Projection, form: Form) -> list[dict[str, Tensor]]:
    """Returns each expert's parts. Only its data is a view, since gate and up may share the others."""
    weight = cast(QuantizedTensor, projection.weight)
    (experts, rows, columns), parts = weight.shape, weight.parts()
    if form.has_zero_points and weight.zero_points is None:
        parts["zero_points"] = torch.zeros_like(weight.scales, dtype=torch.int8)
    if (repeats := (weight.format.block[0] or 1) // (form.format.block[0] or 1)) > 1:
        down, _ = form.format.grid_of(rows, columns)
        parts |= {key: parts[key].repeat_interleave(repeats, 1)[:, :down] for key in parts.keys() & GRIDS}
    if form.is_static and projection.input_scale is not None:
        parts["input_scale"] = projection.input_scale.flatten().expand(experts)
    if projection.bias is not None:
        parts["bias"] = projection.bias
    return [{key: part[e] if key == "data" else part[e].clone() for key, part in parts.items()} for e in range(experts)]


def _fits_gpt_oss(weights: ExpertWeights, form: Form) -> bool:
    return form.format == MXFP4 and form.name != OWN_METHOD and weights.bias13 is not None and weights.bias2 is not None


def _as_gpt_oss(weights: ExpertWeights, block: str) -> dict[str, Tensor]:
    """Returns MXFP4 as gpt-oss's own files have it: fused, with gate and up rows in turns."""
    sides: Any = weights.projections()
    gate, up, down = (side.weight.parts() | {"bias": side.bias} for side in sides)
    if weights.interleaved and isinstance(weights.w13, QuantizedTensor):
        gate_up = weights.w13.parts() | {"bias": cast(Tensor, weights.bias13)}
    else:
        gate_up = {key: torch.stack([gate[key], up[key]], 2).flatten(1, 2) for key in gate}
    tensors: dict[str, Tensor] = {}
    for name, parts in (("gate_up_proj", gate_up), ("down_proj", down)):
        stored = {"blocks": parts["data"].unflatten(2, (-1, 16)), "scales": parts["scales"].view(torch.uint8)}
        tensors |= {f"{block}experts.{name}_{suffix}": t for suffix, t in (stored | {"bias": parts["bias"]}).items()}
    return {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
