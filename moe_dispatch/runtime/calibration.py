"""Fits static activation scales to a sample batch."""

import copy
from typing import Any

import torch
from torch import Tensor

from ..base.errors import InvalidInputError, summary
from ..layer.experts import Experts
from ..quant.formats import Format
from . import arguments
from .dispatch import execute


@torch.no_grad()
def fit_input_scales(weights: Experts, sample: Any, format: Format) -> tuple[Tensor, Tensor]:
    """Returns the scales at which the largest input of each projection just fits `format`."""
    if not isinstance(sample, tuple | list) or len(sample) != 2:
        raise InvalidInputError(f"calibration must be a pair (hidden, topk), got {summary(sample)}")
    hidden, topk = sample[0], arguments.as_topk(sample[1])
    arguments.check_batch(hidden, weights, *topk)
    peaks = []

    def watched(first: Tensor) -> Tensor:
        gate, up = (first[:, rows] for rows in weights.halves()) if weights.is_gated() else (None, first)
        activated = weights.activate(gate, up)
        peaks.append(activated.abs().amax())
        return activated

    spy = copy.copy(weights)
    spy.activation, spy.input_scales = watched, None
    execute(hidden, spy, topk, arguments.as_options(spy, backend="torch"))
    if not peaks:
        raise InvalidInputError("calibration must send at least one token to an expert that is held here")
    largest = torch.stack([hidden.abs().amax().float(), torch.stack(peaks).amax()])
    if not (largest.isfinite() & (largest > 0)).all():
        raise InvalidInputError(
            f"calibration must give finite activations, not all 0; the largest are {largest.tolist()}"
        )
    return format.scale_for(largest[0]), format.scale_for(largest[1])
