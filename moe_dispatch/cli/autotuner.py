"""Runs a backend's own search: checks its candidates against the reference, and times them against each other."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from ..backend.problem import Call, Tuning
from ..base.errors import UnsupportedError
from ..runtime import registry
from . import measure
from .measure import Key
from .runner import BackendRunner, Launch

FINALISTS = 3
FINAL_ROUNDS = 5
REST_SECONDS = 0.01
SCREENING_ROUTINGS = 6
MARGIN = 0.01  # A change must gain this share of the time, or it is taken for noise.


def verify(runner: BackendRunner, name: str, tokens: int, launch: Launch | None = None) -> None:
    if wrong := runner.compare(name, tokens, launch).wrong_rows:
        raise UnsupportedError(f"{wrong} of {tokens} rows differ from the reference")


@torch.no_grad()
def search(
    runner: BackendRunner, name: str, folder: Path, searches: list[dict[str, Any]], begin: Callable[[str], None]
) -> list[Path]:
    """Returns the files that the backend wrote, and adds a record of each choice to `searches`."""

    def fastest(part: str, call: Call, candidates: Mapping[Key, Launch]) -> Key:
        """Samples each right candidate once. Then the best few take turns with the present one."""
        tokens, present = call.problem.tokens, next(iter(candidates))
        if (name, tokens) not in ((done["backend"], done["tokens"]) for done in searches):
            begin(f"searching for {name} at T={tokens}")
        calls, screened, rejected = runner.calls(tokens), {}, {}
        for key, candidate in candidates.items():
            try:
                verify(runner, name, tokens, candidate)
            except Exception as error:
                if measure.is_out_of_memory(error) or not measure.works(runner.device):
                    raise
                rejected[str(key)] = f"{type(error).__name__}: {error}"
            else:
                screened[key] = runner.timer(name, candidate, calls[:SCREENING_ROUTINGS], rest=0)()
        if not screened:
            raise UnsupportedError(f"no candidate for {part} works at T={tokens}: {rejected[str(present)]}")

        finalists = {present, *sorted(screened, key=screened.__getitem__)[:FINALISTS]}
        timers = {key: runner.timer(name, candidates[key], calls, REST_SECONDS) for key in screened if key in finalists}
        times = measure.take_turns(timers, FINAL_ROUNDS)
        best = min(times, key=lambda key: times[key] * (1 if key == present else 1 + MARGIN))
        choice = {"backend": name, "tokens": tokens, "part": part, "choice": str(best), "us": times[best]}
        searches.append(choice | {"before_us": times.get(present), "candidates": len(candidates), "rejected": rejected})
        return best

    tuning = Tuning(folder=folder, calls=[runner.calls(size)[0] for size in runner.sizes], fastest=fastest)
    return registry.installed().backends[name].tune(runner.case.weights, tuning)
