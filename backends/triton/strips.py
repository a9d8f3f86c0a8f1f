"""How the vector kernels cut a matrix: a formula for it, and what makes any strip legal."""

from dataclasses import dataclass, replace

from moe_dispatch.backend import Problem
from moe_dispatch.ops.sizes import padded

from .tiles import Step, is_packed, matrix_shape, power_between, scale_run, weights_per_tile

MOST_VALUES_PER_THREAD = 256
MOST_PIPELINED_BYTES = 96 << 10  # fits every card


@dataclass(frozen=True)
class Strip:
    n: int
    k: int
    warps: int
    stages: int
    run: int = 1  # it follows from the format

    def __str__(self) -> str:
        return f"{self.n}x{self.k}, {self.warps} warps, {self.stages} stages"


def by_formula(problem: Problem, step: Step, transposed: bool) -> Strip:
    strip = _widest(problem, step, transposed)
    return replace(strip, run=scale_run(problem, strip.run))


def legalize(strip: Strip, problem: Problem, step: Step) -> Strip:
    """The nearest strip that compiles and fits, for weights that are not transposed."""
    run, halves = by_formula(problem, step, transposed=False).run, weights_per_tile(problem, step)
    k = power_between(strip.k, 64, min(4096, max(64, padded(matrix_shape(problem, step)[1]))))
    warps = power_between(strip.warps, 1, 8)
    n = power_between(strip.n, 1, min(64, max(1, MOST_VALUES_PER_THREAD * 32 * warps // (k * halves))))
    weight_bytes = 1 + 5 / run if problem.format else problem.dtype.itemsize  # with a scale and a zero point
    stages = min(strip.stages, 8, int(MOST_PIPELINED_BYTES // (k * (4 + n * halves * weight_bytes))))
    return Strip(n=n, k=k, warps=warps, stages=max(1, stages), run=run)


def _widest(problem: Problem, step: Step, transposed: bool) -> Strip:
    outputs, inputs = matrix_shape(problem, step)
    if transposed:
        return Strip(n=32, k=128, run=1, warps=4, stages=1)
    most_k = max(64, padded(inputs))
    if is_packed(problem):  # few outputs need narrow strips to fill the card
        if step == "down":
            return Strip(n=2 if outputs <= 2048 else 4, k=min(1024, most_k), run=16, warps=1, stages=4)
        k = min(1024 if inputs % 2048 else 2048, most_k)
        return Strip(n=2 if outputs < 512 else 4, k=k, run=16, warps=2 if k >= 1024 else 1, stages=1)
    if step == "up":  # many short programs hide each other's waits
        k, run = min(1024, most_k), 16 // problem.dtype.itemsize
        return Strip(n=2, k=k, run=run, warps=max(1, min(4, k // (32 * run))), stages=1)
    k, run = min(512, most_k), 16 if problem.format else 16 // problem.dtype.itemsize
    return Strip(n=8, k=k, run=run, warps=max(1, k // (32 * run)), stages=4)
