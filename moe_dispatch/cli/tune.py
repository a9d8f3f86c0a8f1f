"""Defines `moe-dispatch tune`, which searches each backend's tiles and then enters the winners in a table."""

import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import click
from rich.table import Table

from ..backend.interface import Backend
from ..backend.problem import Problem
from ..base import tables
from ..base.devices import target_of
from ..base.errors import UnsupportedError
from ..runtime import registry, winners
from ..runtime.selection import AUTOMATIC, clear_cache, decide
from .autotuner import MARGIN, search, verify
from .options import backends_option, batch_sizes, device_option, find_workload, use_device, workload_options
from .output import Report, ReportCommand, progress, table
from .runner import BackendRunner

SIZES = tuple(1 << power for power in range(14))
Times = dict[int, dict[str, float]]  # The keys are batch sizes, and then backends.


@click.command(cls=ReportCommand)
@workload_options
@click.option("--tokens", metavar="N,N", help="The batch sizes. By default each power of two up to 8192.")
@device_option
@backends_option
@click.option("--winners-only", is_flag=True, help="Search no tiles; only time the backends.")
def tune(tokens: str | None, device: str | None, backend: str | None, winners_only: bool, **layer: Any) -> Report:
    """Saves the fastest tiles and backends on this GPU for `run`.

    Exits with 1 if a backend is wrong or crashes, or if one that is named can't run.
    """
    sizes, workload = sorted(SIZES if tokens is None else batch_sizes(tokens)), find_workload(**layer)
    if not target_of(where := use_device(device)).card:
        raise UnsupportedError(f"tune needs a GPU, since tables are filed by card; the device is {where}")
    folder = tables.writable_folder()  # It must exist before a table is looked for.
    problem = workload.explain(1, where).problem  # A malformed table is refused now, not after the search.
    runner = BackendRunner(workload, where, backend, sizes, compares=True)
    entrants, backends = len(runner.running), registry.installed().backends
    searched = [name for name in runner.running if not winners_only and type(backends[name]).tune is not Backend.tune]

    files, searches, times = list[Path](), list[dict[str, Any]](), Times()
    with progress(2 * entrants + (len(searched) + 1) * len(sizes)) as begin:
        for name in _as_they_are_built(runner, problem, begin):
            if name in searched:
                files += runner.attempt(name, "in its search", search, runner, name, folder, searches, begin) or []
        runner.prepare(begin)
        for size in sizes if entrants else ():
            begin(f"timing the backends at T={size}")
            for name in runner.running:
                runner.attempt(name, f"at T={size}", verify, runner, name, size)
            times[size] = runner.time(size)

    # A backend that failed at any size is trusted at none.
    times = {size: {name: times[size][name] for name in runner.running} for size in times if runner.running}
    won = winners_of(times)
    if won and entrants > 1:  # A lone backend's entry would shut out those that were not here.
        files.append(_record(folder, problem, won))
    results = [{"tokens": size, "us": times[size], "winner": won[size]} for size in won]
    fields = {"searches": searches, "results": results, "files": list(map(str, files))}
    ending = [f"wrote {path}" for path in files] or ["wrote nothing" if won else "failed: nothing was timed"]
    return runner.report(fields, _show(searches, times, won), *ending)


def _as_they_are_built(runner: BackendRunner, problem: Problem, begin: Callable[[str], None]) -> Iterator[str]:
    """Yields first the backends that need no build, so that their searches go on while the compilers work."""
    target, installed = problem.target, registry.installed().backends
    backends = {name: installed[name].variant_for(problem) for name in runner.running}
    with ThreadPoolExecutor() as pool:
        unbuilt = (name for name in runner.running if not backends[name].is_compiled(target))
        builds = {name: pool.submit(backends[name].compile, target) for name in unbuilt}
        for name in sorted(runner.running, key=builds.__contains__):
            begin(f"building {name}" if name in builds else f"{name} is built")
            if name in builds:
                runner.attempt(name, "in its build", builds[name].result)
                clear_cache()
            yield name


def winners_of(times: Times) -> dict[int, str]:
    """Returns the backend for each batch size that loses the least time in all, if each change costs a margin."""
    best: dict[str, tuple[float, list[str]]] = {"": (0.0, [])}  # The key is the last backend so far.
    for _, of_size in sorted(times.items()):
        best = {
            name: min(
                (lost + us / min(of_size.values()) + MARGIN * (last != name), [*run, name])
                for last, (lost, run) in best.items()
            )
            for name, us in of_size.items()
        }
    return dict(zip(sorted(times), min(best.values())[1], strict=True))


def _record(folder: Path, problem: Problem, measured: dict[int, str]) -> Path:
    """Enters the layer in its card's table. Batch sizes that were not measured keep the backend that they have."""
    shape = (problem.experts + problem.shared, problem.hidden, problem.intermediate)
    sizes = dict(zip(winners.SHAPE_KEYS, (*shape, problem.slots_per_token), strict=True))

    def merged(table: dict[str, Any]) -> dict[str, Any]:
        layers, listed = table.get("layers", []), set(SIZES)
        for index, entry in enumerate(winners.read(path).entries if table else ()):  # Layers come before rules.
            if (entry.format, entry.shape) == (problem.format, shape):
                listed |= {max(1, math.ceil(round(rows * shape[0] / sizes["k"], 6))) for rows in entry.turns}
                del layers[index]
        clear_cache()  # Another process may have written since.
        request = AUTOMATIC._replace(may_compile=True)
        chosen = {tokens: decide(replace(problem, tokens=tokens), request).backend for tokens in listed} | measured
        turns = {str(next(run)): name for name, run in groupby(sorted(chosen), chosen.__getitem__)}
        layer = {"weights": problem.format and asdict(problem.format), **sizes, "from_tokens": turns}
        return {"architecture": problem.target.architecture} | table | {"layers": [*layers, layer]}

    path = folder / "winners" / winners.file_name(problem.target)
    tables.update_config(path, winners.FORMAT_VERSION, merged)
    clear_cache()
    return path


def _show(searches: list[dict[str, Any]], times: Times, won: Mapping[int, str]) -> Iterator[str | Table]:
    if searches:
        keys = ("backend", "tokens", "part", "choice")
        rows = ((*map(s.get, keys), f"{1 - s['us'] / s['before_us']:.1%}" if s["before_us"] else "") for s in searches)
        yield table((*keys, "gain"), rows, left=4)
    if won:
        figures = ((size, won[size], *(f"{us:,.1f}" for us in times[size].values())) for size in won)
        yield table(("tokens", "winner", *(f"{name} us" for name in times[min(times)])), figures, left=2)
    rejected = {(s["backend"], s["part"], key): fault for s in searches for key, fault in s["rejected"].items()}
    for (name, part, key), fault in rejected.items():
        yield f"{name} left out {key} for {part}: {fault.splitlines()[0]}"
