"""`moe-dispatch tune`."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.table import Table

from ..api.run import run
from ..backend.interface import Backend
from ..backend.problem import Call, Tuning
from ..base import tables
from ..base.devices import target_of
from ..base.errors import UnsupportedError
from ..runtime import registry
from ..runtime.selection import clear_cache
from . import ranking, timing
from .contest import FINAL_ROUNDS, Contest, Key, Runner, Search
from .layers import Layer
from .lineup import REFERENCE, Lineup
from .naming import takes_layer
from .options import DeviceHere, backend_names, batch_sizes, use_device
from .parity import ROW_COPIES
from .terminal import Report, progress, reports, table

Sizes = Annotated[
    str | None, typer.Option(help="The batch sizes. By default each power of two up to 8192.", metavar="N,N")
]
Names = Annotated[str | None, typer.Option(help="Backends that take part: a,b. By default all.", metavar="NAMES")]
WinnersOnly = Annotated[bool, typer.Option("--winners-only", help="Search no tiles; only time the backends.")]


@reports
@takes_layer
def tune(
    layer: Layer,
    tokens: Sizes = None,
    device: DeviceHere = None,
    backend: Names = None,
    winners_only: WinnersOnly = False,
) -> Report:
    """Finds the fastest tiles and backends on this GPU, and saves them for `run`.

    Exits with 1 if a backend is wrong or crashes, or if one that is named can't run.
    """
    sizes, where = sorted(ranking.SIZES if tokens is None else batch_sizes(tokens)), use_device(device)
    names = backend_names(backend)
    if not target_of(where).card:
        raise UnsupportedError(f"tune needs a GPU, since tables are filed by card; the device is {where}")
    folder = tables.writable_folder()
    problem = layer.explain(1, where).problem  # a malformed table is refused now, not after the search
    lineup = Lineup(layer, where, names)
    if not names and REFERENCE in lineup.running:
        lineup.running.remove(REFERENCE)
        lineup.declined[REFERENCE] = "is the reference"
    entrants, searches, times, files = list(lineup.running), list[Search](), dict[int, dict[str, float]](), []

    if entrants:
        row_bytes = 4 * layer.outline.w2.shape[1]
        layer.check_fits(where, max(sizes), token_bytes=(ROW_COPIES * problem.slots_per_token + 6) * row_bytes)
        tuners = [name for name in entrants if not winners_only and _has_tuner(name)]
        torch.manual_seed(0)
        with progress(1 + len(entrants) + len(tuners) * (1 + len(sizes)) + len(sizes)) as begin:
            begin("getting the weights")
            contest = Contest(lineup, layer.weights(where), sizes)
            for name in _as_they_are_built(lineup, begin):
                if name in tuners:
                    files += lineup.attempt(name, "in its search", _search, contest, name, folder, begin) or []
            for size in sizes:
                begin(f"timing the backends at T={size}")
                times[size] = _time_backends(contest, size)
        searches = contest.searches

    # One that failed at any size is trusted at none.
    times = {size: {name: times[size][name] for name in lineup.running} for size in times if lineup.running}
    won = ranking.winners_of(times)
    if won and len(entrants) > 1:  # or else its entry would shut out the backends that were not here
        files.append(ranking.record(folder, problem, won))

    results = [{"tokens": size, "us": times[size], "winner": won[size]} for size in won]
    fields = {"searches": [asdict(search) for search in searches], "results": results, "files": list(map(str, files))}
    ending = [f"wrote {path}" for path in files] or ["wrote nothing" if won else "failed: nothing was timed"]
    parts = [*lineup.heading(), *_shown(searches, times, won), *lineup.notes(), *ending]
    return Report(lineup.fields() | fields, parts, failed=lineup.failed or not won)


def _has_tuner(name: str) -> bool:
    return type(registry.installed().backends[name]).tune is not Backend.tune


def _as_they_are_built(lineup: Lineup, begin: Callable[[str], None]) -> Iterator[str]:
    """Those that need no build come first, so that their searches go on while the compilers work."""
    target, backends = target_of(lineup.device), registry.installed().backends
    with ThreadPoolExecutor() as pool:
        unbuilt = (name for name in lineup.running if not backends[name].is_compiled(target))
        builds = {name: pool.submit(backends[name].compile, target) for name in unbuilt}
        for name in sorted(lineup.running, key=builds.__contains__):
            begin(f"building {name}" if name in builds else f"{name} is built")
            if name in builds:
                lineup.attempt(name, "in its build", builds[name].result)
                clear_cache()
            yield name


def _search(contest: Contest, name: str, folder: Path, begin: Callable[[str], None]) -> list[Path]:
    begun = set()

    def fastest(part: str, call: Call, candidates: Mapping[Key, Runner]) -> Key:
        if (tokens := call.problem.tokens) not in begun:
            begun.add(tokens)
            begin(f"searching for {name} at T={tokens}")
        return contest.fastest(name, part, call, candidates)

    begin(f"starting {name}'s search")
    tuning = Tuning(folder=folder, calls=[contest.call(size) for size in contest.sizes], fastest=fastest)
    with torch.no_grad():
        return registry.installed().backends[name].tune(contest.weights, tuning)


def _time_backends(contest: Contest, tokens: int) -> dict[str, float]:
    lineup, step, first = contest.lineup, f"at T={tokens}", contest.call(tokens)
    calls, timers = contest.routings(first), {}

    def forced(name: str, call: Call) -> None:
        topk = (call.topk_weights, call.topk_ids)
        run(call.hidden, contest.weights, topk, backend=name, weight_on_input=call.weight_on_input, out=call.out)

    for name in lineup.running:
        lineup.attempt(name, step, contest.check, name, partial(forced, name), first)
        if timer := lineup.attempt(name, step, contest.timer, name, partial(forced, name), calls):
            timers[name] = timer

    def sample(name: str) -> float:
        return lineup.attempt(name, step, timers[name]) or 0.0

    return timing.take_turns({name: partial(sample, name) for name in timers}, FINAL_ROUNDS)


def _shown(searches: list[Search], times: ranking.Times, won: Mapping[int, str]) -> Iterator[str | Table]:
    def gain(search: Search) -> str:
        return "" if search.before_us is None else f"{1 - search.us / search.before_us:.1%}"

    if searches:
        rows = ((s.backend, s.tokens, s.part, s.choice, gain(s)) for s in searches)
        yield table(("backend", "tokens", "part", "choice", "gain"), rows, left=4)
    if won:
        names = list(times[min(times)])
        figures = ((size, won[size], *(f"{times[size][name]:,.1f}" for name in names)) for size in won)
        yield table(("tokens", "winner", *(f"{name} us" for name in names)), figures, left=2)
    rejected = {(s.backend, s.part, key): fault for s in searches for key, fault in s.rejected.items()}
    for (name, part, key), fault in rejected.items():
        yield f"{name} left out {key} for {part}: {fault.splitlines()[0]}"
