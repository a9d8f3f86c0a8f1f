"""Measures time, memory and a device's peak rates. A timer takes one sample, in microseconds for each call."""

import contextlib
import itertools
import os
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from ..backend.problem import Problem
from ..base.errors import dtype_name

Key = TypeVar("Key")
Work = Callable[[], object]
Timer = Callable[[], float]

ROUNDS = 7
REST_SECONDS = 0.02  # A rest before each replay lets every contender start from the same power state.
PATIENCE_SECONDS = 1.0  # Each contender gets this long, so slow ones get fewer rounds.

COPY_BYTES = {"cuda": 1 << 30, "cpu": 1 << 28}  # This is far beyond the caches.
GEMM_SIDE = {"cuda": 8192, "cpu": 1024}
MEMINFO, CONTAINER_LIMIT = Path("/proc/meminfo"), Path("/sys/fs/cgroup/memory.max")


def routings_for(tokens: int) -> int:
    """Returns how many batches to cycle through, so that the weights come from memory and not from a cache."""
    return 16 if tokens <= 128 else 2


def take_turns(timers: Mapping[Key, Timer], rounds: int = ROUNDS) -> dict[Key, float]:
    """Returns each timer's median. Taking turns spreads any drift of the clocks over all of them."""
    deadline = time.perf_counter() + PATIENCE_SECONDS * len(timers)
    samples: list[dict[Key, float]] = []
    while len(samples) < rounds and (not samples or time.perf_counter() < deadline):
        samples.append({key: timer() for key, timer in timers.items()})
    return {key: statistics.median(sample[key] for sample in samples) for key in timers}


def graph_timer(calls: Sequence[Work], rest_seconds: float) -> Timer:
    """Replays one CUDA graph of all the calls, which must have been warmed up. Python's share is left out."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with contextlib.suppress(RuntimeError):  # After a capture has failed, torch may refuse this.
        torch.cuda.empty_cache()  # A capture can't take back what earlier graphs held.
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()  # After an error, torch.cuda.graph would leave its stream current.
        try:
            _call_all(calls)
        except Exception:
            with contextlib.suppress(RuntimeError):  # It would only say that there was an earlier error.
                graph.capture_end()
            raise
        graph.capture_end()

    def sample() -> float:
        time.sleep(rest_seconds)
        graph.replay()  # This hides the launch of the replay that counts.
        return elapsed_us(graph.replay, torch.device("cuda")) / len(calls)

    return sample


def eager_timer(calls: Sequence[Work], device: torch.device) -> Timer:
    """Makes the calls back to back, Python included. A CPU is slow and has no queue to fill, so a sample makes one."""
    upcoming, count = itertools.cycle(calls), len(calls) if device.type == "cuda" else 1
    return lambda: elapsed_us(partial(_call_all, itertools.islice(upcoming, count)), device) / count


def _call_all(calls: Iterable[Work]) -> None:
    for call in calls:
        call()


def elapsed_us(work: Work, device: torch.device) -> float:
    if device.type != "cuda":
        began = time.perf_counter()
        work()
        return (time.perf_counter() - began) * 1e6
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


def peak_bytes(work: Work, device: torch.device) -> int | None:
    """Returns the most that the work holds at once, its result included. torch keeps no count on a CPU."""
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    work()
    return torch.cuda.max_memory_allocated(device) - before


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path, pattern, unit in ((MEMINFO, r"MemAvailable: +(\d+)", 1024), (CONTAINER_LIMIT, r"(\d+)", 1)):
        if path.exists() and (match := re.search(pattern, path.read_text())):
            limits.append(int(match[1]) * unit)
    return min(limits)


def works(device: torch.device) -> bool:
    """Returns False after an illegal access, which makes every CUDA call of the process fail."""
    try:
        torch.get_device_module(device).synchronize()
    except RuntimeError:
        return False
    return True


def is_out_of_memory(error: BaseException) -> bool:
    # torch's CPU allocator has no error class of its own.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error)


def copy_rate(device: torch.device) -> float:
    """Returns the GB/s of a copy, reads and writes together."""
    size = min(COPY_BYTES[device.type], free_bytes(device) // 4)
    source, target = torch.randn(2, size // 4, device=device)  # A GPU moves zeros on less power, and so faster.
    return 2 * size / _median_us(partial(target.copy_, source), device) / 1e3


def gemm_rate(problem: Problem, device: torch.device) -> tuple[float, str]:
    """Returns the TFLOP/s of a dense GEMM in the best dtype for this layer, and that dtype. torch has no 4-bit GEMM."""
    capability, rounded = problem.target.capability or 0, problem.activation_format
    if device.type == "cpu":
        dtypes = {problem.dtype, torch.float32}
    elif rounded and rounded.element == "int8" and capability >= 80:
        dtypes = {torch.int8}
    else:
        dtypes = {torch.float8_e4m3fn if rounded and capability >= 89 else problem.dtype}
    return max((_gemm_rate(dtype, device), dtype_name(dtype)) for dtype in dtypes)


def _gemm_rate(dtype: torch.dtype, device: torch.device) -> float:
    side = GEMM_SIDE[device.type]
    a, b = torch.randn(2, side, side, device=device).mul_(16 if dtype == torch.int8 else 1).to(dtype)
    gemm: Work = partial(torch._int_mm if dtype == torch.int8 else torch.mm, a, b.T)
    if dtype == torch.float8_e4m3fn:
        one = torch.ones((), device=device)
        gemm = partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16)
    return 2 * side**3 / _median_us(gemm, device) / 1e6


def _median_us(work: Work, device: torch.device) -> float:
    work()
    return take_turns({work: partial(elapsed_us, work, device)})[work]
