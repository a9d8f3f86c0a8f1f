"""The backends that a command runs a layer on, and what became of those that gave no result."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch

from ..backend.capabilities import objections
from ..base.devices import target_of
from ..runtime import registry
from .explain import device_fields
from .layers import Layer
from .memory import is_out_of_memory

Result = TypeVar("Result")
REFERENCE = "torch"


@dataclass
class Lineup:
    layer: Layer
    device: torch.device
    named: tuple[str, ...]  # by --backend
    running: list[str] = field(default_factory=list)
    declined: dict[str, str] = field(default_factory=dict)
    crashed: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in self.named or registry.installed().backends:
            decision = self.layer.explain(1, self.device, name)  # no backend declines by batch size
            if decision.backend:
                self.running.append(name)
            else:
                self.declined[name] = decision.rejected[name]

    @property
    def failed(self) -> bool:
        return bool(self.crashed or (self.named and self.declined))

    def attempt(self, name: str, step: str, work: Callable[..., Result], *arguments: Any) -> Result | None:
        """The result of a backend's work, or None if it has crashed: that puts it out, and the others go on."""
        if name not in self.running:
            return None
        try:
            result = work(*arguments)
            self._wait()  # so that a kernel's fault is laid on its own backend
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self.crashed[name] = f"{step}: {type(error).__name__}: {error}"
            self.running = [other for other in self.running if other != name] if self.device_works() else []
            return None
        return result

    def can_be_captured(self, name: str) -> bool:
        problem = self.layer.explain(1, self.device, name).problem
        captured = replace(problem, features=problem.features | {"graph_capture"})
        declared = registry.installed().backends[name].capabilities
        return self.device.type == "cuda" and not any(objections(declared, captured))

    def heading(self) -> list[str]:
        return [f"layer: {self.layer}", f"device: {target_of(self.device)}"]

    def notes(self) -> list[str]:
        return [
            *(f"not {name}: {reason}" for name, reason in self.declined.items()),
            *(f"plugin {name} failed to load: {failure}" for name, failure in registry.installed().failures.items()),
            *(f"{name} crashed {reason}" for name, reason in self.crashed.items()),
        ]

    def fields(self) -> dict[str, Any]:
        return {
            "layer": self.layer.fields(),
            "device": device_fields(target_of(self.device)),
            "declined": self.declined,
            "crashed": self.crashed,
            "failed_plugins": registry.installed().failures,
        }

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def device_works(self) -> bool:
        """After an illegal access, every CUDA call of the process fails."""
        try:
            self._wait()
        except RuntimeError:
            return False
        return True
