"""Finds the installed backends. Ours arrive through the same entry point as anyone's."""

import functools
import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from importlib import metadata

import pluggy

from ..backend import Backend, Capabilities
from ..base.errors import summary
from ..base.log import logger

GROUP = "moe_dispatch"
hookimpl = pluggy.HookimplMarker(GROUP)


class Hooks:
    @pluggy.HookspecMarker(GROUP)
    def moe_dispatch_backends(self) -> list[Backend]:
        """Returns the backends that a plugin offers."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Registry:
    backends: dict[str, Backend]  # highest priority first
    failures: dict[str, str] = field(default_factory=dict)  # entry point to what went wrong
    ruled_out: dict[tuple[str, str], str] = field(default_factory=dict)  # backend and architecture to what went wrong


@functools.cache
def installed() -> Registry:
    backends: dict[str, Backend] = {}
    failures: dict[str, str] = {}
    for entry in _entry_points():
        try:
            backends |= _load(entry, taken=backends)
        except (Exception, SystemExit) as error:  # a plugin that finds no GPU may exit
            name = f"{entry.name} ({entry.value})" if entry.name in failures else entry.name
            failures[name] = f"{type(error).__name__}: {error}"
            logger.warning("left out the plugin %s (%s): %s", entry.name, entry.value, failures[name])
            logger.debug("the plugin %s failed here", entry.name, exc_info=True)
    return Registry(dict(sorted(backends.items(), key=lambda item: -item[1].priority)), failures)


def _entry_points() -> list[metadata.EntryPoint]:
    """Lists ours first, so that a plugin can't take their names, and all in an order that sys.path can't change."""
    ours = {(e.name, e.value) for package in metadata.distributions(name="moe-dispatch") for e in package.entry_points}
    return sorted(metadata.entry_points(group=GROUP), key=lambda e: ((e.name, e.value) not in ours, e.name, e.value))


def _load(entry: metadata.EntryPoint, taken: dict[str, Backend]) -> dict[str, Backend]:
    manager = pluggy.PluginManager(GROUP)  # one each, so that a failure has a known owner
    manager.add_hookspecs(Hooks)
    manager.register(entry.load(), entry.name)
    manager.check_pending()
    if not manager.hook.moe_dispatch_backends.get_hookimpls():
        raise TypeError(f"{entry.value} has no function moe_dispatch_backends marked with @moe_dispatch.hookimpl")
    found: dict[str, Backend] = {}
    for offered in manager.hook.moe_dispatch_backends() or [None]:  # pluggy drops a result of None
        if not isinstance(offered, Iterable) or isinstance(offered, str):
            raise TypeError(f"moe_dispatch_backends must return a list of backends, got {summary(offered)}")
        for backend in offered:
            _check(backend)
            if holder := (taken | found).get(backend.name):
                raise ValueError(f"the backend name {backend.name!r} is in use, by {type(holder).__module__}")
            found[backend.name] = backend
    return found


def _check(backend: object) -> None:
    if not isinstance(backend, Backend):
        raise TypeError(f"{backend!r} is not an instance of Backend")
    kind = type(backend).__name__
    name, priority, declared = (getattr(backend, field, None) for field in ("name", "priority", "capabilities"))
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name):
        raise TypeError(f"{kind}.name must be one word, got {summary(name)}")
    if not isinstance(priority, int):
        raise TypeError(f"{kind}.priority must be an integer, got {summary(priority)}")
    if not isinstance(declared, Capabilities):
        raise TypeError(f"{kind}.capabilities must be a Capabilities, got {summary(declared)}")
    if not isinstance(backend, Hashable):
        raise TypeError(f"{kind} must be hashable; if it is a dataclass, pass eq=False")
