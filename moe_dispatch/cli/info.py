"""Defines `moe-dispatch info`."""

import importlib.metadata
from dataclasses import asdict
from typing import Any

import click

from ..backend.interface import Backend
from ..base.devices import Target, default_device, target_of
from ..runtime import registry
from ..runtime.selection import obstacles
from .output import Report, ReportCommand, table


@click.command(cls=ReportCommand)
def info() -> Report:
    """Shows the versions, the device and the installed backends."""
    versions = {name: _version_of(name) for name in ("moe-dispatch", "torch", "triton")}
    target, installed = target_of(default_device()), registry.installed()
    backends = [_describe(backend, target) for backend in installed.backends.values()]
    caveats = dict.fromkeys(backend.caveat for backend in installed.backends.values() if backend.capabilities.untested)
    marks = {caveat: "*" * count for count, caveat in enumerate(caveats, 1)}

    rows, notes = [], [f"{mark} {caveat}" for caveat, mark in marks.items()]
    for entry, backend in zip(backends, installed.backends.values(), strict=True):
        names = entry["architectures"] or ["any", *entry["untested"]]
        devices = " ".join(name + marks[backend.caveat] if name in entry["untested"] else name for name in names)
        rows.append((backend.name, backend.priority, entry["here"], devices, " ".join(entry["weights"] or ["all"])))
        if "any" in names or target.architecture in names:  # Otherwise the table gives the reason.
            notes += [f"{backend.name} {obstacle}" for obstacle in entry["obstacles"]]
    notes += [f"plugin {name} failed to load: {failure}" for name, failure in installed.failures.items()]

    heading = ", ".join(f"{name} {version or 'not installed'}" for name, version in versions.items())
    shown = table(("backend", "priority", "here", "devices", "weights"), rows, left=5)
    fields = {"versions": versions, "device": asdict(target), "backends": backends}
    return Report(fields | {"failed_plugins": installed.failures}, [heading, f"device: {target}", shown, *notes])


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
