"""Defines `moe-dispatch bench`."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import click
import torch
from rich.table import Table

from ..api.weights import ExpertWeights
from . import measure
from .options import backends_option, batch_sizes, device_option, find_workload, use_device, workload_options
from .output import Report, ReportCommand, format_number, progress, table
from .runner import BackendRunner
from .workload import Batch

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
    runner = BackendRunner(workload, where, backend, with_reference=True)
    sizes = batch_sizes(TOKENS[where.type] if tokens is None else tokens)
    if not runner.running:
        return runner.report({"limits": None, "results": []}, [], ["failed: nothing was timed"], failed=True)
    rows = sum(size * measure.routings_for(size) for size in sizes)  # Each has an input and an output.
    workload.check_fits(where, max(sizes), 2 * workload.hidden * workload.meta.dtype.itemsize * rows // max(sizes))

    torch.manual_seed(0)
    with progress(2 + len(runner.running) + len(sizes)) as begin:
        begin("measuring the device")
        (tflop, dtype), gb = measure.gemm_rate(workload.explain(1, where).problem, where), measure.copy_rate(where)
        begin("getting the weights")
        weights = workload.make(where)
        # All batches are drawn now, since a capture that fails can leave torch's generator unusable.
        batches = {size: [workload.batch(size, where) for _ in range(measure.routings_for(size))] for size in sizes}
        prepared = runner.prepare(weights, begin)
        results: list[dict[str, Any]] = []
        for size in sizes:
            begin(f"timing T={size}")
            results += _time_backends(runner, prepared, batches[size], gb, tflop) if runner.running else []

    fields = {"limits": {"gb_per_s": gb, "tflop_per_s": tflop, "product_dtype": dtype}, "results": results}
    limits = f"limits: {format_number(gb)} GB/s in a copy, {format_number(tflop)} TFLOP/s in a {dtype} product"
    return runner.report(fields, [limits, *_show(results, where.type == "cuda")], [], failed=False)


def _time_backends(
    runner: BackendRunner, prepared: Mapping[str, ExpertWeights], batches: Sequence[Batch], gb: float, tflop: float
) -> Iterator[dict[str, Any]]:
    """Yields each backend's result at one batch size, beside the floor that `gb` and `tflop` a second set."""
    workload, device, tokens = runner.workload, runner.device, len(batches[0].hidden)
    step, automatic, meta = f"at T={tokens}", workload.explain(tokens, device).backend, workload.meta
    # A call must do its products, and pass once over its input, its output and the weights of the experts in use.
    flops = 2 * tokens * (workload.k + meta.shared) * sum(part.shape[1:].numel() for part in meta.matrices())
    used = statistics.mean(batch.topk.ids.unique().numel() for batch in batches) + meta.shared
    moved = used * meta.nbytes / meta.w2.shape[0] + 2 * batches[0].hidden.nbytes
    floor_us, bound = max((moved / gb / 1e3, "memory"), (flops / tflop / 1e6, "compute"))

    calls = {name: [partial(batch.run, prepared[name], name) for batch in batches] for name in runner.running}
    if not runner.crashed:
        torch.cuda.empty_cache()  # A capture can't take back what earlier graphs held.
    peaks, graphs = {}, {}
    for name in calls:
        runner.attempt(name, step, calls[name][0])  # This warms it up.
        peaks[name] = runner.attempt(name, step, measure.peak_bytes, calls[name][0], device)
        if runner.can_be_captured(name) and (timer := runner.attempt(name, step, measure.graph_timer, calls[name])):
            graphs[name] = timer
    replayed = runner.take_turns(step, graphs, measure.ROUNDS)

    eager = {name: measure.eager_timer(calls[name], device) for name in calls}
    eager_us = runner.take_turns(step, {name: eager[name] for name in eager if name not in graphs}, measure.ROUNDS)
    for name in graphs:  # Here Python is what is timed, and its noise only ever adds.
        eager_us[name] = min(runner.attempt(name, step, eager[name]) or math.nan for _ in range(EAGER_ROUNDS))

    for name in runner.running:
        us = replayed.get(name, eager_us[name])
        times = {"us": us, "graph": name in graphs, "eager_us": eager_us[name], "peak_bytes": peaks[name]}
        rates = {"tflop_per_s": flops / us / 1e6, "gb_per_s": moved / us / 1e3}
        floor = {"floor_us": floor_us, "bound": bound, "share_of_limit": floor_us / us}
        yield {"tokens": tokens, "backend": name, "automatic": name == automatic, **times, **rates, **floor}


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
