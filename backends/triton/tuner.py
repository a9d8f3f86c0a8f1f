"""Searches each projection's tile or strip in turn, by the time of the whole layer, and writes the table."""

from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from moe_dispatch import BuildError, ExpertWeights
from moe_dispatch.backend import Call, Problem, Tuning

from . import candidates, plan, tables
from .compilers import compilers
from .layer import TritonLayer
from .plan import GemvPlan, Plan
from .tiles import STEPS, Step

LISTED = tuple(1 << power for power in range(14))  # the batch sizes of a new table


def tune(weights: ExpertWeights, tuning: Tuning) -> list[Path]:
    layer, written = TritonLayer(weights), set()
    # A table's strips are not used for transposed weights.
    calls = [call for call in tuning.calls if not (plan.is_tiny(call.problem) and any(layer.transposed))]
    problems = [next(call.chunks(plan.chunk_tokens(call.problem))).problem for call in calls]  # as tables are asked
    cuts = [layer.cut(problem) for problem in problems]
    with compilers(weights) as compile_soon:
        for problem, cut in zip(problems, cuts, strict=True):  # first, what all the choices share
            compile_soon(problem, cut)
        builds: dict[tuple[Step, Any], Future[str | None]] = {}
        for (problem, cut), step in product(zip(problems, cuts, strict=True), STEPS):
            for choice in _choices(problem, cut, step):
                if (step, choice) not in builds:
                    builds[step, choice] = compile_soon(problem, _with(cut, step, choice))

        for call, problem, cut in zip(calls, problems, cuts, strict=True):
            for step in STEPS:
                choices = _choices(problem, cut, step)
                runners = {c: partial(_run, layer, _with(cut, step, c), builds[step, c].result()) for c in choices}
                cut = _with(cut, step, tuning.fastest(step, call, runners))
            written.add(_save(tuning.folder, problem, cut))
    return list(written)


def _choices(problem: Problem, cut: Plan, step: Step) -> list[Any]:
    """The present one comes first."""
    others = candidates.strips_for if isinstance(cut, GemvPlan) else candidates.tiles_for
    return list(dict.fromkeys([getattr(cut, step), *others(problem, step)]))


def _with(cut: Plan, step: Step, choice: Any) -> Plan:
    return replace(cut, up=choice) if step == "up" else replace(cut, down=choice)


def _run(layer: TritonLayer, cut: Plan, build_fault: str | None, call: Call) -> None:
    if build_fault:
        raise BuildError(build_fault)
    layer.run(call, cut)


def _save(folder: Path, problem: Problem, cut: Plan) -> Path:
    """The nearest listed size serves any batch, so a new table begins with what every size has now."""
    table = plan.find_table(problem)
    sizes = {*table.up, *table.down} if table else LISTED
    start = {tokens: _present_entry(replace(problem, tokens=tokens), table) for tokens in sizes}
    if isinstance(cut, GemvPlan):
        entry = tables.entry(*plan.listed_tiles(problem, table), (cut.up, cut.down))
    else:
        entry = tables.entry(cut.up, cut.down)
    path = tables.write(folder, tables.file_name(problem), start, problem.tokens, entry)
    plan.reread_tables()
    return path


def _present_entry(problem: Problem, table: tables.Table | None) -> dict[str, Any]:
    return tables.entry(*plan.listed_tiles(problem, table), table.strips.get(problem.tokens) if table else None)
