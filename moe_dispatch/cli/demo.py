"""Defines `moe-dispatch demo`."""

from dataclasses import replace
from functools import partial

import click
import torch

from ..api.run import run
from ..base.devices import default_device
from .explain import decision_fields
from .measure import eager_timer, take_turns
from .options import backend_names, count_option, preference_option
from .output import Report, ReportCommand, progress
from .presets import PRESETS

MODEL = "granite-3.1-1b"


@click.command(cls=ReportCommand)
@count_option("--tokens", default=64, show_default=True, help="T, the batch size.")
@preference_option
def demo(tokens: int, backend: str | None) -> Report:
    """Runs a layer in fp8, and shows its error and its time."""
    backend_names(backend)
    device, workload = default_device(), replace(PRESETS[MODEL], quant="fp8").workload(MODEL)
    with progress(3) as begin:
        begin("building its kernels")
        torch.manual_seed(0)
        floats, (hidden, topk) = PRESETS[MODEL].workload(MODEL).make(device), workload.batch(tokens, device)
        call = partial(run, hidden, floats.quantize("fp8").prepare(backend), topk, backend=backend)
        decision = workload.explain(tokens, device, backend)
        begin("running a layer")
        truth = run(hidden.float(), floats.dequantize(torch.float32), topk, backend="torch")
        error = float((call() - truth).norm() / truth.norm())
        begin("timing it")
        us = take_turns({MODEL: eager_timer([call] * 16, device)})[MODEL]
    lines = [
        f"ran {tokens} tokens through a layer in {us / 1e3:.3f} ms on {decision.problem.target}, Python included",
        f"relative error: {error:.4f} against unquantized fp32 (fp8 itself costs about 0.06)",
        f"layer: {workload}, random weights",
        f"backend: {decision.backend}, {decision.reason}",
        f"to see why, run: moe-dispatch explain {MODEL} --quant fp8 --tokens {tokens}",
    ]
    return Report({"layer": workload.fields(), **decision_fields(decision), "error": error, "eager_us": us}, lines)
