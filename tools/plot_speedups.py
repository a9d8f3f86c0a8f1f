"""Draws the first table of docs/performance.md as docs/speedups.svg. It needs the `plot` extra."""

import re
from itertools import dropwhile, takewhile
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"


def read_speedups(page: str) -> tuple[list[str], dict[str, list[float]]]:
    """The batch sizes, and each layer's speed-up at them."""
    lines = takewhile(bool, dropwhile(lambda line: not line.startswith("|"), page.splitlines()))
    (_, _, *sizes), _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    speedups = {layer: [float(re.findall(r"\((.+)x\)", cell)[0]) for cell in cells] for layer, _, *cells in rows}
    return [size.removesuffix(" token") for size in sizes], speedups


def draw(sizes: list[str], speedups: dict[str, list[float]]) -> Figure:
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.axhline(1, color="black", linewidth=1)
    for (layer, values), marker in zip(speedups.items(), "osD^vPX*", strict=True):
        axes.plot(sizes, values, marker=marker, label=layer)
    axes.set(xlabel="tokens", ylabel="speed-up over SGLang's fastest path")
    axes.yaxis.set_major_formatter("{x:.1f}x")
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    return figure


def main() -> None:
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fixed"})  # equal tables give equal files
    figure = draw(*read_speedups((DOCS / "performance.md").read_text(encoding="utf-8")))
    figure.savefig(DOCS / "speedups.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
