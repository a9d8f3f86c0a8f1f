"""Processes that fill Triton's cache on disk. Much of its compiler is Python, so threads would wait for each other."""

import contextlib
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from moe_dispatch.backend import Experts, Problem
from moe_dispatch.ops.launch import sample_call

from .layer import TritonLayer
from .plan import Plan

MAX_PROCESSES = 16  # Each holds its own torch.


@contextlib.contextmanager
def compilers(weights: Experts) -> Iterator[Callable[[Problem, Plan], "Future[str | None]"]]:
    """Gives a function that has a call's kernels compiled. Its future holds what went wrong, if anything."""
    outline, count = weights.to("meta"), min(MAX_PROCESSES, len(os.sched_getaffinity(0)))
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _follow_parent)
    try:
        yield lambda problem, plan: pool.submit(_compile, outline, problem, plan)
    finally:
        pool.shutdown(cancel_futures=True)


def _follow_parent() -> None:
    """Leaves Ctrl-C to the parent, and ends this process if the parent is killed."""

    def wait(parent: Any) -> None:
        parent.join()
        os._exit(1)

    os.setsid()  # Otherwise Ctrl-C would reach ptxas, and Triton would print its whole input.
    threading.Thread(target=wait, args=[multiprocessing.parent_process()], daemon=True).start()


@dataclass
class AbsentGPU:
    """Answers all that compiling asks of a driver. The real one would take memory on the GPU for each process."""

    capability: int | None

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0


def _compile(outline: Experts, problem: Problem, plan: Plan) -> str | None:
    triton.runtime.driver.set_active(AbsentGPU(problem.target.capability))
    try:
        for launch in TritonLayer(outline).launches(sample_call(problem), plan):
            launch.start(problem.target, only_compile=True)
    except Exception as error:  # It goes back as text, since not all of Triton's errors can be pickled.
        return f"{type(error).__name__}: {error}"
    return None
