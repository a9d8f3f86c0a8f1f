"""Compares a backend with the reference, row by row, within what its number formats allow."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..api.run import as_weights
from ..api.weights import ExpertWeights
from ..backend.problem import Call
from ..base.errors import InvalidInputError, summary
from ..layer.lora import as_factors
from ..ops.reference import Rounding, run_layer
from ..quant.elements import ELEMENTS
from ..quant.formats import SMALLEST_SCALE, Format
from ..quant.tensor import Matrices
from ..runtime import arguments
from ..runtime.selection import Decision, Preference
from .cases import Case

ROW_COPIES = 3  # `expected` holds every slot's row in fp32 this many times.
FP32_ROUNDOFF = 2.0**-24
FP8_SUM_ROUNDOFF = 2.0**-10  # Hopper truncates to 13 fraction bits while it sums fp8 products.


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Reports a comparison. `error` and `tolerance` are the worst row's distance or bias, as shares of its norm."""

    backend: str
    error: float
    tolerance: float
    rows: int
    wrong_rows: int  # A NaN on either side makes a row wrong.

    @property
    def matches(self) -> bool:
        return not self.wrong_rows


class Expected(NamedTuple):
    """Holds the reference's fp32 result, and two bounds on the error of each of its rows."""

    result: Tensor
    max_distance: Tensor  # It bounds the error's norm.
    max_bias: Tensor  # It bounds the error's projection on the row, where rounding noise averages out.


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
    weights, (scores, ids) = as_weights(weights), arguments.as_topk(topk)
    arguments.check_batch(hidden, weights, scores, ids)
    if not hidden.numel():
        raise InvalidInputError(f"hidden must hold at least one token to compare, got {summary(hidden)}")
    hidden, scores, ids = (tensor.reshape(-1, tensor.shape[-1]) for tensor in (hidden, scores, ids))
    case = Case(hidden, weights, scores, ids, quant, options)
    decision = case.explain(backend)
    # Fresh memory may still hold the right answer, from the backend that was compared before.
    out = hidden.new_full(arguments.output_shape(hidden, ids, weights.shared, options.get("combine", True)), torch.nan)
    case.but(hidden=hidden.clone()).run(decision.backend or backend, out=out)
    return compare_rows(str(decision.backend), out, expected(case, decision, hidden.device))


def compare_rows(backend: str, got: Tensor, wanted: Expected) -> Comparison:
    error, tolerance = (part.flatten() for part in row_errors(got, *wanted))
    worst = (error / tolerance).where(error != 0, 0).argmax()  # A NaN is the largest.
    unit = float(wanted.result.flatten(0, -2)[worst].norm()) or 1.0
    return Comparison(
        backend=backend,
        error=float(error[worst]) / unit,
        tolerance=float(tolerance[worst]) / unit,
        rows=len(error),
        wrong_rows=int((~(error <= tolerance)).sum()),
    )


def row_errors(got: Tensor, result: Tensor, max_distance: Tensor, max_bias: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each row's error and tolerance: its distance or its bias, whichever uses more of its bound."""
    error = got.float() - result
    distance, bias = error.norm(dim=-1), (error * _direction(result)).sum(-1).abs()
    is_bias = bias / max_bias > distance / max_distance
    return bias.where(is_bias, distance), max_bias.where(is_bias, max_distance)


def _direction(rows: Tensor) -> Tensor:
    """Returns unit rows, or zeros where the norm is zero, underflows or overflows."""
    return rows.div(rows.norm(dim=-1, keepdim=True)).nan_to_num(0, 0, 0)


@dataclass(frozen=True)
class Nudged(Rounding):
    """Rounds the intermediate as if a backend's sums had all erred away from zero (side 1) or towards it (-1)."""

    format: Format
    side: int

    def of_intermediate(self, rows: Tensor, static: Tensor | None) -> Tensor:
        element, (_, scales) = ELEMENTS[self.format.element], self.format.encode(rows, static)
        steps = scales.float().repeat_interleave(self.format.block_of(*rows.shape)[1], 1)[:, : rows.shape[1]]
        steps = (steps * static if self.format.scale == "e4m3" and static is not None else steps).clamp(SMALLEST_SCALE)
        error = FP8_SUM_ROUNDOFF * (rows.abs() + rows.square().mean(1, keepdim=True).sqrt())
        return element.decode(element.encode((rows + self.side * rows.sign() * error) / steps)) * steps


def expected(case: Case, decision: Decision, computed_on: torch.device | str = "cpu") -> Expected:
    """Returns the fp32 result for a backend that made this decision, and the bounds on each row's error.

    The CPU shares no library with a GPU backend, and is quick under compute-sanitizer.
    """
    device, case = case.hidden.device, case.to(computed_on)
    problem, format = decision.problem, decision.activation_format
    weights = case.packed().weights
    options: dict[str, Any] = {"routed_scaling_factor": 1.0, "combine": True} | case.options
    options |= {name: getattr(weights, name) for name in ("expert_map", "weight_on_input") if options.get(name) is None}
    options["lora"] = as_factors(options.get("lora"), weights, problem.dtype)
    unused = case.hidden.new_empty(0)
    call = Call(problem=problem, hidden=case.hidden, topk_weights=case.scores, topk_ids=case.ids, out=unused, **options)

    rows = run_layer(weights, replace(call, combine=False), Rounding(format))
    slots = rows if call.combine else rows.unsqueeze(-2)
    result, norms = slots.sum(-2), slots.norm(dim=-1)
    direction, size = _direction(result), norms.sum(-1)
    # Three roundings to hidden's dtype: the intermediate, the slot's row and the result. fp32 sums add a random walk.
    info = torch.finfo(problem.dtype)
    relative = 3 * info.eps / 2 + 4 * (problem.hidden**0.5 + problem.intermediate**0.5) * FP32_ROUNDOFF
    underflow = info.tiny * info.eps * problem.hidden**0.5 * problem.slots_per_token * (size > 0)
    # An intermediate value at the border between two fp8 numbers may go to either, and moves the row by a step.
    truncation, flips = 0.0, torch.zeros_like(result)
    if format:
        high, low = (run_layer(weights, call, Nudged(format, side)) for side in (1, -1))
        truncation, flips = FP8_SUM_ROUNDOFF, high - low
    max_distance = (relative + truncation) * size + 1.5 * flips.norm(dim=-1) + underflow

    # One-sided errors only scale each slot, and so act by its projection on the result. Those projections add up to
    # the result's norm unless slots cancel. Of the three truncated sums, the gate's may count twice.
    along = (slots * direction.unsqueeze(-2)).sum(-1).abs().sum(-1)
    one_sided = (relative + 4 * truncation) * along + 1.5 * (flips * direction).sum(-1).abs()
    # The rest is noise, which reaches the projection by chance: the less, the more values share the row's norm.
    chance = direction.square().norm(dim=-1).clamp(min=problem.intermediate**-0.5)
    noise = chance * (2 * (relative + truncation) * norms.norm(dim=-1) + 3 * flips.norm(dim=-1))
    return Expected(result.to(device), max_distance.to(device), (one_sided + noise + underflow).to(device))
