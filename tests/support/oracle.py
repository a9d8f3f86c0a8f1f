"""Compares a backend with the reference, row by row, within what its number formats allow."""

from dataclasses import dataclass, replace

import torch

from moe_dispatch.backend import Call
from moe_dispatch.elements import ELEMENTS
from moe_dispatch.formats import SMALLEST_SCALE
from moe_dispatch_backends.reference.layer import Rounding, run_layer
from tests.support.cases import accepted

FP32_ROUNDOFF = 2.0**-24
FP8_SUM_ROUNDOFF = 2.0**-10  # Hopper keeps 13 fraction bits while it sums fp8 products; a row passes three such sums


@dataclass(frozen=True)
class Nudged(Rounding):
    """Rounds the intermediate as if a backend's sums had all erred to one side."""

    side: int

    def of_intermediate(self, rows, static):
        element, (_, scales) = ELEMENTS[self.format.element], self.format.encode(rows, static)
        steps = scales.float().repeat_interleave(self.format.block_of(*rows.shape)[1], 1)[:, : rows.shape[1]]
        steps = (steps * static if self.format.scale == "e4m3" else steps).clamp(min=SMALLEST_SCALE)
        error = FP8_SUM_ROUNDOFF * (rows.abs() + rows.square().mean(1, keepdim=True).sqrt())
        return element.decode(element.encode((rows + self.side * error) / steps)) * steps


def expected(case, decision):
    """The fp32 result for a backend that made this decision, and how far each row may be from it.

    It is computed on the CPU: that shares no library with a GPU backend, and is quick under compute-sanitizer.
    """
    device, case = case.hidden.device, case.to("cpu")
    problem, format = decision.problem, decision.activation_format
    weights = case.weights.quantize(case.quant) if case.quant else case.weights
    options = {"expert_map": None, "routed_scaling_factor": 1.0, "weight_on_input": False, "combine": True}
    tensors = {"hidden": case.hidden, "topk_weights": case.scores, "topk_ids": case.ids, "out": None}
    call = Call(problem=problem, **tensors, **options | case.options)

    rows = run_layer(weights, replace(call, combine=False), Rounding(format))
    result, size = (rows.sum(1), rows.norm(dim=-1).sum(1)) if call.combine else (rows, rows.norm(dim=-1))
    # Three roundings to hidden's dtype: the intermediate, the slot's row and the result. fp32 sums add a random walk.
    info = torch.finfo(problem.dtype)
    relative = 3 * info.eps / 2 + 4 * (problem.hidden**0.5 + problem.intermediate**0.5) * FP32_ROUNDOFF
    underflow = info.tiny * info.eps * problem.hidden**0.5 * problem.slots_per_token * (size > 0)
    allowed = relative * size + underflow
    if format:
        # An intermediate value at the border between two fp8 numbers may go to either, and moves the row by a step.
        high, low = (run_layer(weights, call, Nudged(format, side)) for side in (1, -1))
        allowed += FP8_SUM_ROUNDOFF * size + 1.5 * (high - low).norm(dim=-1)
    return result.to(device), allowed.to(device)


def assert_within(got, wanted, allowed):
    assert got.shape == wanted.shape
    distance = (got.float() - wanted).norm(dim=-1)
    wrong = ~(distance <= allowed)
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {wrong.numel()} rows are too far from the reference; first at "
        f"{wrong.nonzero()[0].tolist()}: {distance[wrong][0]:.3g} where {allowed[wrong][0]:.3g} is allowed"
    )


def check_accepted(case, backend):
    """`check`, for a case that this backend has no excuse to decline."""
    assert case.explain(backend).backend == backend, case.explain(backend)
    return check(case, backend)


def check(case, backend):
    """Runs the case, asserts that it matches the reference, and returns the result."""
    decision = accepted(case, backend)
    got = case.run(backend)
    assert got.dtype == case.hidden.dtype
    assert_within(got, *expected(case, decision))
    return got
