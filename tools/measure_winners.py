"""Times the backends on this GPU, and writes its winner table.

python tools/measure_winners.py configs 128,8,4096,384,fp8 32,8,7168,2048,fp8
"""

import argparse
import json
import math
import statistics
from collections import defaultdict
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

from timing import Shape, capture, random_call, replay_microseconds, write_lines

import moe_dispatch
from moe_dispatch import registry, winners

TOKENS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
ROUNDS = 5
MARGIN = 0.01  # a change of winner must gain this share of one batch size's time, or it is taken for noise
Times = dict[str, float]


def measure(weights: moe_dispatch.ExpertWeights, shape: Shape, tokens: int) -> Times:
    """Microseconds by backend. They take turns, and cycle through routings so that L2 does not hold the weights."""
    calls, graphs = [random_call(shape.problem(tokens)) for _ in range(12 if tokens <= 128 else 2)], {}
    for name in registry.installed().backends:
        if name != "torch" and moe_dispatch.explain(weights, tokens=tokens, k=shape.k, backend=name).backend:

            def run(name: str = name) -> None:
                for call in calls:
                    moe_dispatch.run(call.hidden, weights, (call.topk_weights, call.topk_ids), backend=name)

            run()
            graphs[name] = capture(run)
    rounds = [{name: replay_microseconds(graph) / len(calls) for name, graph in graphs.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in graphs}


def turns(series: dict[float, Times]) -> dict[str, str]:
    """The run of winners that loses the least time, as the batch size from which each wins."""
    best: dict[str, tuple[float, list[str]]] = {"": (0.0, [])}  # by the last winner
    for _, times in sorted(series.items()):
        best = {
            name: min(
                (lost + us / min(times.values()) + MARGIN * (last != name), [*run, name])
                for last, (lost, run) in best.items()
            )
            for name, us in times.items()
        }
    runs = groupby(zip(sorted(series), min(best.values())[1], strict=True), key=lambda pair: pair[1])
    return {f"{next(run)[0]:g}": name for name, run in runs}


def pooled(measured: list[tuple[Shape, dict[float, Times]]]) -> dict[float, Times]:
    """The layers' relative times together, by the nearest power of two of rows per expert."""
    shares: dict[float, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for shape, series in measured:
        for tokens, times in series.items():
            rows = 2.0 ** round(math.log2(tokens * shape.k / shape.experts))
            for name, us in times.items():
                shares[rows][name].append(us / min(times.values()))
    return {rows: {name: statistics.mean(of) for name, of in names.items()} for rows, names in shares.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("shapes", nargs="+", type=Shape.parse, metavar="E,K,H,I[,quant]")
    options = parser.parse_args()

    by_format: dict[Any, list[tuple[Shape, dict[float, Times]]]] = defaultdict(list)
    for shape in options.shapes:
        weights, series = shape.weights("cuda"), dict[float, Times]()
        for tokens in TOKENS:
            series[tokens] = measure(weights, shape, tokens)
            print(*shape, tokens, *(f"{name} {us:.1f}" for name, us in series[tokens].items()), flush=True)
        by_format[weights.format].append((shape, series))

    layers, rules = [], []
    for format, measured in by_format.items():
        stored = {"weights": format and asdict(format)}
        rules.append(stored | {"from_rows_per_expert": turns(pooled(measured))})
        for shape, series in measured:
            sizes = {key: getattr(shape, key) for key in winners.SHAPE_KEYS}
            layers.append(stored | sizes | {"from_tokens": turns(series)})

    target = options.shapes[0].problem(1).target
    lines = [f'"format_version": {winners.FORMAT_VERSION}', f'"architecture": "{target.architecture}"']
    for key, entries in (("layers", layers), ("rules", rules)):
        lines.append(f'"{key}": [\n    ' + ",\n    ".join(map(json.dumps, entries)) + "\n  ]")
    write_lines(options.folder / "winners" / f"{target.card.replace(' ', '_')}.json", lines)


if __name__ == "__main__":
    main()
