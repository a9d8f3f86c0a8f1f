"""Runs a layer on several backends, compares and times them, and records those that decline or crash."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from rich.table import Table
from torch import Tensor

from ..api.run import run
from ..backend.capabilities import objections
from ..backend.problem import Call
from ..base.devices import target_of
from ..quant.formats import Format
from ..runtime import registry
from ..testing.cases import Case
from ..testing.oracle import ROW_COPIES, Comparison, Expected, compare_rows, expected
from . import measure
from .measure import REST_SECONDS, Timer
from .options import backend_names
from .output import Report
from .workload import Workload

Result = TypeVar("Result")
Launch = Callable[[Call], object]
REFERENCE = "torch"
BATCH_COPIES = 6  # The batches' inputs and outputs take as much as this many of the largest, in fp32.


class BackendRunner:
    """Keeps the backends that are still running, so that one that crashes stops no other.

    Every batch is cut from one long batch. Tokens don't affect each other, so one reference serves all sizes.
    """

    def __init__(
        self, layer: Workload, device: torch.device, backend: str | None, sizes: list[int], compares: bool
    ) -> None:
        self.layer, self.device, self.named, self.sizes = layer, device, backend_names(backend), sizes
        self.running: list[str] = []
        self.declined: dict[str, str] = {}
        self.crashed: dict[str, str] = {}
        self._prepared: dict[str, Any] = {}
        self._expected: dict[Format | None, Expected] = {}
        for name in self.named or registry.installed().backends:
            decision = layer.explain(1, device, name)  # No backend declines by batch size.
            if decision.backend and (name != REFERENCE or not compares or self.named):
                self.running.append(name)
            else:
                self.declined[name] = decision.rejected.get(name, "is the reference")
        if self.running:
            rows = BATCH_COPIES + compares * ROW_COPIES * (layer.k + layer.meta.shared)
            layer.check_fits(device, max(sizes), 4 * rows * layer.hidden)

    @cached_property
    def case(self) -> Case:
        """Draws the weights and all tokens at once, since a capture that fails can leave torch unable to draw more."""
        torch.manual_seed(0)
        weights = self.layer.make(self.device)
        hidden, topk = self.layer.batch(max(size * measure.routings_for(size) for size in self.sizes), self.device)
        return Case(hidden, weights, *topk)

    def calls(self, tokens: int) -> list[Call]:
        """Returns a call for each routing. Its tensors are copies, since a slice may be aligned differently."""
        case, problem = self.case, self.layer.explain(tokens, self.device, REFERENCE).problem
        options: Any = {"weight_on_input": case.weights.weight_on_input, "out": torch.empty_like(case.hidden[:tokens])}
        parts = (rows[: tokens * measure.routings_for(tokens)].split(tokens) for rows in (case.hidden, *case.topk))
        return [
            Call(problem=problem, hidden=hidden.clone(), topk_weights=scores.clone(), topk_ids=ids.clone(), **options)
            for hidden, scores, ids in zip(*parts, strict=True)
        ]

    def attempt(self, name: str, step: str, work: Callable[..., Result], *arguments: Any) -> Result | None:
        """Returns the result of a backend's work, or None if the backend has crashed, now or before."""
        if name not in self.running:
            return None
        try:
            result = work(*arguments)
            torch.get_device_module(self.device).synchronize()  # A kernel's fault must be laid on its own backend.
        except Exception as error:
            if measure.is_out_of_memory(error):
                raise
            self.crashed[name] = f"{step}: {type(error).__name__}: {error}"
            self.running = [other for other in self.running if other != name] if measure.works(self.device) else []
            return None
        return result

    def prepare(self, begin: Callable[[str], None]) -> None:
        """Has each backend prepare the weights, so that no later call converts or compiles."""
        for name in self.running:
            begin(f"preparing the weights for {name}")
            self._prepared[name] = self.attempt(name, "in prepare()", self.case.weights.prepare, name)

    def run(self, name: str, call: Call, out: Tensor | None = None) -> Tensor:
        return run(call.hidden, self._prepared[name], (call.topk_weights, call.topk_ids), backend=name, out=out)

    def compare(self, name: str, tokens: int, launch: Launch | None = None) -> Comparison:
        """Measures what `launch`, or else `run`, writes against the reference."""
        decision, call = self.layer.explain(tokens, self.device, name), self.calls(tokens)[0]
        if (format := decision.activation_format) not in self._expected:
            self._expected[format] = expected(self.case.take(slice(max(self.sizes))), decision, self.device)
        call.out.fill_(torch.nan)
        launch = launch or partial(self.run, name, out=call.out)
        launch(call)
        return compare_rows(name, call.out, Expected(*(part[:tokens] for part in self._expected[format])))

    def time(self, tokens: int) -> dict[str, float]:
        """Returns each backend's median time through `run`."""
        step, calls, timers = f"at T={tokens}", self.calls(tokens) if self.running else [], {}
        for name in self.running:
            if timer := self.attempt(name, step, self.timer, name, partial(self.run, name), calls):
                timers[name] = lambda name=name, timer=timer: self.attempt(name, step, timer) or torch.nan
        return {name: us for name, us in measure.take_turns(timers).items() if name in self.running}

    def timer(self, name: str, launch: Launch, calls: Sequence[Call], rest: float = REST_SECONDS) -> Timer:
        work = [partial(launch, call) for call in calls]
        work[0]()  # This warms it up.
        return measure.graph_timer(work, rest) if self.can_be_captured(name) else measure.eager_timer(work, self.device)

    def can_be_captured(self, name: str) -> bool:
        problem = self.layer.explain(1, self.device, name).problem
        captured = replace(problem, features=problem.features | {"graph_capture"})
        declared = registry.installed().backends[name].capabilities
        return self.device.type == "cuda" and not any(objections(declared, captured))

    def report(self, fields: dict[str, Any], body: Iterable[str | Table], *ending: str, failed: bool = False) -> Report:
        """Adds the layer, the device and the backends that gave no result to a command's own report."""
        target, failures = target_of(self.device), registry.installed().failures
        heading = {"layer": self.layer.fields(), "device": asdict(target)}
        absent = {"declined": self.declined, "crashed": self.crashed, "failed_plugins": failures}
        notes = [f"not {name}: {reason}" for name, reason in self.declined.items()]
        notes += [f"plugin {name} failed to load: {failure}" for name, failure in failures.items()]
        notes += [f"{name} crashed {reason}" for name, reason in self.crashed.items()]
        parts = [f"layer: {self.layer}", f"device: {target}", *body, *notes, *ending]
        is_whole = fields["results"] and not self.crashed and not (self.named and self.declined)
        return Report(heading | absent | fields, parts, failed or not is_whole)
