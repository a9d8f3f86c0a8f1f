"""Checks a backend against the reference, on hardware that it has never run on."""

import math
from dataclasses import replace

import torch

from ..backend import Backend, Call, Problem
from ..base.errors import BuildError, UnsupportedError
from ..layer.experts import Experts
from ..ops.conversion import convert
from ..ops.reference import Rounding, run_layer
from .describe import CALL_FEATURES
from .prepared import PreparedLayer

ROWS_PER_EXPERT = (3, 48, 200)  # on both sides of the usual changes of tile
MAX_EXPERTS = 8
INPUTS = ("hidden", "topk_weights", "topk_ids")
# Half a step of the activations. Some intermediates may round the other way; a misread scale or row moves far more.
TOLERANCE, TOLERANCE_IN_4_BITS = 2.0**-4, 2.0**-2


@torch.no_grad()
def find_fault(backend: Backend, layer: PreparedLayer, weights: Experts, problem: Problem) -> str | None:
    """Says what is wrong with the backend's results on these weights, if anything. It waits for the GPU."""
    for rows in ROWS_PER_EXPERT:
        call = _trial_call(problem, rows, weights)
        view, _alive = layer.view(backend, weights, call.problem, call)
        try:
            backend.run(view, call)
        except BuildError:
            raise
        except UnsupportedError as error:
            return str(error)

        rounding = backend.activation_format(call.problem)
        # One of the skipped tokens stands for all.
        routed = replace(call, **{name: getattr(call, name)[: rows + 1] for name in INPUTS})
        packed = convert(weights, problem.format, routed) if problem.format and not weights.format else weights
        wanted = run_layer(packed, routed, Rounding(rounding))
        tolerance = TOLERANCE_IN_4_BITS if rounding and rounding.element == "e2m1" else TOLERANCE
        is_close = (call.out[: rows + 1] - wanted).norm(dim=1) <= tolerance * wanted.norm(dim=1)
        if wrong := int((~is_close).sum()):
            return f"{wrong} of {len(wanted)} rows differ by more than {tolerance:.0%}"
    return None


def _trial_call(problem: Problem, rows: int, weights: Experts) -> Call:
    """Returns a call whose first `rows` tokens go to the same few experts, the last among them.

    Backends choose their tiles by the average rows per expert. So the batch is as long as it takes to make that
    `rows`, and the other tokens' slots are skipped, which spares the reference.
    """
    k, generator, device = min(problem.experts, MAX_EXPERTS), torch.Generator().manual_seed(0), weights.device
    tokens = math.ceil(rows * problem.experts / k)
    with torch.device("cpu"):  # neighbouring rows and columns differ in size
        place = torch.arange(rows)[:, None] + torch.arange(problem.hidden) // 128
        hidden = torch.randn(rows, problem.hidden, generator=generator) * 0.5 ** (place % 3)
        ids = torch.linspace(0, problem.experts - 1, k).round().int().repeat(tokens, 1)
        scores = torch.rand(tokens, k, generator=generator, dtype=torch.float32)
    ids[rows:] = -1
    if "static_scales" in problem.features and weights.input_scales and problem.activation_format:
        hidden *= weights.input_scales[0].item() / problem.activation_format.scale_for(hidden.abs().max())
    return Call(
        problem=replace(problem, tokens=tokens, k=k, features=problem.features - {*CALL_FEATURES}, all_experts=None),
        hidden=torch.nn.functional.pad(hidden.to(device, problem.dtype), (0, 0, 0, tokens - rows)),
        topk_weights=scores.to(device),
        topk_ids=ids.to(device),
        out=torch.full((tokens, problem.hidden), torch.nan, dtype=problem.dtype, device=device),
    )
