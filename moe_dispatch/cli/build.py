"""Defines `moe-dispatch build`."""

import importlib.util
from concurrent.futures import ThreadPoolExecutor

import click

from ..base.devices import default_device, find_target
from ..base.errors import InvalidInputError
from ..runtime import registry
from .options import backend_names, backends_option
from .output import Report, ReportCommand, progress


@click.command(cls=ReportCommand)
@click.option("--arch", metavar="NAME", help="sm90, sm100 or a card's name. By default the GPU here.")
@backends_option
def build(arch: str | None, backend: str | None) -> Report:
    """Compiles the backends that need nvcc. It needs no GPU."""
    target, installed = find_target(arch or default_device()), registry.installed().backends
    if target.capability is None:
        raise InvalidInputError(f"--arch must name an NVIDIA architecture, such as sm90; {target} is not one")
    arch = target.architecture
    able = {name: b.capabilities for name, b in installed.items() if arch in (b.capabilities.architectures or [arch])}
    at_hand = [name for name, declared in able.items() if all(map(importlib.util.find_spec, declared.requires))]
    names = list(backend_names(backend)) or at_hand
    if unable := [name for name in names if name not in able]:
        raise InvalidInputError(f"--backend must name backends that run on {arch}, got {unable[0]}")
    with progress(len(names)) as begin, ThreadPoolExecutor() as pool:
        for name, job in [(name, pool.submit(installed[name].compile, target)) for name in names]:
            begin(f"building {name}")
            job.result()
    return Report({"architecture": arch, "backends": names}, [f"ready for {arch}: {', '.join(names)}"])
