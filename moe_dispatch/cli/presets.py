"""Describes the expert layers of published models, and lists them as `moe-dispatch presets`."""

from typing import Any

import click

from ..base.activations import Activation
from .output import Report, ReportCommand, table
from .workload import Shape

CLAMPED = Activation(limit=10.0)
GPT_OSS = Activation(alpha=1.702, limit=7.0, up_offset=1.0)
SOFT_CAPPED = Activation(gate_cap=4.0, up_cap=25.0)  # The form is the model's; the caps are stand-ins.
RELU2 = Activation("relu2")

# The sizes are E, K, H and I. `shared` counts only experts that see the routed ones' input and are added at weight 1.
PRESETS = {
    "deepseek-v2-lite": Shape(64, 6, 2048, 1408, shared=2),
    "deepseek-v3": Shape(256, 8, 7168, 2048, "fp8", shared=1),
    "deepseek-v4-flash": Shape(256, 6, 4096, 2048, "mxfp4", CLAMPED, shared=1),
    "deepseek-v4-pro": Shape(384, 6, 7168, 3072, "mxfp4", CLAMPED, shared=1),
    "gemma-4-26b": Shape(128, 8, 2816, 704, None, Activation("gelu_tanh")),
    "glm-4.5": Shape(160, 8, 5120, 1536, shared=1),
    "glm-4.5-air": Shape(128, 8, 4096, 1408, shared=1),
    "glm-5": Shape(256, 8, 6144, 2048, shared=1),
    "gpt-oss-20b": Shape(32, 4, 2880, 2880, "mxfp4", GPT_OSS, bias=True, interleaved=True),
    "gpt-oss-120b": Shape(128, 4, 2880, 2880, "mxfp4", GPT_OSS, bias=True, interleaved=True),
    "granite-3.1-1b": Shape(32, 8, 1024, 512),
    "kimi-k2": Shape(384, 8, 7168, 2048, "fp8", shared=1),
    "kimi-k2.5": Shape(384, 8, 7168, 2048, "w4a16", shared=1),
    "kimi-k3": Shape(896, 16, 3584, 3072, "mxfp4", SOFT_CAPPED),
    "llama-4-scout": Shape(16, 1, 5120, 8192, shared=1, weight_on_input=True),
    "llama-4-maverick": Shape(128, 1, 5120, 8192, shared=1, weight_on_input=True),
    "minimax-m2": Shape(256, 8, 3072, 1536, "fp8"),
    "mixtral-8x7b": Shape(8, 2, 4096, 14336),
    "mixtral-8x22b": Shape(8, 2, 6144, 16384),
    "nemotron-3-nano": Shape(128, 6, 2688, 1856, None, RELU2, shared=2),  # It has one, twice as wide.
    "nemotron-3-super": Shape(512, 22, 1024, 2688, "nvfp4", RELU2),
    "nemotron-3-ultra": Shape(512, 22, 2048, 5120, "nvfp4", RELU2),
    "olmoe-1b-7b": Shape(64, 8, 2048, 1024),
    "qwen3-30b": Shape(128, 8, 2048, 768),
    "qwen3-235b": Shape(128, 8, 4096, 1536),
    "qwen3-next-80b": Shape(512, 10, 2048, 512),
    "qwen3.5-35b": Shape(256, 8, 2048, 512),
    "qwen3.5-397b": Shape(512, 10, 4096, 1024),
}
ALIASES = {"deepseek-r1": "deepseek-v3", "deepseek-v3.2": "deepseek-v3", "kimi-k2-thinking": "kimi-k2.5"}


@click.command(cls=ReportCommand)
def presets() -> Report:
    """Lists the models that can be named as a layer."""
    listed: list[dict[str, Any]] = [
        shape.workload(name).fields() | {"activation": _in_words(shape.activation)} for name, shape in PRESETS.items()
    ]
    sizes = ("experts", "shared", "k", "hidden", "intermediate")
    rows = (
        (p["name"], p["quant"] or "bf16", p["activation"], *map(p.get, sizes), f"{p['weight_bytes'] / 2**30:.1f}")
        for p in listed
    )
    shown = table(("preset", "format", "activation", "E", "shared", "K", "H", "I", "GiB"), rows, left=3)
    return Report({"presets": listed, "aliases": ALIASES}, [shown, f"also: {', '.join(ALIASES)}"])


def _in_words(activation: Activation) -> str:
    return ("clamped " if activation.limit else "capped " if activation.gate_cap else "") + activation.name
