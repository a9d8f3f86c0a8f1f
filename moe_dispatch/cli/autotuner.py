"""Checks ways to run one layer against the reference, and times them against each other."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..api.run import run
from ..api.weights import ExpertWeights
from ..backend.problem import Call
from ..base.errors import UnsupportedError
from ..quant.formats import Format
from ..testing.cases import Case
from ..testing.oracle import Expected, expected, row_errors
from . import measure
from .measure import Key
from .runner import REFERENCE, BackendRunner

Candidate = Callable[[Call], object]

FINALISTS = 3
FINAL_ROUNDS = 5
REST_SECONDS = 0.01
SCREENING_ROUTINGS = 6
MARGIN = 0.01  # A change must gain this share of the time, or it is taken for noise.


class Autotuner:
    """Cuts every batch from one long batch. Tokens don't affect each other, so one reference serves all sizes."""

    def __init__(self, runner: BackendRunner, weights: ExpertWeights, sizes: Sequence[int]) -> None:
        self.runner, self.workload, self.weights, self.sizes = runner, runner.workload, weights, sizes
        self.hidden, self.topk = self.workload.batch(max(n * measure.routings_for(n) for n in sizes), runner.device)
        self.out = torch.empty_like(self.hidden[: max(sizes)])
        self.searches: list[dict[str, Any]] = []
        self._expected: dict[Format | None, Expected] = {}

    def call(self, tokens: int) -> Call:
        return Call(
            problem=self.workload.explain(tokens, self.runner.device, REFERENCE).problem,
            hidden=self.hidden[:tokens],
            topk_weights=self.topk.weights[:tokens],
            topk_ids=self.topk.ids[:tokens],
            expert_map=None,
            routed_scaling_factor=1.0,
            weight_on_input=self.weights.weight_on_input,
            combine=True,
            out=self.out[:tokens],
        )

    def fastest(self, backend: str, part: str, call: Call, candidates: Mapping[Key, Candidate]) -> Key:
        """Returns the fastest right candidate. Each is sampled once; then the best few take turns with the first."""
        calls, present, tokens = self._routings(call), next(iter(candidates)), call.problem.tokens
        screened, rejected = {}, {}
        for key, candidate in candidates.items():
            try:
                self._check(backend, candidate, call)
            except Exception as error:
                if measure.is_out_of_memory(error) or not self.runner.device_works():
                    raise
                rejected[str(key)] = f"{type(error).__name__}: {error}"
            else:
                screened[key] = self.timer(backend, candidate, calls[:SCREENING_ROUTINGS], rest=0)()
        if not screened:
            raise UnsupportedError(f"no candidate for {part} works at T={tokens}: {rejected[str(present)]}")

        finalists = {present, *sorted(screened, key=screened.__getitem__)[:FINALISTS]}
        timers = {key: self.timer(backend, candidates[key], calls) for key in screened if key in finalists}
        times = measure.take_turns(timers, FINAL_ROUNDS)
        best = min(times, key=lambda key: times[key] * (1 if key == present else 1 + MARGIN))
        search = {"backend": backend, "tokens": tokens, "part": part, "choice": str(best), "us": times[best]}
        others = {"before_us": times.get(present), "candidates": len(candidates), "rejected": rejected}
        self.searches.append(search | others)
        return best

    def time_backends(self, prepared: Mapping[str, ExpertWeights], tokens: int) -> dict[str, float]:
        """Returns each backend's time through `run`. One that differs from the reference counts as crashed."""
        runner, step, first = self.runner, f"at T={tokens}", self.call(tokens)
        calls, timers = self._routings(first), {}

        def forced(name: str, call: Call) -> None:
            run(call.hidden, prepared[name], (call.topk_weights, call.topk_ids), backend=name, out=call.out)

        for name in runner.running:
            runner.attempt(name, step, self._check, name, partial(forced, name), first)
            if timer := runner.attempt(name, step, self.timer, name, partial(forced, name), calls):
                timers[name] = timer
        return runner.take_turns(step, timers, FINAL_ROUNDS)

    def timer(
        self, backend: str, launch: Candidate, calls: Sequence[Call], rest: float = REST_SECONDS
    ) -> measure.Timer:
        work = [partial(launch, call) for call in calls]
        if not self.runner.can_be_captured(backend):
            return measure.eager_timer(work, self.runner.device)
        torch.cuda.empty_cache()  # A capture can't take back what earlier graphs held.
        return measure.graph_timer(work, rest)

    def _routings(self, call: Call) -> list[Call]:
        """Returns calls like this one on other tokens. They are copies, since a slice may be aligned differently."""
        tokens = call.problem.tokens
        parts = (rows[: tokens * measure.routings_for(tokens)].split(tokens) for rows in (self.hidden, *self.topk))
        return [
            replace(call, hidden=hidden.clone(), topk_weights=weights.clone(), topk_ids=ids.clone())
            for hidden, weights, ids in zip(*parts, strict=True)
        ]

    def _check(self, backend: str, candidate: Candidate, call: Call) -> None:
        """Raises unless the result matches the reference."""
        tokens = call.problem.tokens
        wanted = [part[:tokens] for part in self._reference(backend, tokens)]
        call.out.fill_(torch.nan)
        candidate(call)
        error, tolerance = row_errors(call.out, *wanted)
        if wrong := int((~(error <= tolerance)).sum()):
            raise UnsupportedError(f"{wrong} of {tokens} rows differ from the reference")

    def _reference(self, backend: str, tokens: int) -> Expected:
        decide = partial(self.workload.explain, device=self.runner.device, backend=backend)
        format = decide(tokens).activation_format
        if format not in self._expected or len(self._expected[format].result) < tokens:
            call = self.call(max(size for size in self.sizes if decide(size).activation_format == format))
            case = Case(call.hidden, self.weights, call.topk_weights, call.topk_ids)
            self._expected[format] = expected(case, decide(call.problem.tokens), self.runner.device)
        return self._expected[format]
