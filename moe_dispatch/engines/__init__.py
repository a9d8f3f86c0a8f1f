"""Holds the entry points that vLLM and SGLang call in each of their processes. They are idle unless asked for."""

import importlib
import importlib.metadata
import os

from ..base.errors import UnsupportedError, check_choice

VARIABLE = "MOE_DISPATCH_ENGINE"
QUANT_VARIABLE = "MOE_DISPATCH_ENGINE_QUANT"
RELEASES = {"vllm": "0.36", "sglang": "1.0"}  # The adapters use internal names, and rely on what those do.


def plug_into_vllm() -> None:
    _plug_into("vllm")


def plug_into_sglang() -> None:
    _plug_into("sglang")


def _plug_into(engine: str) -> None:
    value = os.environ.get(VARIABLE) or "0"
    check_choice(VARIABLE, value, ("0", "1"))
    if value == "0":
        return
    if not (version := importlib.metadata.version(engine)).startswith(f"{RELEASES[engine]}."):
        raise UnsupportedError(
            f"moe_dispatch knows the interface of {engine} {RELEASES[engine]}, not of {version}; "
            f"install that release or a later moe_dispatch, or unset {VARIABLE}"
        )
    importlib.import_module(f"{__name__}.{engine}").plug_in()
