"""How the vector kernels cut a matrix. They only stream weights, so a formula serves every shape."""

from dataclasses import dataclass, replace

from moe_dispatch.backend import Problem

from ..common.sizes import padded
from .tiles import Step, is_packed, matrix_shape, scale_run


@dataclass(frozen=True)
class Strip:
    n: int
    k: int
    run: int
    warps: int
    stages: int


def by_formula(problem: Problem, step: Step, transposed: bool) -> Strip:
    strip = _widest(problem, step, transposed)
    return replace(strip, run=scale_run(problem, strip.run))


def _widest(problem: Problem, step: Step, transposed: bool) -> Strip:
    _, inputs = matrix_shape(problem, step)
    if transposed:
        return Strip(n=32, k=128, run=1, warps=4, stages=1)
    most_k = max(64, padded(inputs))
    if is_packed(problem):
        k = min(2048 if step == "up" else 1024, most_k)
        return Strip(n=4, k=k, run=16, warps=max(1, k // 1024), stages=1 if step == "up" else 4)
    if step == "up":  # many short programs hide each other's waits
        k, run = min(1024, most_k), 16 // problem.dtype.itemsize
        return Strip(n=2, k=k, run=run, warps=max(1, min(4, k // (32 * run))), stages=1)
    k, run = min(512, most_k), 16 if problem.format else 16 // problem.dtype.itemsize
    return Strip(n=8, k=k, run=run, warps=max(1, k // (32 * run)), stages=4)
