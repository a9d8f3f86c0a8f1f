"""Defines `moe-dispatch parity`."""

import math
from collections.abc import Iterator
from typing import Any

import click
import torch

from ..testing.cases import Case
from ..testing.oracle import ROW_COPIES, Comparison, compare_case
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
    sizes = batch_sizes(tokens)
    runner = BackendRunner(find_workload(**layer), use_device(device), backend, with_reference=False)
    compared = list(_compare(runner, sizes)) if runner.running else []

    wrong = dict.fromkeys(result.backend for _, result in compared if not result.matches)
    faults = [f"{name} differs from the reference" for name in wrong] + [f"{name} crashed" for name in runner.crashed]
    faults += [f"{name} can't run this layer" for name in runner.named if name in runner.declined]
    verdict = f"failed: {'; '.join(faults)}" if faults else f"passed: {', '.join(runner.running)}"
    if not compared and not faults:
        verdict = f"nothing to compare: only {REFERENCE}, the reference itself, can run this layer on {runner.device}"

    rows = [(size, r.backend, _outcome(r), f"{r.error:.2e}", f"{r.tolerance:.2e}") for size, r in compared]
    shown = [table(("tokens", "backend", "result", "error", "tolerance"), rows, left=3)] if rows else []
    fields = {"results": [_fields(*pair) for pair in compared], "passed": bool(compared) and not faults}
    return runner.report(fields, shown, [verdict], failed=not fields["passed"])


def _compare(runner: BackendRunner, sizes: list[int]) -> Iterator[tuple[int, Comparison]]:
    workload, device = runner.workload, runner.device
    workload.check_fits(device, max(sizes), 4 * ROW_COPIES * (workload.k + workload.meta.shared) * workload.hidden)
    torch.manual_seed(0)
    with progress(1 + (1 + len(sizes)) * len(runner.running)) as begin:
        begin("getting the weights")
        weights = workload.make(device)
        prepared = runner.prepare(weights, begin)
        for size in sizes:
            if not runner.running:
                return
            hidden, topk = workload.batch(size, device)
            case = Case(hidden, weights, *topk)
            for name in runner.running:
                begin(f"comparing {name} at T={size}")
                if result := runner.attempt(name, f"at T={size}", compare_case, case, name, prepared[name]):
                    yield size, result


def _outcome(result: Comparison) -> str:
    return "matches" if result.matches else f"{result.wrong_rows} of {result.rows} rows differ"


def _fields(tokens: int, result: Comparison) -> dict[str, Any]:
    counts = {"tokens": tokens, "backend": result.backend, "matches": result.matches, "wrong_rows": result.wrong_rows}
    shares = {"error": result.error, "tolerance": result.tolerance}
    return counts | {
        name: share if math.isfinite(share) else None for name, share in shares.items()
    }  # JSON has no NaN.
