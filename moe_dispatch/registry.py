"""Finds the installed backends. Ours arrive through the same entry point as anyone's."""

import functools
import importlib.metadata
import logging
import re
from dataclasses import dataclass, field

import pluggy

from .capabilities import Backend, Capabilities

GROUP = "moe_dispatch"
hookimpl = pluggy.HookimplMarker(GROUP)
logger = logging.getLogger("moe_dispatch")


class Hooks:
    @pluggy.HookspecMarker(GROUP)
    def moe_dispatch_backends(self) -> list[Backend]:
        """The backends that a plugin offers."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Registry:
    backends: dict[str, Backend]  # highest priority first
    failures: dict[str, str] = field(default_factory=dict)  # entry point to what went wrong
    ruled_out: dict[tuple[str, str], str] = field(default_factory=dict)  # backend and architecture to what went wrong


@functools.cache
def installed() -> Registry:
    backends: dict[str, Backend] = {}
    failures = {}
    # Ours go first, so that a plugin can't take their names.
    entry_points = importlib.metadata.entry_points(group=GROUP)
    for entry in sorted(entry_points, key=lambda e: (not e.value.startswith("moe_dispatch_backends."), e.name)):
        try:
            backends |= _load(entry, taken=backends)
        except Exception as error:
            failures[entry.name] = f"{type(error).__name__}: {error}"
            logger.warning("left out the plugin %s (%s): %s", entry.name, entry.value, failures[entry.name])
    return Registry(dict(sorted(backends.items(), key=lambda item: -item[1].priority)), failures)


def _load(entry: importlib.metadata.EntryPoint, taken: dict[str, Backend]) -> dict[str, Backend]:
    manager = pluggy.PluginManager(GROUP)  # one each, so that a failure has a known owner
    manager.add_hookspecs(Hooks)
    manager.register(entry.load(), entry.name)
    manager.check_pending()
    found: dict[str, Backend] = {}
    for offered in manager.hook.moe_dispatch_backends():
        for backend in offered:
            if not isinstance(backend, Backend) or not isinstance(backend.capabilities, Capabilities):
                raise TypeError(f"{backend!r} is not an instance of Backend with Capabilities")
            if not re.fullmatch(r"[\w.-]+", backend.name) or not isinstance(backend.priority, int):
                raise TypeError(f"backend {backend.name!r} needs a one-word name and an integer priority")
            if backend.name in taken or backend.name in found:
                raise ValueError(f"the backend name {backend.name!r} is in use")
            found[backend.name] = backend
    return found
