"""Draws the speed-ups of docs/results/h100.csv as docs/images/speedups.svg. It needs the `plot` extra."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from score import Score, by_workload, score_run

DOCS = Path(__file__).parent.parent / "docs"


def draw(scores: list[Score]) -> Figure:
    """Draws a row for each layer, with a mark for each batch size."""
    layers, sizes = list(by_workload(scores)), sorted({score.tokens for score in scores})
    figure = Figure(figsize=(8, 1.2 + 0.28 * len(layers)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="black", linewidth=1)
    for tokens, marker in zip(sizes, "osD^vPX*", strict=False):
        points = [(score.speedup, layers.index(score.workload)) for score in scores if score.tokens == tokens]
        axes.scatter(*zip(*points, strict=True), marker=marker, label=f"{tokens:,}", alpha=0.8, zorder=2)
    axes.set_yticks(range(len(layers)), layers)
    axes.invert_yaxis()
    axes.set_xlabel("speed-up over the fastest peer")
    axes.xaxis.set_major_formatter("{x:.1f}x")
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(title="tokens", loc="outside right center", frameon=False)
    return figure


def main() -> None:
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fixed"})  # equal runs give equal files
    figure = draw(score_run(DOCS / "results" / "h100.csv"))
    figure.savefig(DOCS / "images" / "speedups.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
