"""From the backends' times to an entry of a winner table."""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from ..backend.problem import Problem
from ..base.tables import update_config
from ..runtime import winners
from ..runtime.selection import AUTOMATIC, clear_cache, decide
from .contest import MARGIN

SIZES = tuple(1 << power for power in range(14))
Times = Mapping[int, Mapping[str, float]]  # by batch size and backend


def winners_of(times: Times) -> dict[int, str]:
    """The run of backends that loses the least time, where each change of backend costs a margin."""
    best: dict[str, tuple[float, list[str]]] = {"": (0.0, [])}  # by the last backend
    for _, of_size in sorted(times.items()):
        best = {
            name: min(
                (lost + us / min(of_size.values()) + MARGIN * (last != name), [*run, name])
                for last, (lost, run) in best.items()
            )
            for name, us in of_size.items()
        }
    return dict(zip(sorted(times), min(best.values())[1], strict=True))


def record(folder: Path, problem: Problem, measured: Mapping[int, str]) -> Path:
    """Enters the layer in its card's table. Batch sizes that were not measured keep the backend that they have."""
    shape = (problem.experts + problem.shared, problem.hidden, problem.intermediate)
    sizes = dict(zip(winners.SHAPE_KEYS, (*shape, problem.slots_per_token), strict=True))

    def merged(table: dict[str, Any]) -> dict[str, Any]:
        layers, listed = table.get("layers", []), set(SIZES)
        # A table lists its layers before its rules.
        for index, entry in enumerate(winners.read(path).entries if table else ()):
            if (entry.format, entry.shape) == (problem.format, shape):
                listed |= {max(1, math.ceil(round(rows * shape[0] / sizes["k"], 6))) for rows in entry.turns}
                del layers[index]
        clear_cache()  # another process may have written since
        chosen = {tokens: _present_choice(replace(problem, tokens=tokens)) for tokens in listed} | dict(measured)
        turns = {str(next(run)): name for name, run in groupby(sorted(chosen), chosen.__getitem__)}
        layer = {"weights": problem.format and asdict(problem.format), **sizes, "from_tokens": turns}
        return {"architecture": problem.target.architecture} | table | {"layers": [*layers, layer]}

    path = folder / "winners" / winners.file_name(problem.target)
    update_config(path, winners.FORMAT_VERSION, merged)
    clear_cache()
    return path


def _present_choice(problem: Problem) -> str | None:
    return decide(problem, AUTOMATIC._replace(may_compile=True)).backend
