"""Chooses the configs of the backward pass's GEMMs, by a formula that was fitted to searches on an H100."""

from dataclasses import dataclass, replace
from math import inf
from typing import Literal

import torch

from moe_dispatch.backend import Problem
from moe_dispatch.ops.sizes import next_power_of_2

from . import hardware, tiles

# Back through down and the activation; back through any other matrix; and the outer products that are a gradient.
Step = Literal["down", "back", "outer"]


@dataclass(frozen=True)
class Config:
    m: int  # sorted rows
    n: int  # rows of the matrix, which is the weight or its gradient
    k: int  # its columns
    warps: int
    stages: int
    group: int = 8  # tiles that take each column in turn
    pieces: int = 1  # that down's epilogue takes its columns in
    swap: bool = False
    tma: bool = True
    registers: int | None = None  # a thread's most, where that lets three programs share an SM


# By the step and whether its weights are packed: up to so many rows for the average expert, this config.
ON_HOPPER: dict[tuple[Step, bool], dict[float, Config]] = {
    ("down", False): {192: Config(64, 64, 128, 4, 4, pieces=2), inf: Config(128, 64, 256, 8, 4, pieces=8)},
    ("back", False): {64: Config(64, 64, 128, 4, 3), inf: Config(128, 64, 256, 8, 4)},
    ("outer", False): {448: Config(32, 128, 128, 4, 3, registers=168), inf: Config(32, 128, 128, 4, 4)},
    ("down", True): {64: Config(64, 64, 128, 4, 3, pieces=2), inf: Config(128, 64, 128, 4, 4, pieces=8, swap=True)},
    ("back", True): {64: Config(64, 64, 128, 4, 3), inf: Config(128, 64, 128, 4, 3)},
}


def choose(problem: Problem, step: Step, rows: int, columns: int, is_packed: bool) -> Config:
    """Returns the config for a matrix of this shape, which fits the card."""
    config = _for_large_matrices(problem, step, is_packed)
    n, k = (min(side, max(16, next_power_of_2(size))) for side, size in ((config.n, rows), (config.k, columns)))
    k = max(k, 32) if is_packed else k
    if (n, k) != (config.n, config.k) and (sums := k * (n if step == "outer" else config.m)) <= 64 * 128:
        # It is thin, as a low-rank factor is.
        config = replace(config, warps=4, pieces=max(1, sums // 4096), swap=False, registers=None)
    config = replace(config, n=n, k=k, tma=config.tma and hardware.has_tma(problem.target))
    while shared_memory(config, problem, step, is_packed) > hardware.SHARED_MEMORY[problem.target.architecture]:
        config = replace(config, stages=config.stages - 1)
    return config


def _for_large_matrices(problem: Problem, step: Step, is_packed: bool) -> Config:
    rows = problem.rows_per_expert
    if problem.dtype == torch.float32:  # Without tensor cores a step is unrolled into scalar products.
        return Config(16, 64, 64, 4, 2) if step == "outer" else Config(32, 16, 64, 4, 2, tma=False)
    if problem.target.architecture == "sm90":
        return next(config for most, config in ON_HOPPER[step, is_packed].items() if rows <= most)
    if step == "outer":
        return Config(32, 128, 128, 8, 4)
    return Config(64, 64, 128, 8, 3) if rows <= 96 else Config(128, 64, 128, 8, 3, pieces=4)


def shared_memory(config: Config, problem: Problem, step: Step, is_packed: bool) -> int:
    """Returns the bytes that Triton allocates for the loop, estimated from above."""
    m, n, k, itemsize = config.m, config.n, config.k, problem.dtype.itemsize
    if step == "outer":
        return 3072 + config.stages * m * (n + k) * itemsize
    return 3072 + config.stages * n * (m + k) * itemsize + is_packed * n * k * itemsize


def run_of(config: Config, problem: Problem, is_packed: bool) -> int:
    """Returns the columns of a tile that are sure to share a scale."""
    return tiles.scale_run(problem, config.k) if is_packed else config.k
