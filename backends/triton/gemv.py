"""Chooses the config of one GEMV by a formula, and makes any config legal. Tables call these configs strips."""

import msgspec
from msgspec.structs import replace

from moe_dispatch.backend import Problem
from moe_dispatch.ops.sizes import cdiv, next_power_of_2

from .tiles import KEYS, Size, Step, is_4bit, matrix_shape, power_between, scale_run, weight_bits, weights_per_tile

MAX_VALUES_PER_THREAD = 256
MAX_PIPELINED_BYTES = 96 << 10  # fits every card


class GemvConfig(msgspec.Struct, frozen=True, omit_defaults=True, rename=KEYS):
    n: Size
    k: Size
    warps: Size
    stages: Size
    run: int = 1  # It follows from the format.

    def __str__(self) -> str:
        return f"{self.n}x{self.k}, {self.warps} warps, {self.stages} stages"


def default_config(problem: Problem, step: Step, transposed: bool) -> GemvConfig:
    config = _widest(problem, step, transposed)
    return replace(config, run=scale_run(problem, config.run))


def legalize(config: GemvConfig, problem: Problem, step: Step) -> GemvConfig:
    """Returns the nearest config that compiles and fits, for weights that are not transposed."""
    run, halves = default_config(problem, step, transposed=False).run, weights_per_tile(problem, step)
    k = power_between(config.k, 64, min(4096, max(64, next_power_of_2(matrix_shape(problem, step)[1]))))
    warps = power_between(config.warps, 1, 8)
    n = power_between(config.n, 1, min(64, max(1, MAX_VALUES_PER_THREAD * 32 * warps // (k * halves))))
    weight_bytes = (
        cdiv(weight_bits(problem), 8) + 5 / run if problem.format else problem.dtype.itemsize
    )  # with a scale and a zero point
    stages = min(config.stages, 8, int(MAX_PIPELINED_BYTES // (k * (4 + n * halves * weight_bytes))))
    return GemvConfig(n=n, k=k, warps=warps, stages=max(1, stages), run=run)


def _widest(problem: Problem, step: Step, transposed: bool) -> GemvConfig:
    outputs, inputs = matrix_shape(problem, step)
    if transposed:
        return GemvConfig(n=32, k=128, run=1, warps=4, stages=1)
    max_k = max(64, next_power_of_2(inputs))
    if is_4bit(problem):  # Few outputs need narrow tiles to fill the card.
        if step == "down":
            return GemvConfig(n=2 if outputs <= 2048 else 4, k=min(1024, max_k), run=16, warps=1, stages=4)
        k = min(1024 if inputs % 2048 else 2048, max_k)
        return GemvConfig(n=2 if outputs < 512 else 4, k=k, run=16, warps=2 if k >= 1024 else 1, stages=1)
    if step == "up":  # Many short programs hide each other's waits.
        k, run = min(1024, max_k), 16 // problem.dtype.itemsize
        return GemvConfig(n=2, k=k, run=run, warps=max(1, min(4, k // (32 * run))), stages=1)
    k, run = min(512, max_k), 16 if problem.format else 16 // problem.dtype.itemsize
    return GemvConfig(n=8, k=k, run=run, warps=max(1, k // (32 * run)), stages=4)
