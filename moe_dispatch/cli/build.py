"""`moe-dispatch build`."""

import importlib.util
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import typer

from ..base.devices import default_device, find_target
from ..base.errors import InvalidInputError
from ..runtime import registry
from .options import backend_names
from .terminal import Report, progress, reports


@reports
def build(
    arch: Annotated[str | None, typer.Option(help="sm90, sm100 or a card's name. By default the GPU here.")] = None,
    backend: Annotated[str | None, typer.Option(help="Backends to build: a,b. By default all installed.")] = None,
) -> Report:
    """Compiles the backends that need nvcc, so that `run` can choose them.

    It needs no GPU.
    """
    target, installed = find_target(arch or default_device()), registry.installed().backends
    if target.capability is None:
        raise InvalidInputError(f"--arch must name an NVIDIA architecture, such as sm90; {target} is not one")
    able = [
        b for b in installed.values() if target.architecture in (b.capabilities.architectures or [target.architecture])
    ]
    at_hand = [b for b in able if all(map(importlib.util.find_spec, b.capabilities.requires))]
    chosen = [installed[name] for name in backend_names(backend)] if backend else at_hand
    if unable := [b.name for b in chosen if b not in able]:
        raise InvalidInputError(f"--backend must name backends that run on {target.architecture}, got {unable[0]}")
    with progress(len(chosen)) as begin, ThreadPoolExecutor() as pool:
        for name, job in [(b.name, pool.submit(b.compile, target)) for b in chosen]:
            begin(f"building {name}")
            job.result()
    names = [b.name for b in chosen]
    line = f"ready for {target.architecture}: {', '.join(names)}"
    return Report({"architecture": target.architecture, "backends": names}, [line])
