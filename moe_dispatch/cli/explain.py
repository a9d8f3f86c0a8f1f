"""Defines `moe-dispatch explain`."""

from dataclasses import asdict
from typing import Any

import click

from ..base.devices import default_device
from ..runtime.selection import Decision
from .options import MAX_TOKENS, count_option, find_workload, preference_option, workload_options
from .output import Report, ReportCommand


@click.command(cls=ReportCommand)
@workload_options
@count_option("--tokens", type=click.IntRange(1, MAX_TOKENS), default=128, show_default=True, help="T, the batch size.")
@click.option("--device", metavar="NAME", help="cpu, cuda:0, sm100 or H100. By default the one here.")
@preference_option
def explain(tokens: int, device: str | None, backend: str | None, **layer: Any) -> Report:
    """Says which backend would run a layer, and why.

    The device need not be here. Exits with 1 if no backend would.
    """
    workload = find_workload(**layer)
    decision = workload.explain(tokens, device or default_device(), backend)
    parts = [f"layer: {workload}", str(decision)]
    return Report({"layer": workload.fields(), **decision_fields(decision)}, parts, failed=decision.backend is None)


def decision_fields(decision: Decision) -> dict[str, Any]:
    return {
        "device": asdict(decision.problem.target),
        "tokens": decision.problem.tokens,
        "backend": decision.backend,
        "reason": decision.reason,
        "activations": decision.activation_format and str(decision.activation_format),
        "rejected": dict(decision.rejected),
        "notes": list(decision.notes),
    }
