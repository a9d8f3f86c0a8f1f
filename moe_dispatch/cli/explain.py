"""`moe-dispatch explain`."""

from typing import Annotated, Any

import typer

from ..base.devices import Target, default_device
from ..runtime.selection import Decision
from .layers import Layer
from .naming import takes_layer
from .options import MOST_TOKENS, BackendNames, backend_names
from .terminal import Report, reports

AnyDevice = Annotated[
    str | None, typer.Option(help="cpu, cuda:0, sm100 or H100. By default the one here.", metavar="NAME")
]


@reports
@takes_layer
def explain(
    layer: Layer,
    tokens: Annotated[int, typer.Option(min=1, max=MOST_TOKENS, help="T, the batch size.", metavar="N")] = 128,
    device: AnyDevice = None,
    backend: BackendNames = None,
) -> Report:
    """Says which backend would run a layer, and why.

    The device need not be here. Exits with 1 if no backend would.
    """
    backend_names(backend)
    decision = layer.explain(tokens, device or default_device(), backend)
    parts = [f"layer: {layer}", str(decision)]
    return Report({"layer": layer.fields(), **decision_fields(decision)}, parts, failed=decision.backend is None)


def decision_fields(decision: Decision) -> dict[str, Any]:
    return {
        "device": device_fields(decision.problem.target),
        "tokens": decision.problem.tokens,
        "backend": decision.backend,
        "reason": decision.reason,
        "activations": decision.activation_format and str(decision.activation_format),
        "rejected": dict(decision.rejected),
        "notes": list(decision.notes),
    }


def device_fields(target: Target) -> dict[str, Any]:
    return {"architecture": target.architecture, "card": target.card, "described": target.described}
