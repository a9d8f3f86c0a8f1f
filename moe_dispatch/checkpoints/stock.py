"""Keeps stock transformers from loading a saved model that it would misread, often with no error."""

from collections.abc import Mapping
from typing import Any

from .quantization import OWN_METHOD
from .writer import family_of

# transformers takes this key for the name of the weights' file, and raises with any other text. vLLM ignores it.
GUARD_KEY = "transformers_weights"
ADVICE = f'import moe_dispatch.transformers, and pass experts_implementation="{OWN_METHOD}"'
WITH_LINEARS = "llama4"  # transformers gives each of its quantized experts linears, which compressed-tensors then runs.
# Their float files are fused, but it also takes their experts one by one.
JOINED_ANYWAY = (WITH_LINEARS, "qwen3_5_moe", "qwen4_exp")


def guard(config: Mapping[str, Any], *, is_fused: bool, has_floats: bool) -> dict[str, Any]:
    """Returns the config, with what it takes so that transformers either reads the experts rightly or raises.

    config: with the saved `quantization_config`.
    is_fused: whether the family's float files hold all of a layer's experts in one tensor.
    has_floats: whether some layers of experts are left in floats.
    """
    if not (cause := _unreadable(config["quantization_config"], family_of(config), is_fused, has_floats)):
        return dict(config)
    return with_entry(config, GUARD_KEY, f"transformers alone can't read {cause}; {ADVICE}")


def with_entry(config: Mapping[str, Any], key: str, value: Any) -> dict[str, Any]:
    """Returns the config with the entry also in its `text_config`, since the language model may be loaded by itself."""
    text = config.get("text_config")
    return {**config, key: value, **({"text_config": text | {key: value}} if text else {})}


def is_guard(value: Any) -> bool:
    return isinstance(value, str) and value.endswith(ADVICE)


def _unreadable(described: Mapping[str, Any], family: str, is_fused: bool, has_floats: bool) -> str | None:
    if described["quant_method"] == OWN_METHOD:
        return "this format"
    if described["quant_method"] == "mxfp4":
        return None
    if is_fused and family not in JOINED_ANYWAY:
        return f"the packed experts of {family}"
    if has_floats:
        return "layers of float experts beside packed ones"
    if family == WITH_LINEARS:
        return None
    first, *others = described["config_groups"].values()
    weights = first["weights"]
    if any(group["weights"] != weights or group["format"] != first["format"] for group in others):
        return "layers of experts in several formats"
    if not weights["symmetric"]:
        return "experts with zero points"
    if first["format"] == "float-quantized" and weights["strategy"] not in ("tensor", "channel"):
        return "fp8 experts with several scales in a row"
    return {"nvfp4-pack-quantized": "nvfp4 experts", "int-quantized": "int8 experts"}.get(first["format"])
