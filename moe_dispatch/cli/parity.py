"""Defines `moe-dispatch parity`."""

import math
from dataclasses import asdict
from typing import Any

import click

from ..testing.oracle import Comparison
from .options import backends_option, batch_sizes, device_option, find_workload, use_device, workload_options
from .output import Report, ReportCommand, progress, table
from .runner import REFERENCE, BackendRunner


@click.command(cls=ReportCommand)
@workload_options
@click.option("--tokens", metavar="N,N", default="1,16,128,1024", show_default=True, help="The batch sizes.")
@device_option
@backends_option
def parity(tokens: str, device: str | None, backend: str | None, **layer: Any) -> Report:
    """Compares every backend with the reference.

    Exits with 1 if one differs or crashes, or if none could be compared.
    """
    runner = BackendRunner(find_workload(**layer), use_device(device), backend, batch_sizes(tokens), compares=True)
    compared = []
    with progress((1 + len(runner.sizes)) * len(runner.running)) as begin:
        runner.prepare(begin)
        for size in runner.sizes:
            for name in runner.running:
                begin(f"comparing {name} at T={size}")
                if result := runner.attempt(name, f"at T={size}", runner.compare, name, size):
                    compared.append(result)

    wrong = dict.fromkeys(result.backend for result in compared if not result.matches)
    faults = [f"{name} differs from the reference" for name in wrong] + [f"{name} crashed" for name in runner.crashed]
    faults += [f"{name} can't run this layer" for name in runner.named if name in runner.declined]
    verdict = f"failed: {'; '.join(faults)}" if faults else f"passed: {', '.join(runner.running)}"
    if not compared and not faults:
        verdict = f"nothing to compare: only {REFERENCE}, the reference itself, can run this layer on {runner.device}"

    rows = [(r.rows, r.backend, _outcome(r), f"{r.error:.2e}", f"{r.tolerance:.2e}") for r in compared]
    shown = [table(("tokens", "backend", "result", "error", "tolerance"), rows, left=3)] if rows else []
    fields = {"results": list(map(_fields, compared)), "passed": bool(compared) and not faults}
    return runner.report(fields, shown, verdict, failed=bool(faults))


def _outcome(result: Comparison) -> str:
    return "matches" if result.matches else f"{result.wrong_rows} of {result.rows} rows differ"


def _fields(result: Comparison) -> dict[str, Any]:
    # JSON has no NaN.
    fields = {name: x if isinstance(x, str) or math.isfinite(x) else None for name, x in asdict(result).items()}
    return {"tokens": fields.pop("rows"), "matches": result.matches, **fields}
