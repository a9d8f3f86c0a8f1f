"""`moe-dispatch bench`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Annotated

import torch
import typer
from rich.table import Table

from ..api.weights import ExpertWeights
from . import timing
from .layers import Batch, Layer
from .limits import Demand, Limits
from .lineup import Lineup
from .naming import takes_layer
from .options import DeviceHere, backend_names, batch_sizes, use_device
from .terminal import Report, progress, reports, table

TOKENS = {"cuda": "1,16,128,1024,8192", "cpu": "1,16,128"}
EAGER_ROUNDS = 3
Sizes = Annotated[
    str | None, typer.Option(help=f"The batch sizes. By default {TOKENS['cuda']}; on a CPU, up to 128.", metavar="N,N")
]
Names = Annotated[str | None, typer.Option(help="Backends to time: a,b. By default all.", metavar="NAMES")]


@dataclass(frozen=True, kw_only=True)
class Result:
    """One backend at one batch size. These are the fields of the JSON."""

    tokens: int
    backend: str
    automatic: bool
    us: float
    graph: bool  # whether `us` is of CUDA graph replays
    eager_us: float
    peak_bytes: int | None
    tflop_per_s: float
    gb_per_s: float
    floor_us: float
    bound: str
    share_of_limit: float


@reports
@takes_layer
def bench(layer: Layer, tokens: Sizes = None, device: DeviceHere = None, backend: Names = None) -> Report:
    """Times every backend, beside the limits of the hardware.

    Exits with 1 if one crashes, or if one that is named can't run.
    """
    where = use_device(device)
    sizes = batch_sizes(TOKENS[where.type] if tokens is None else tokens)
    lineup = Lineup(layer, where, backend_names(backend))
    if not lineup.running:
        parts = [*lineup.heading(), *lineup.notes(), "failed: nothing was timed"]
        return Report(lineup.fields() | {"limits": None, "results": []}, parts, failed=True)
    row_bytes = layer.outline.w2.shape[1] * layer.outline.dtype.itemsize
    rows = sum(size * timing.routings_for(size) for size in sizes)
    layer.check_fits(where, max(sizes), token_bytes=2 * row_bytes * rows // max(sizes))  # inputs and outputs

    torch.manual_seed(0)
    with progress(2 + len(lineup.running) + len(sizes)) as begin:
        begin("measuring the device")
        limits = Limits.measure(layer.explain(1, where).problem, where)
        begin("getting the weights")
        weights, prepared = layer.weights(where), {}
        # All drawn now, since a capture that fails can leave torch's generator unusable.
        batches = {size: [layer.batch(size, where) for _ in range(timing.routings_for(size))] for size in sizes}
        for name in lineup.running:
            begin(f"preparing {name}")
            if ready := lineup.attempt(name, "in prepare()", weights.prepare, name):
                prepared[name] = ready
        results: list[Result] = []
        for size in sizes:
            begin(f"timing T={size}")
            results += _measure(lineup, prepared, batches[size], limits) if lineup.running else []

    gb, tflop = limits.bytes_per_us / 1e3, limits.flops_per_us / 1e6
    rates = {"gb_per_s": gb, "tflop_per_s": tflop, "product_dtype": limits.product_dtype}
    measured = f"limits: {_figure(gb)} GB/s in a copy, {_figure(tflop)} TFLOP/s in a {limits.product_dtype} product"
    return Report(
        lineup.fields() | {"limits": rates, "results": [asdict(result) for result in results]},
        [*lineup.heading(), measured, *_shown(results, where), *lineup.notes()],
        failed=lineup.failed,
    )


def _measure(
    lineup: Lineup, prepared: Mapping[str, ExpertWeights], batches: Sequence[Batch], limits: Limits
) -> Iterator[Result]:
    layer, device, tokens = lineup.layer, lineup.device, len(batches[0].hidden)
    step = f"at T={tokens}"
    demand, automatic = Demand.of(layer, batches), layer.explain(tokens, device).backend
    calls = {name: [partial(layer.run, prepared[name], batch, name) for batch in batches] for name in lineup.running}

    def take_turns(timers: Mapping[str, timing.Timer]) -> dict[str, float]:
        def sample(name: str) -> float:
            return lineup.attempt(name, step, timers[name]) or math.nan

        return timing.take_turns({name: partial(sample, name) for name in timers})

    if not lineup.crashed:
        torch.cuda.empty_cache()  # a capture can't take back what earlier graphs held
    peaks, graphs = {}, {}
    for name in calls:
        lineup.attempt(name, step, calls[name][0])  # it may compile
        peaks[name] = lineup.attempt(name, step, timing.peak_bytes, calls[name][0], device)
        if lineup.can_be_captured(name) and (timer := lineup.attempt(name, step, timing.graph_timer, calls[name])):
            graphs[name] = timer
    replayed = take_turns(graphs)

    eager = {name: timing.eager_timer(calls[name], device) for name in calls}
    eager_us = take_turns({name: timer for name, timer in eager.items() if name not in graphs})
    for name in graphs:  # here Python is what is timed, and its noise only ever adds
        eager_us[name] = min(lineup.attempt(name, step, eager[name]) or math.nan for _ in range(EAGER_ROUNDS))

    floor_us, bound = limits.floor(demand)
    for name in lineup.running:
        us = replayed.get(name, eager_us[name])
        yield Result(
            tokens=tokens,
            backend=name,
            automatic=name == automatic,
            us=us,
            graph=name in graphs,
            eager_us=eager_us[name],
            peak_bytes=peaks[name],
            tflop_per_s=demand.flops / us / 1e6,
            gb_per_s=demand.bytes / us / 1e3,
            floor_us=floor_us,
            bound=bound,
            share_of_limit=floor_us / us,
        )


def _shown(results: Sequence[Result], device: torch.device) -> list[str | Table]:
    on_gpu = device.type == "cuda"

    def row(r: Result) -> list[object]:
        figures = [*map(_figure, (r.us, r.tflop_per_s, r.gb_per_s)), f"{r.share_of_limit:.1%}"]
        more = [_figure(r.eager_us), f"{(r.peak_bytes or 0) / 2**20:,.0f}"] * on_gpu
        return [r.tokens, r.backend + "*" * r.automatic, *figures, *more]

    headers = ["tokens", "backend", "us", "TFLOP/s", "GB/s", "of limit", *["eager us", "peak MiB"] * on_gpu]
    eager_only = dict.fromkeys(r.backend for r in results if on_gpu and not r.graph)
    notes = [f"{name} can't run in a CUDA graph, so its time includes Python" for name in eager_only]
    legend = "* the automatic choice" if any(r.automatic for r in results) else "the automatic choice was not timed"
    return [table(headers, map(row, results), left=2), legend, *notes] if results else []


def _figure(value: float) -> str:
    """At least three digits, and no exponent."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}"
