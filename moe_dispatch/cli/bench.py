"""Defines `moe-dispatch bench`."""

import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import click
from rich.table import Table

from . import measure
from .options import backends_option, batch_sizes, device_option, find_workload, use_device, workload_options
from .output import Report, ReportCommand, format_number, progress, table
from .runner import BackendRunner

TOKENS = {"cuda": "1,16,128,1024,8192", "cpu": "1,16,128"}
EAGER_ROUNDS = 3


@click.command(cls=ReportCommand)
@workload_options
@click.option("--tokens", metavar="N,N", help=f"The batch sizes. By default {TOKENS['cuda']}; on a CPU, up to 128.")
@device_option
@backends_option
def bench(tokens: str | None, device: str | None, backend: str | None, **layer: Any) -> Report:
    """Times every backend, beside the limits of the hardware.

    Exits with 1 if one crashes, or if one that is named can't run.
    """
    workload, where = find_workload(**layer), use_device(device)
    sizes = batch_sizes(TOKENS[where.type] if tokens is None else tokens)
    runner = BackendRunner(workload, where, backend, sizes, compares=False)
    if not runner.running:
        return runner.report({"limits": None, "results": []}, [], "failed: nothing was timed")

    with progress(1 + len(runner.running) + len(sizes)) as begin:
        begin("measuring the device")
        (tflop, dtype), gb = measure.gemm_rate(workload.explain(1, where).problem, where), measure.copy_rate(where)
        runner.prepare(begin)
        results: list[dict[str, Any]] = []
        for size in sizes:
            begin(f"timing T={size}")
            results += _time_backends(runner, size, gb, tflop) if runner.running else []

    fields = {"limits": {"gb_per_s": gb, "tflop_per_s": tflop, "product_dtype": dtype}, "results": results}
    limits = f"limits: {format_number(gb)} GB/s in a copy, {format_number(tflop)} TFLOP/s in a {dtype} product"
    return runner.report(fields, [limits, *_show(results, where.type == "cuda")])


def _time_backends(runner: BackendRunner, tokens: int, gb: float, tflop: float) -> Iterator[dict[str, Any]]:
    """Yields each backend's result at one batch size, beside the floor that `gb` and `tflop` a second set."""
    layer, meta, calls = runner.layer, runner.layer.meta, runner.calls(tokens)
    automatic = layer.explain(tokens, runner.device).backend
    # A call must do its products, and pass once over its input, its output and the weights of the experts in use.
    flops = 2 * tokens * (layer.k + meta.shared) * sum(part.shape[1:].numel() for part in meta.matrices())
    used = statistics.mean(call.topk_ids.unique().numel() for call in calls) + meta.shared
    moved = used * meta.nbytes / meta.w2.shape[0] + 2 * calls[0].hidden.nbytes
    floor_us, bound = max((moved / gb / 1e3, "memory"), (flops / tflop / 1e6, "compute"))

    def eagerly(name: str, us: float) -> dict[str, Any]:
        work, graph = [partial(runner.run, name, call) for call in calls], runner.can_be_captured(name)
        if graph:  # Here Python is what is timed, and its noise only ever adds.
            us = min(measure.eager_timer(work, runner.device)() for _ in range(EAGER_ROUNDS))
        return {"graph": graph, "eager_us": us, "peak_bytes": measure.peak_bytes(work[0], runner.device)}

    for name, us in runner.time(tokens).items():
        rates = {"us": us, "tflop_per_s": flops / us / 1e6, "gb_per_s": moved / us / 1e3}
        floor = {"floor_us": floor_us, "bound": bound, "share_of_limit": floor_us / us}
        if eager := runner.attempt(name, f"at T={tokens}", eagerly, name, us):
            yield {"tokens": tokens, "backend": name, "automatic": name == automatic, **rates, **eager, **floor}


def _show(results: Sequence[dict[str, Any]], on_gpu: bool) -> list[str | Table]:
    def row(r: dict[str, Any]) -> list[object]:
        figures = [*map(format_number, (r["us"], r["tflop_per_s"], r["gb_per_s"])), f"{r['share_of_limit']:.1%}"]
        more = [format_number(r["eager_us"]), f"{r['peak_bytes'] / 2**20:,.0f}"] if on_gpu else []
        return [r["tokens"], r["backend"] + "*" * r["automatic"], *figures, *more]

    headers = ["tokens", "backend", "us", "TFLOP/s", "GB/s", "of limit", *["eager us", "peak MiB"] * on_gpu]
    eager_only = dict.fromkeys(r["backend"] for r in results if on_gpu and not r["graph"])
    notes = [f"{name} can't run in a CUDA graph, so its time includes Python" for name in eager_only]
    legend = "* the automatic choice" if any(r["automatic"] for r in results) else "the automatic choice was not timed"
    return [table(headers, map(row, results), left=2), legend, *notes] if results else []
