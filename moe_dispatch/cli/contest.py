"""Checks ways to run one layer against the reference, and times them against each other."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from ..api.weights import ExpertWeights
from ..backend.problem import Call
from ..base.errors import UnsupportedError
from ..quant.formats import Format
from ..runtime.selection import Decision
from ..testing.oracle import row_errors
from . import timing
from .lineup import REFERENCE, Lineup
from .memory import is_out_of_memory

Key = TypeVar("Key")
Runner = Callable[[Call], object]

FINALISTS = 3
FINAL_ROUNDS = 5
REST_SECONDS = 0.01
SCREENING_ROUTINGS = 6
MARGIN = 0.01  # a change must gain this share of the time, or it is taken for noise


@dataclass(frozen=True, kw_only=True)
class Search:
    """One choice of a backend at one batch size. These are the fields of the JSON."""

    backend: str
    tokens: int
    part: str
    choice: str
    us: float
    before_us: float | None
    candidates: int
    rejected: dict[str, str]


class Contest:
    """Every batch is a part of one long batch. Tokens don't affect each other, so one reference serves all sizes."""

    def __init__(self, lineup: Lineup, weights: ExpertWeights, sizes: Sequence[int]) -> None:
        self.lineup, self.layer, self.weights, self.sizes = lineup, lineup.layer, weights, sizes
        self.hidden, self.topk = self.layer.batch(self.length(sizes), lineup.device)
        self.out = torch.empty_like(self.hidden[: max(sizes)])
        self.searches: list[Search] = []
        self._expected: dict[Format | None, tuple[Tensor, ...]] = {}

    @staticmethod
    def length(sizes: Sequence[int]) -> int:
        return max(size * timing.routings_for(size) for size in sizes)

    def call(self, tokens: int) -> Call:
        return Call(
            problem=self.layer.explain(tokens, self.lineup.device, REFERENCE).problem,
            hidden=self.hidden[:tokens],
            topk_weights=self.topk.weights[:tokens],
            topk_ids=self.topk.ids[:tokens],
            expert_map=None,
            routed_scaling_factor=1.0,
            weight_on_input=self.layer.weight_on_input,
            combine=True,
            out=self.out[:tokens],
        )

    def routings(self, call: Call) -> list[Call]:
        """Calls like it on other tokens. They are copies, since a slice may be aligned differently."""
        tokens = call.problem.tokens
        parts = (rows[: tokens * timing.routings_for(tokens)].split(tokens) for rows in (self.hidden, *self.topk))
        return [
            replace(call, hidden=hidden.clone(), topk_weights=weights.clone(), topk_ids=ids.clone())
            for hidden, weights, ids in zip(*parts, strict=True)
        ]

    def check(self, backend: str, runner: Runner, call: Call) -> None:
        """Raises unless the result matches the reference."""
        tokens = call.problem.tokens
        wanted = [part[:tokens] for part in self._reference(backend, tokens)]
        call.out.fill_(torch.nan)
        runner(call)
        error, tolerance = row_errors(call.out, *wanted)
        if wrong := int((~(error <= tolerance)).sum()):
            raise UnsupportedError(f"{wrong} of {tokens} rows differ from the reference")

    def timer(self, backend: str, runner: Runner, calls: Sequence[Call], rest: float = REST_SECONDS) -> timing.Timer:
        work = [partial(runner, call) for call in calls]
        if not self.lineup.can_be_captured(backend):
            return timing.eager_timer(work, self.lineup.device)
        torch.cuda.empty_cache()  # a capture can't take back what earlier graphs held
        return timing.graph_timer(work, rest)

    def fastest(self, backend: str, part: str, call: Call, candidates: Mapping[Key, Runner]) -> Key:
        """One quick sample of each, and then the best few take turns with the first."""
        calls, present = self.routings(call), next(iter(candidates))
        screened, rejected = {}, {}
        for key, runner in candidates.items():
            if fault := self._fault(backend, runner, call):
                rejected[str(key)] = fault
            else:
                screened[key] = self.timer(backend, runner, calls[:SCREENING_ROUTINGS], rest=0)()
        if not screened:
            raise UnsupportedError(f"no candidate for {part} works at T={len(call.out)}: {rejected[str(present)]}")

        quickest = sorted(screened, key=screened.__getitem__)[:FINALISTS]
        finalists = [key for key in screened if key == present or key in quickest]
        times = timing.take_turns({key: self.timer(backend, candidates[key], calls) for key in finalists}, FINAL_ROUNDS)
        best = min(times, key=lambda key: times[key] * (1 if key == present else 1 + MARGIN))
        self.searches.append(
            Search(
                backend=backend,
                tokens=call.problem.tokens,
                part=part,
                choice=str(best),
                us=times[best],
                before_us=times.get(present),
                candidates=len(candidates),
                rejected=rejected,
            )
        )
        return best

    def _fault(self, backend: str, runner: Runner, call: Call) -> str | None:
        try:
            self.check(backend, runner, call)
        except Exception as error:
            if is_out_of_memory(error) or not self.lineup.device_works():
                raise
            return f"{type(error).__name__}: {error}"
        return None

    def _reference(self, backend: str, tokens: int) -> tuple[Tensor, ...]:
        from ..testing.cases import Case  # these import the reference backend, which other commands don't need
        from ..testing.oracle import expected

        def decision(size: int) -> Decision:
            return self.layer.explain(size, self.lineup.device, backend)

        format = decision(tokens).activation_format
        if format not in self._expected or len(self._expected[format][0]) < tokens:
            most = max(size for size in self.sizes if decision(size).activation_format == format)
            call = self.call(most)
            options = {"weight_on_input": call.weight_on_input}
            case = Case(call.hidden, self.weights, call.topk_weights, call.topk_ids, options=options)
            self._expected[format] = expected(case, decision(most), self.lineup.device)
        return self._expected[format]
