"""Compares a backend with the reference, row by row, within what its number formats allow."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from moe_dispatch.ops.reference import Rounding, run_layer

from ..api.weights import ExpertWeights
from ..backend.problem import Call
from ..base.errors import InvalidInputError, summary
from ..quant.elements import ELEMENTS
from ..quant.formats import SMALLEST_SCALE, Format
from ..quant.tensor import Matrices
from ..runtime import arguments
from ..runtime.dispatch import output_shape
from ..runtime.selection import Decision, Preference
from .cases import Case

FP32_ROUNDOFF = 2.0**-24
FP8_SUM_ROUNDOFF = 2.0**-10  # Hopper keeps 13 fraction bits while it sums fp8 products; a row passes three such sums


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """`error` and `tolerance` are those of the row that uses most of its tolerance, as shares of that row's norm."""

    backend: str
    error: float
    tolerance: float
    rows: int
    wrong_rows: int  # a NaN on either side makes a row wrong

    @property
    def matches(self) -> bool:
        return not self.wrong_rows


@torch.no_grad()
def compare(
    hidden: Tensor,
    weights: ExpertWeights | tuple[Matrices, Matrices],
    topk: tuple[Tensor, Tensor],
    quant: str | None = None,
    *,
    backend: Preference = None,
    **options: Any,
) -> Comparison:
    """Makes this call of `run`, and measures its result against the reference's, computed on the same device.

    It takes `run`'s options but `out`, and like `run` raises `UnsupportedError` if the backend declines.
    """
    weights, (scores, ids) = arguments.as_weights(weights), arguments.as_topk(topk)
    arguments.check_batch(hidden, weights, scores, ids)
    if not hidden.numel():
        raise InvalidInputError(f"hidden must hold at least one token to compare, got {summary(hidden)}")
    hidden, scores, ids = (tensor.reshape(-1, tensor.shape[-1]) for tensor in (hidden, scores, ids))
    case = Case(hidden, weights, scores, ids, quant, options)
    decision = case.explain(backend)
    shape = output_shape(hidden, ids, weights.shared, options.get("combine", True))
    # Fresh memory may still hold the right answer, from the backend that was compared before.
    out = hidden.new_full(shape, torch.nan)
    got = case.but(hidden=hidden.clone()).run(decision.backend or backend, out=out)
    wanted, allowed = expected(case, decision, hidden.device)

    distance, allowed, size = (got - wanted).norm(dim=-1).flatten(), allowed.flatten(), wanted.norm(dim=-1).flatten()
    worst = (distance / allowed).where(distance != 0, 0).argmax()  # a NaN is the largest
    unit = float(size[worst]) or 1.0
    return Comparison(
        backend=str(decision.backend),
        error=float(distance[worst]) / unit,
        tolerance=float(allowed[worst]) / unit,
        rows=len(distance),
        wrong_rows=int((~(distance <= allowed)).sum()),
    )


@dataclass(frozen=True)
class Nudged(Rounding):
    """Rounds the intermediate as if a backend's sums had all erred to one side."""

    format: Format
    side: int

    def of_intermediate(self, rows: Tensor, static: Tensor | None) -> Tensor:
        element, (_, scales) = ELEMENTS[self.format.element], self.format.encode(rows, static)
        steps = scales.float().repeat_interleave(self.format.block_of(*rows.shape)[1], 1)[:, : rows.shape[1]]
        steps = (steps * static if self.format.scale == "e4m3" and static is not None else steps).clamp(SMALLEST_SCALE)
        error = FP8_SUM_ROUNDOFF * (rows.abs() + rows.square().mean(1, keepdim=True).sqrt())
        return element.decode(element.encode((rows + self.side * error) / steps)) * steps


def expected(case: Case, decision: Decision, computed_on: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
    """The fp32 result for a backend that made this decision, and how far each row may be from it.

    The CPU shares no library with a GPU backend, and is quick under compute-sanitizer.
    """
    device, case = case.hidden.device, case.to(computed_on)
    problem, format = decision.problem, decision.activation_format
    weights = case.weights.quantize(case.quant) if case.quant else case.weights
    options: dict[str, Any] = {"routed_scaling_factor": 1.0, "weight_on_input": False, "combine": True} | case.options
    if options.get("expert_map") is None:
        options["expert_map"] = weights.expert_map
    unused = case.hidden.new_empty(0)
    call = Call(problem=problem, hidden=case.hidden, topk_weights=case.scores, topk_ids=case.ids, out=unused, **options)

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
