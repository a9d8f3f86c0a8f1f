"""Searches the Triton backend's tiles for some layers on this GPU, and writes a table for each.

python tools/tune_tiles.py configs/triton_3_6_0 128,8,2048,768 128,8,4096,384,fp8
"""

import argparse
import json
import multiprocessing
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Any

import torch
from timing import Shape, capture, random_call, replay_microseconds, write_lines

import moe_dispatch
from moe_dispatch.backend import Call, Problem
from moe_dispatch_backends.common.launch import Launch, sample_call
from moe_dispatch_backends.triton import plan, tables, tiles
from moe_dispatch_backends.triton.layer import Layer
from moe_dispatch_backends.triton.tiles import Step, Tile

TOKENS = (4, 16, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
STEPS: tuple[Step, ...] = ("up", "down")
FINALISTS = 4


def candidates(problem: Problem, step: Step) -> list[Tile]:
    found = [tiles.by_formula(problem, step), *_plausible(problem.tokens * problem.k / problem.experts, problem, step)]
    return list(dict.fromkeys(tiles.legalize(tile, problem, step) for tile in found))


def _plausible(rows: float, problem: Problem, step: Step) -> Iterator[Tile]:
    if tiles.is_packed(problem):
        for m, (n, warps), k, tma in product(
            (16, 32, 64, 128), ((64, 4), (128, 4), (256, 8)), (64, 128), (False, True)
        ):
            if m / 8 <= max(rows, 2) <= m or (m >= 64 and rows > m):
                yield Tile(m, n, k, 16, warps, 4, swap=True, tma=tma)
                if step == "down" and k == 128:
                    yield Tile(m, n, k, 16, warps, 3, swap=True, tma=tma, span=4)
        return
    k = 128 if problem.format else 64  # 128 bytes
    spans = (2, 4, 8, 16) if step == "down" else ()
    for m, tma in product((16, 32, 64), (False, True)):
        if m / 8 <= max(rows, 2) <= m:
            for n, warps, stages in ((64, 4, 4), (128, 4, 3), (128, 4, 5), (256, 8, 3), (256, 4, 4)):
                yield Tile(m, n, 128, 16, warps, stages, swap=True, tma=tma)
            yield from (Tile(m, 128, 128, 16, 4, 3, swap=True, tma=tma, span=span) for span in spans if span <= 4)
    for m, tma in product((64, 128), (False, True)):
        if m / 4 <= rows:
            for n, warps, stages in ((128, 4, 3), (128, 4, 4), (128, 8, 3), (128, 8, 5), (256, 8, 3), (256, 8, 4)):
                yield Tile(m, n, k, 16, warps, stages, tma=tma)
            yield Tile(64, 256, k, 16, 4, 4, tma=tma)
            for span in spans:
                yield Tile(m, 128, k, 16, m // 16, 4, tma=True, span=span)
                yield Tile(m, 256, k, 16, m // 16, 3, tma=True, span=span)
    if rows >= 512:
        for tma in (False, True):
            yield Tile(256, 128, k, 16, 8, 4, tma=tma)
            yield from (Tile(128, 256, k, group_m, 8, 4, tma=tma) for group_m in (4, 8, 32))


def launches_with(layer: Layer, call: Call, step: Step, tile: Tile) -> tuple[list[Launch], list[Launch]]:
    """All the launches of a call that uses `tile` for `step`, and those of that step."""
    up, down = (
        tile if s == step else tiles.legalize(tiles.by_formula(call.problem, s), call.problem, s) for s in STEPS
    )
    launches = list(layer.grouped_launches(call, up, down))
    return launches, launches[1:-2] if step == "up" else launches[-2:-1]


def compile_tile(shape: Shape, problem: Problem, step: Step, tile: Tile) -> None:
    """Fills Triton's cache on disk, from another process."""
    for launch in launches_with(Layer(shape.weights("meta")), sample_call(problem), step, tile)[1]:
        launch.start(problem.target, only_compile=True)


def microseconds(launches: Sequence[Launch], problem: Problem, rounds: int) -> float:
    graph = capture(lambda: [launch.start(problem.target) for launch in launches])
    return statistics.median(replay_microseconds(graph, rest=rounds > 1) for _ in range(rounds))


def time_tile(layer: Layer, calls: list[Call], step: Step, tile: Tile, wanted: torch.Tensor, rounds: int) -> float:
    problem, timed = calls[0].problem, []
    for call in calls:
        call.out.fill_(torch.nan)
        launches, of_step = launches_with(layer, call, step, tile)
        for launch in launches:
            launch.start(problem.target)
        timed += of_step
    error = (calls[0].out - wanted).norm() / wanted.norm()
    if not error < 2.0**-6:  # four roundings to bf16; parity is the tests' job
        raise RuntimeError(f"{tile} is {error:.3g} from the reference for {problem}")
    return microseconds(timed, problem, rounds) / len(calls)


def search(weights: moe_dispatch.ExpertWeights, problem: Problem) -> dict[Step, tuple[Tile, float]]:
    """Each step's fastest tile, and its microseconds."""
    layer, calls = Layer(weights), [random_call(problem) for _ in range(6 if problem.tokens <= 128 else 2)]
    topk = (calls[0].topk_weights, calls[0].topk_ids)
    wanted = moe_dispatch.run(calls[0].hidden, weights, topk, backend="torch").float()
    results = {}
    for step in STEPS:
        times = {tile: time_tile(layer, calls, step, tile, wanted, 1) for tile in candidates(problem, step)}
        finalists = sorted(times, key=times.__getitem__)[:FINALISTS]
        final = [(tile, time_tile(layer, calls, step, tile, wanted, 5)) for tile in finalists]
        results[step] = min(final, key=lambda timed: timed[1])
    return results


def entry(tile: Tile) -> dict[str, Any]:
    fields, defaults = asdict(tile), asdict(Tile(0, 0, 0, 0, 0, 0))
    keys = tables.SIZE_KEYS | tables.OPTIONAL_KEYS
    return {key: fields[field] for key, field in keys.items() if fields[field] != defaults[field]}


def write_table(path: Path, best: dict[int, dict[Step, Tile]]) -> None:
    lines = [f'"format_version": {tables.FORMAT_VERSION}']
    lines += [f'"{n}": {json.dumps(entry(t["up"]) | {"down": entry(t["down"])})}' for n, t in sorted(best.items())]
    write_lines(path, lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("shapes", nargs="+", type=Shape.parse, metavar="E,K,H,I[,quant]")
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    options = parser.parse_args()
    problems = {s: [p for p in map(s.problem, options.tokens) if not plan.is_tiny(p)] for s in options.shapes}

    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        compiling = {}
        for shape in problems:
            jobs = {(step, t): p for p, step in product(problems[shape], STEPS) for t in candidates(p, step)}
            compiling[shape] = [pool.submit(compile_tile, shape, problem, *job) for job, problem in jobs.items()]
        for shape in problems:
            for job in compiling[shape]:
                job.result()
            weights, best = shape.weights("cuda"), {}
            for problem in problems[shape]:
                results = search(weights, problem)
                best[problem.tokens] = {step: tile for step, (tile, _) in results.items()}
                for step, (tile, us) in results.items():
                    print(f"{problem}: {step} {us:.1f} us with {tile}", flush=True)
                write_table(options.folder / tables.file_name(problem), best)


if __name__ == "__main__":
    main()
