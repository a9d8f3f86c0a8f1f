"""Opens the weights and layers that release 0.1 saved whole, with `torch.save`."""

import importlib
import sys
from typing import Any

# A pickle names the module of each class.
MOVED = {
    "activations": "base.activations",
    "formats": "quant.formats",
    "module": "api.module",
    "quantized": "quant.tensor",
    "router": "api.router",
    "routing": "api.routing",
    "weights": "api.weights",
}


def alias_moved_modules() -> None:
    for old, new in MOVED.items():
        sys.modules[f"moe_dispatch.{old}"] = importlib.import_module(f"moe_dispatch.{new}")


def upgrade_weights(state: dict[str, Any]) -> dict[str, Any]:
    """Returns the attributes of pickled `ExpertWeights` as they are today."""
    if "_memo" not in state:
        return state
    kept = {name: value for name, value in state.items() if not name.startswith("_")}
    return kept | {"quant": state.get("_quant"), "weight_on_input": False}


def ignore(*arguments: object) -> None:
    """Stands for a module's hook that is no longer needed."""
