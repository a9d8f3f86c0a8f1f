"""Runs a layer on several backends, and records those that decline or crash."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any, TypeVar

import torch
from rich.table import Table

from ..api.weights import ExpertWeights
from ..backend.capabilities import objections
from ..base.devices import target_of
from ..runtime import registry
from . import measure
from .options import backend_names
from .output import Report
from .workload import Workload

Result = TypeVar("Result")
REFERENCE = "torch"


class BackendRunner:
    """Keeps the backends that are still running, so that one that crashes stops no other."""

    def __init__(self, workload: Workload, device: torch.device, backend: str | None, with_reference: bool) -> None:
        self.workload, self.device, self.named = workload, device, backend_names(backend)
        self.running: list[str] = []
        self.declined: dict[str, str] = {}
        self.crashed: dict[str, str] = {}
        for name in self.named or registry.installed().backends:
            decision = workload.explain(1, self.device, name)  # No backend declines by batch size.
            if decision.backend and (name != REFERENCE or with_reference or self.named):
                self.running.append(name)
            else:
                self.declined[name] = decision.rejected.get(name, "is the reference")

    def attempt(self, name: str, step: str, work: Callable[..., Result], *arguments: Any) -> Result | None:
        """Returns the result of a backend's work, or None if the backend has crashed, now or before."""
        if name not in self.running:
            return None
        try:
            result = work(*arguments)
            self._synchronize()  # A kernel's fault must be laid on its own backend.
        except Exception as error:
            if measure.is_out_of_memory(error):
                raise
            self.crashed[name] = f"{step}: {type(error).__name__}: {error}"
            self.running = [other for other in self.running if other != name] if self.device_works() else []
            return None
        return result

    def prepare(self, weights: ExpertWeights, begin: Callable[[str], None]) -> dict[str, ExpertWeights]:
        """Returns the weights as each backend has prepared them, so that no later call converts or compiles."""
        prepared = {}
        for name in self.running:
            begin(f"preparing {name}")
            if ready := self.attempt(name, "in prepare()", weights.prepare, name):
                prepared[name] = ready
        return prepared

    def take_turns(self, step: str, timers: Mapping[str, measure.Timer], rounds: int) -> dict[str, float]:
        """Returns each backend's median time, which means nothing if the backend has crashed."""

        def sample(name: str) -> float:
            return self.attempt(name, step, timers[name]) or torch.nan

        return measure.take_turns({name: partial(sample, name) for name in timers}, rounds)

    def can_be_captured(self, name: str) -> bool:
        problem = self.workload.explain(1, self.device, name).problem
        captured = replace(problem, features=problem.features | {"graph_capture"})
        declared = registry.installed().backends[name].capabilities
        return self.device.type == "cuda" and not any(objections(declared, captured))

    def report(
        self, fields: dict[str, Any], body: Iterable[str | Table], ending: Iterable[str], failed: bool
    ) -> Report:
        """Adds the layer, the device and the backends that gave no result to a command's own report."""
        target, failures = target_of(self.device), registry.installed().failures
        heading = {"layer": self.workload.fields(), "device": asdict(target)}
        absent = {"declined": self.declined, "crashed": self.crashed, "failed_plugins": failures}
        notes = [f"not {name}: {reason}" for name, reason in self.declined.items()]
        notes += [f"plugin {name} failed to load: {failure}" for name, failure in failures.items()]
        notes += [f"{name} crashed {reason}" for name, reason in self.crashed.items()]
        parts = [f"layer: {self.workload}", f"device: {target}", *body, *notes, *ending]
        return Report(heading | absent | fields, parts, failed or bool(self.crashed or (self.named and self.declined)))

    def device_works(self) -> bool:
        """Returns False after an illegal access, which makes every CUDA call of the process fail."""
        try:
            self._synchronize()
        except RuntimeError:
            return False
        return True

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
