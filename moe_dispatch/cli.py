"""The `moe-dispatch` command."""

import importlib.metadata
import importlib.util
import math
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from enum import StrEnum
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from . import layer, registry
from .devices import default_device, find_target, target_of
from .errors import InvalidInputError, MoEDispatchError
from .routing import route
from .selection import obstacles, parse_request
from .weights import ExpertWeights

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


class Dtype(StrEnum):
    bf16 = "bf16"
    fp16 = "fp16"
    fp32 = "fp32"


DTYPES = {Dtype.bf16: torch.bfloat16, Dtype.fp16: torch.float16, Dtype.fp32: torch.float32}
Tokens = Annotated[int, typer.Option(min=1, max=1 << 31, help="T, the tokens in the batch.")]
BackendNames = Annotated[str | None, typer.Option(help="Backends to force, in order of preference: a,b.")]


@app.callback()
def overview() -> None:
    """Runs a Mixture-of-Experts layer on the fastest backend that fits."""


@app.command()
def demo(
    tokens: Annotated[int, typer.Option(min=1, max=1 << 16, help="T, the tokens in the batch.")] = 64,
    backend: BackendNames = None,
) -> None:
    """Runs a layer in fp8 on the device that is here, and shows the backend, its error and its time."""
    device, experts, k, width, intermediate = default_device(), 32, 8, 1024, 512  # Granite 3.1 1B's layer
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape: int, fan_in: int = 1) -> torch.Tensor:
        return (torch.randn(shape, generator=generator, device=device) / math.sqrt(fan_in)).bfloat16()

    w13 = normal(experts, 2 * intermediate, width, fan_in=width)
    w2 = normal(experts, width, intermediate, fan_in=intermediate)
    floats, hidden, topk = ExpertWeights(w13, w2), normal(tokens, width), route(normal(tokens, experts), k)
    weights = floats.quantize("fp8")
    print(layer.explain(weights, tokens=tokens, k=k, backend=backend), flush=True)

    out = layer.run(hidden, weights, topk, quant="fp8", backend=backend)
    truth = layer.run(hidden.float(), floats.dequantize(torch.float32), topk, backend="torch")
    print(
        f"error: {(out - truth).norm() / truth.norm():.4f} of the unquantized fp32 result (fp8 itself costs about 0.06)"
    )
    seconds = _median_seconds(lambda: layer.run(hidden, weights, topk, quant="fp8", backend=backend), device)
    print(f"time: {seconds * 1e3:.3f} ms a call, Python included")


@app.command()
def info() -> None:
    """Shows the versions, the device and the installed backends."""
    packages = {dist.name.lower().replace("_", "-"): dist.version for dist in importlib.metadata.distributions()}
    print(", ".join(f"{name} {packages.get(name, 'not installed')}" for name in ("moe-dispatch", "torch", "triton")))
    target = target_of(default_device())
    print(f"device: {target}")
    table = Table("backend", "priority", "here", "devices", "weights")
    for name, backend in registry.installed().backends.items():
        declared = backend.capabilities
        devices = ", ".join(declared.architectures or ["any"])
        kinds = dict.fromkeys(format.element if format else "float" for format in declared.formats or ())
        here = "no" if obstacles(backend, target) else "yes" if backend.is_compiled(target) else "not built"
        table.add_row(*map(Text, (name, str(backend.priority), here, devices, ", ".join(kinds) or "all")))
    Console().print(table)
    for name, backend in registry.installed().backends.items():
        if untested := backend.capabilities.untested:
            print(f"{name} is {backend.caveat}, for {', '.join(untested)}")
        for obstacle in obstacles(backend, target):
            print(f"{name} {obstacle}")
    for name, failure in registry.installed().failures.items():
        print(f"plugin {name} failed to load: {failure}")


@app.command()
def explain(
    tokens: Tokens = 128,
    k: Annotated[int, typer.Option("--k", "-k", min=1, help="K, the experts of each token.")] = 8,
    experts: Annotated[int, typer.Option(min=1, max=1 << 16, help="E, the routed experts.")] = 128,
    hidden: Annotated[int, typer.Option(min=1, max=1 << 20, help="H, the model's width.")] = 2048,
    intermediate: Annotated[int, typer.Option(min=1, max=1 << 20, help="I, an expert's width.")] = 768,
    quant: Annotated[str | None, typer.Option(help="The format, such as fp8. By default floats.")] = None,
    dtype: Annotated[Dtype, typer.Option(help="The type of the hidden states.")] = Dtype.bf16,
    device: Annotated[str | None, typer.Option(help="cpu, cuda:0, sm100 or H100. By default the one here.")] = None,
    backend: BackendNames = None,
) -> None:
    """Says which backend would run a layer, and why. The device need not be here. Exits with 1 if none would."""
    w13 = torch.empty(experts, 2 * intermediate, hidden, dtype=DTYPES[dtype], device="meta")
    weights = (w13, w13.new_empty(experts, hidden, intermediate))
    where = device or default_device()
    decision = layer.explain(weights, tokens=tokens, k=k, quant=quant, device=where, backend=backend)
    print(decision)
    raise typer.Exit(decision.backend is None)


@app.command()
def build(
    arch: Annotated[str | None, typer.Option(help="sm90, sm100 or a card's name. By default the GPU here.")] = None,
    backend: Annotated[str | None, typer.Option(help="Backends to build: a,b. By default all installed.")] = None,
) -> None:
    """Compiles the backends that need nvcc, so that `run` can choose them. It needs no GPU."""
    target, installed = find_target(arch or default_device()), registry.installed().backends
    if target.capability is None:
        raise InvalidInputError(f"--arch must name an NVIDIA architecture, such as sm90; {target} is not one")
    able = [
        b for b in installed.values() if target.architecture in (b.capabilities.architectures or [target.architecture])
    ]
    at_hand = [b for b in able if all(map(importlib.util.find_spec, b.capabilities.requires))]
    chosen = [installed[name] for name in parse_request(backend).names] if backend else at_hand
    if unable := [b.name for b in chosen if b not in able]:
        raise InvalidInputError(f"--backend must name backends that run on {target.architecture}, got {unable[0]}")
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda b: b.compile(target), chosen))
    print(f"ready for {target.architecture}: {', '.join(b.name for b in chosen)}")


def _median_seconds(call: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(50 if device.type == "cuda" else 3):
        start = time.perf_counter()
        call()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    try:
        app(prog_name="moe-dispatch")
    except MoEDispatchError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
