"""What the tools that measure tables share."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

import moe_dispatch
from moe_dispatch.backend import Call, Problem
from moe_dispatch_backends.common.launch import sample_call


class Shape(NamedTuple):
    experts: int
    k: int
    hidden: int
    intermediate: int
    quant: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Shape":
        experts, k, hidden, intermediate, *quant = text.split(",")
        return cls(int(experts), int(k), int(hidden), int(intermediate), *quant)

    def weights(self, device: str) -> moe_dispatch.ExpertWeights:
        def normal(rows: int, columns: int) -> torch.Tensor:
            return torch.randn(self.experts, rows, columns, dtype=torch.bfloat16, device=device).mul_(columns**-0.5)

        w13, w2 = normal(2 * self.intermediate, self.hidden), normal(self.hidden, self.intermediate)
        floats = moe_dispatch.ExpertWeights(w13, w2)
        return floats.quantize(self.quant) if self.quant else floats

    def problem(self, tokens: int) -> Problem:
        return moe_dispatch.explain(self.weights("meta"), tokens=tokens, k=self.k, device="cuda").problem


def random_call(problem: Problem) -> Call:
    """Some experts are busier than others, as in real models."""
    hidden = torch.randn(problem.tokens, problem.hidden, dtype=problem.dtype, device="cuda")
    logits = torch.randn(problem.tokens, problem.experts, device="cuda") + 0.3 * torch.randn(problem.experts).cuda()
    weights, ids = moe_dispatch.route(logits, problem.k)
    return replace(sample_call(problem), hidden=hidden, topk_weights=weights, topk_ids=ids, out=hidden.clone())


def capture(work: Callable[[], object]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()  # torch.cuda.graph would empty the allocator's cache each time
        work()
        graph.capture_end()
    return graph


def replay_microseconds(graph: torch.cuda.CUDAGraph, rest: bool = True) -> float:
    time.sleep(0.01 * rest)  # close rivals start from the same power state
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def write_lines(path: Path, lines: list[str]) -> None:
    """A JSON object with these members. It appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text("{\n  " + ",\n  ".join(lines) + "\n}\n")
    partial.replace(path)
