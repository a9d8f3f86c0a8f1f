"""The work that a layer can't avoid, and how fast this device does such work."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

from ..backend.problem import Problem
from ..base.errors import dtype_name
from .layers import Batch, Layer
from .memory import free_bytes
from .timing import Work, elapsed_microseconds

COPY_BYTES = {"cuda": 1 << 30, "cpu": 1 << 28}  # far beyond the caches
FIRST_SIDE, LAST_SIDE = {"cuda": 8192, "cpu": 256}, 8192
LONG_PRODUCT_MICROSECONDS = 10_000  # the matrices grow until their product takes this long
REPEATS = 9


@dataclass(frozen=True)
class Demand:
    """One call's, on average."""

    flops: float
    bytes: float

    @classmethod
    def of(cls, layer: Layer, batches: Sequence[Batch]) -> "Demand":
        """The products, and one pass over the input, the output and the weights of each expert that is used."""
        weights, hidden = layer.outline, batches[0].hidden
        values_per_expert = sum(matrices.shape[1:].numel() for matrices in weights.matrices())
        used = statistics.mean(batch.topk.ids.unique().numel() for batch in batches) + weights.shared
        return cls(
            flops=2 * len(hidden) * (layer.k + weights.shared) * values_per_expert,
            bytes=used * weights.nbytes / weights.w2.shape[0] + 2 * hidden.nbytes,
        )


@dataclass(frozen=True)
class Limits:
    bytes_per_us: float  # of a copy, reads and writes together
    flops_per_us: float  # of a dense product
    product_dtype: str

    @classmethod
    def measure(cls, problem: Problem, device: torch.device) -> "Limits":
        rate, name = max((_product_rate(dtype, device), dtype_name(dtype)) for dtype in _product_dtypes(problem))
        return cls(_copy_rate(device), rate, name)

    def floor(self, demand: Demand) -> tuple[float, str]:
        """The least time in microseconds, and what sets it."""
        return max((demand.bytes / self.bytes_per_us, "memory"), (demand.flops / self.flops_per_us, "compute"))


def _product_dtypes(problem: Problem) -> set[torch.dtype]:
    """What a backend might multiply this layer in, at best. torch has no plain product of 4-bit numbers."""
    capability, rounded = problem.target.capability or 0, problem.activation_format
    if problem.target.architecture == "cpu":
        return {problem.dtype, torch.float32}
    if rounded and rounded.element == "int8" and capability >= 80:
        return {torch.int8}
    return {torch.float8_e4m3fn if rounded and capability >= 89 else problem.dtype}


def _copy_rate(device: torch.device) -> float:
    size = min(COPY_BYTES[device.type], free_bytes(device) // 4)
    source, target = torch.randn(2, size // 4, device=device)  # a GPU moves zeros on less power, and so faster
    return 2 * size / _median_microseconds(partial(target.copy_, source), device)


def _product_rate(dtype: torch.dtype, device: torch.device) -> float:
    side = FIRST_SIDE[device.type]
    while True:
        us = _median_microseconds(_product(side, dtype, device), device)
        if side >= LAST_SIDE or us >= LONG_PRODUCT_MICROSECONDS:
            return 2 * side**3 / us
        side *= 2


def _product(side: int, dtype: torch.dtype, device: torch.device) -> Work:
    a, b = torch.randn(2, side, side, device=device).mul_(16 if dtype == torch.int8 else 1).to(dtype)
    if dtype == torch.float8_e4m3fn:
        one = torch.ones((), device=device)
        return partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16)
    return partial(torch._int_mm if dtype == torch.int8 else torch.mm, a, b.T)


def _median_microseconds(work: Work, device: torch.device) -> float:
    work()
    return statistics.median(elapsed_microseconds(work, device) for _ in range(REPEATS))
