"""`moe-dispatch demo`."""

from dataclasses import replace
from typing import Annotated

import torch
import typer

from ..base.devices import default_device
from .explain import decision_fields
from .layers import Batch
from .options import BackendNames, backend_names
from .presets import PRESETS
from .terminal import Report, progress, reports
from .timing import eager_timer, take_turns

MODEL = "granite-3.1-1b"


@reports
def demo(
    tokens: Annotated[int, typer.Option(min=1, max=1 << 16, help="T, the batch size.", metavar="N")] = 64,
    backend: BackendNames = None,
) -> Report:
    """Runs a layer in fp8 here, and shows the backend, its error and its time."""
    backend_names(backend)
    device, layer = default_device(), replace(PRESETS[MODEL], quant="fp8").layer(MODEL)
    with progress(2) as begin:
        begin("running a layer")
        torch.manual_seed(0)
        floats, batch = PRESETS[MODEL].weights(device), layer.batch(tokens, device)
        weights, decision = floats.quantize("fp8"), layer.explain(tokens, device, backend)
        out = layer.run(weights, batch, backend)
        truth = layer.run(floats.dequantize(torch.float32), Batch(batch.hidden.float(), batch.topk), "torch")
        error = float((out - truth).norm() / truth.norm())
        begin("timing it")
        us = take_turns({backend: eager_timer([lambda: layer.run(weights, batch, backend)] * 16, device)})[backend]
    lines = [
        str(decision),
        f"error: {error:.4f} of the unquantized fp32 result (fp8 itself costs about 0.06)",
        f"time: {us / 1e3:.3f} ms a call, Python included",
    ]
    return Report({"layer": layer.fields(), **decision_fields(decision), "error": error, "eager_us": us}, lines)
