"""`moe-dispatch info`."""

import importlib.metadata
from typing import Any

from rich.table import Table
from rich.text import Text

from ..backend.interface import Backend
from ..base.devices import Target, default_device, target_of
from ..runtime import registry
from ..runtime.selection import obstacles
from .explain import device_fields
from .terminal import Report, reports


@reports
def info() -> Report:
    """Shows the versions, the device and the installed backends."""
    versions = {name: _version_of(name) for name in ("moe-dispatch", "torch", "triton")}
    target, installed = target_of(default_device()), registry.installed()
    backends = [_describe(backend, target) for backend in installed.backends.values()]

    table, notes = Table("backend", "priority", "here", "devices", "weights"), []
    for entry, backend in zip(backends, installed.backends.values(), strict=True):
        devices, kinds = ", ".join(entry["architectures"] or ["any"]), ", ".join(entry["weights"] or ["all"])
        table.add_row(*map(Text, (backend.name, str(backend.priority), entry["here"], devices, kinds)))
        if entry["untested"]:
            notes.append(f"{backend.name} is {backend.caveat}, for {', '.join(entry['untested'])}")
        notes += [f"{backend.name} {obstacle}" for obstacle in entry["obstacles"]]
    notes += [f"plugin {name} failed to load: {failure}" for name, failure in installed.failures.items()]

    heading = ", ".join(f"{name} {version or 'not installed'}" for name, version in versions.items())
    fields = {"versions": versions, "device": device_fields(target), "backends": backends}
    return Report(fields | {"failed_plugins": installed.failures}, [heading, f"device: {target}", table, *notes])


def _version_of(package: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)


def _describe(backend: Backend, target: Target) -> dict[str, Any]:
    declared, in_the_way = backend.capabilities, obstacles(backend, target)
    kinds = dict.fromkeys(format.element if format else "float" for format in declared.formats or ())
    return {
        "name": backend.name,
        "priority": backend.priority,
        "here": "no" if in_the_way else "yes" if backend.is_compiled(target) else "not built",
        "architectures": None if declared.architectures is None else list(declared.architectures),
        "weights": None if declared.formats is None else list(kinds),
        "untested": list(declared.untested),
        "obstacles": in_the_way,
    }
