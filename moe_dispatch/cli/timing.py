"""How everything here is timed. A timer is a function that takes one sample, in microseconds a call."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch

Key = TypeVar("Key")
Work = Callable[[], object]
Timer = Callable[[], float]

ROUNDS = 7
REST_SECONDS = 0.02  # before a replay, so that every contender starts from the same power state
SAMPLE_SECONDS = 0.05  # a sample without a graph makes no more calls after this long
PATIENCE_SECONDS = 1.0  # for each contender; slow ones get fewer rounds


def routings_for(tokens: int) -> int:
    """How many different batches to cycle through, so that the weights come from memory and not from a cache."""
    return 16 if tokens <= 128 else 2


def take_turns(timers: Mapping[Key, Timer], rounds: int = ROUNDS) -> dict[Key, float]:
    """Each one's median. Taking turns spreads any drift of the clocks over all of them."""
    deadline = time.perf_counter() + PATIENCE_SECONDS * len(timers)
    samples: list[dict[Key, float]] = []
    while len(samples) < rounds and (not samples or time.perf_counter() < deadline):
        samples.append({key: timer() for key, timer in timers.items()})
    return {key: statistics.median(sample[key] for sample in samples) for key in timers}


def graph_timer(calls: Sequence[Work], rest_seconds: float = REST_SECONDS) -> Timer:
    """Replays one CUDA graph of all the calls, which must have been warmed up. Python's share is left out."""
    graph = capture(lambda: [call() for call in calls])

    def sample() -> float:
        time.sleep(rest_seconds)
        graph.replay()  # it hides the launch of the one that counts
        return elapsed_microseconds(graph.replay, torch.device("cuda")) / len(calls)

    return sample


def eager_timer(calls: Sequence[Work], device: torch.device) -> Timer:
    """Makes the calls in turn, back to back. Python's share is included."""
    upcoming = itertools.cycle(calls)

    def sample() -> float:
        count, deadline = 0, time.perf_counter() + SAMPLE_SECONDS

        def loop() -> None:
            nonlocal count
            while count == 0 or (count < len(calls) and time.perf_counter() < deadline):
                next(upcoming)()
                count += 1

        return elapsed_microseconds(loop, device) / count

    return sample


def capture(work: Work) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()  # torch.cuda.graph would empty the allocator's cache each time
        try:
            work()
        except Exception:
            with contextlib.suppress(RuntimeError):  # it would only say that there was an earlier error
                graph.capture_end()
            raise
        graph.capture_end()
    return graph


def elapsed_microseconds(work: Work, device: torch.device) -> float:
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
    """The most that it holds at once, its result included. torch keeps no count on a CPU."""
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    work()
    return torch.cuda.max_memory_allocated(device) - before
