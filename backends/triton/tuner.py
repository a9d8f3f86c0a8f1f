"""Searches each projection's config in turn, by the time of the whole layer, and writes the table."""

from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from moe_dispatch import BuildError
from moe_dispatch.backend import Call, Experts, Problem, Tuning

from . import candidates, plan, tables
from .compilers import compilers
from .layer import TritonLayer
from .plan import GemvPlan, Plan
from .tiles import STEPS, Step

LISTED = tuple(1 << power for power in range(14))  # the batch sizes of a new table


def tune(weights: Experts, tuning: Tuning) -> list[Path]:
    layer, written = TritonLayer(weights), set()
    # A table's strips are not used for transposed weights.
    calls = [call for call in tuning.calls if not (plan.is_tiny(call.problem) and any(layer.transposed))]
    problems = [next(call.chunks(plan.chunk_tokens(call.problem))).problem for call in calls]  # as tables are asked
    plans = [layer.plan(problem) for problem in problems]
    with compilers(weights) as compile_soon:
        for problem, best in zip(problems, plans, strict=True):  # What all the choices share comes first.
            compile_soon(problem, best)
        builds: dict[tuple[Step, Any], Future[str | None]] = {}
        for (problem, best), step in product(zip(problems, plans, strict=True), STEPS):
            for choice in _choices(problem, best, step):
                if (step, choice) not in builds:
                    builds[step, choice] = compile_soon(problem, replace(best, **{step: choice}))

        for call, problem, best in zip(calls, problems, plans, strict=True):
            for step in STEPS:
                tried = {choice: replace(best, **{step: choice}) for choice in _choices(problem, best, step)}
                runners = {c: partial(_run, layer, forced, builds[step, c].result()) for c, forced in tried.items()}
                best = tried[tuning.fastest(step, call, runners)]
            written.add(_save(tuning.folder, problem, best))
    return list(written)


def _choices(problem: Problem, best: Plan, step: Step) -> list[Any]:
    """Returns the configs to try, the present one first."""
    others = candidates.gemv_configs if isinstance(best, GemvPlan) else candidates.gemm_configs
    return list(dict.fromkeys([getattr(best, step), *others(problem, step)]))


def _run(layer: TritonLayer, forced: Plan, build_fault: str | None, call: Call) -> None:
    if build_fault:
        raise BuildError(build_fault)
    layer.run(call, forced)


def _save(folder: Path, problem: Problem, best: Plan) -> Path:
    """Writes a plan. The nearest listed size serves any batch, so a new table begins with what every size has now."""
    table = plan.find_table(problem)
    sizes = {*table.up, *table.down} if table else LISTED
    start = {}
    for tokens in sizes:
        configs = plan.listed_configs(replace(problem, tokens=tokens, all_experts=None), table)
        start[tokens] = tables.entry(*configs, table.strips.get(tokens) if table else None)
    if isinstance(best, GemvPlan):
        entry = tables.entry(*plan.listed_configs(problem, table), (best.up, best.down))
    else:
        entry = tables.entry(best.up, best.down)
    path = tables.write(folder, tables.file_name(problem), start, tables.local_tokens(problem), entry)
    plan.reread_tables()
    return path
