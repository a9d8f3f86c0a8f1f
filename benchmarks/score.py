"""Scores a run of measure.py: the speed-up over the fastest peer in each cell, and the share of the floor.

On an H100, a peer that the run left out counts with its time in baseline-h100.csv. If runs are joined, each peer is
held against our time in its own run.
"""

import argparse
import csv
import functools
import sys
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

ERROR_SLACK = 1.2  # ours may be this much further from the true output than the worst peer
ATOMIC_PEERS = ("flashinfer_colonels", "flashinfer_cute_dsl")  # Their sums round at each slot, which excuses nothing.
UNCHECKED_ERROR = 0.22  # the bound for 4-bit weights against Marlin alone, whose output is not comparable


class Score(NamedTuple):
    workload: str
    tokens: int
    us: float
    peer_us: float
    floor_us: float
    peer: str
    is_live: bool  # The peer's time is of this run, and not the baseline's.

    @property
    def speedup(self):
        return self.peer_us / self.us


def read(path):
    """Returns whether every part of the run was on an H100, and each (workload, tokens) cell's rows by contender.

    A row's "beside" has the rows of its cell in its own run.
    """
    lines = Path(path).read_text().splitlines()
    header = next(line for line in lines if line.startswith("workload,"))
    cells, run = defaultdict(dict), defaultdict(dict)
    for row in csv.DictReader(lines, header.split(",")):
        if row["workload"].startswith("# NVIDIA"):
            run = defaultdict(dict)
        elif (row["tokens"] or "").isdigit() and row["peak_mb"]:  # not a header or a log line
            cell = row["workload"], int(row["tokens"])
            cells[cell][row["contender"]] = run[cell][row["contender"]] = row | {"beside": run[cell]}
    return all("H100" in line for line in lines if line.startswith("# NVIDIA")), cells


@functools.cache
def baseline():
    return read(Path(__file__).with_name("baseline-h100.csv"))[1]


def score_run(path, contender="ours", peer=None, column="us", workloads=None):
    """Scores each cell that has our time and a peer's. A cell whose output is too far off is named and left out."""
    on_h100, cells = read(path)
    scores = []
    for (workload, tokens), rows in cells.items():
        known = baseline().get((workload, tokens), {}) | rows if on_h100 else rows
        peers = [row for who, row in known.items() if not who.startswith("ours") and peer in (None, who)]
        timed = [row for row in peers if row.get(column)]
        if not (rows.get(contender, {}).get(column) and timed and workload in (workloads or [workload])):
            continue
        pairs = [(row["beside"].get(contender, rows[contender]), row) for row in timed]
        ours, best = min(pairs, key=lambda pair: float(pair[1][column]) / float(pair[0][column]))
        judges = [row for row in peers if row["contender"] not in ATOMIC_PEERS] or peers
        bounds = [float(row["error"]) * ERROR_SLACK for row in judges if row["error"]]
        if not float(ours["error"]) <= max(bounds, default=UNCHECKED_ERROR):  # NaN fails too
            print(f"{workload:20}{tokens:7}  not counted: error {ours['error']}")
            continue
        times = float(ours[column]), float(best[column]), float(ours["floor_us"])
        scores.append(Score(workload, tokens, *times, best["contender"], best["contender"] in rows))
    return scores


def by_workload(scores):
    groups = defaultdict(list)
    for score in scores:
        groups[score.workload].append(score)
    return groups


def summary(values, worst=min):
    return f"geomean {geometric_mean(values):.2f}, worst {worst(values):.2f}"


def print_cells(scores):
    print(f"{'workload':20}{'tokens':>7}{'ours us':>10}{'peer us':>10}{'speed-up':>10}{'of floor':>10}  fastest peer")
    for score in scores:
        figures = f"{score.us:10.1f}{score.peer_us:10.1f}{score.speedup:10.2f}{score.floor_us / score.us:10.0%}"
        print(f"{score.workload:20}{score.tokens:7}{figures}  {score.peer}")
    for workload, group in by_workload(scores).items():
        print(f"{workload:20} {summary([score.speedup for score in group])}")


def markdown(scores):
    """Returns a table of speed-ups, with a row for each layer and a column for each batch size."""
    sizes = sorted({score.tokens for score in scores})
    rows = [["Layer", *(f"{tokens:,}" for tokens in sizes)], ["---", *["--:"] * len(sizes)]]
    for workload, group in by_workload(scores).items():
        speedups = {score.tokens: f"{score.speedup:.2f}" for score in group}
        rows.append([workload, *(speedups.get(tokens, "") for tokens in sizes)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def print_cliffs(cells, contender):
    """Prints each cell's time over the floor, worst last. It needs no peers."""
    ours = {cell: rows[contender] for cell, rows in cells.items() if contender in rows}
    ratios = sorted((float(row["us"]) / float(row["floor_us"]), cell) for cell, row in ours.items())
    for ratio, (workload, tokens) in ratios:
        print(f"{workload:28}{tokens:7}{ratio:8.2f}")
    print(f"{len(ratios)} of {len(cells)} cells: {summary([ratio for ratio, _ in ratios], max)} times the floor")


def wanted_cells(cells, args):
    """Counts the cells that a whole run would score."""
    if not cells.keys() & baseline().keys():
        return len(cells)
    return sum(
        any(row.get(args.column) and args.peer in (None, who) for who, row in rows.items())
        for (workload, _), rows in baseline().items()
        if workload in (args.workloads or [workload])
    )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="the output of measure.py, or several joined")
    parser.add_argument("--ours", default="ours", help="or a forced backend, such as ours:triton")
    parser.add_argument("--peer", help="compare with this peer alone")
    parser.add_argument("--column", default="us", help="or sustained_us, which long batches have")
    parser.add_argument("--workloads", nargs="+", help="score these alone")
    parser.add_argument("--cliffs", action="store_true", help="compare with the floor alone")
    parser.add_argument("--markdown", action="store_true", help="print the manual's table of speed-ups")
    args = parser.parse_args(argv)
    _, cells = read(args.run)
    if args.cliffs:
        return print_cliffs(cells, args.ours)
    scores = score_run(args.run, args.ours, args.peer, args.column, args.workloads)
    if not scores:
        sys.exit("no cell has both a result of ours and a peer")
    if args.markdown:
        print(markdown(scores), end="\n\n")
    else:
        print_cells(scores)
    print(f"{len(scores)} of {wanted_cells(cells, args)} cells: {summary([score.speedup for score in scores])}")
    if recorded := sum(not score.is_live for score in scores):
        print(f"in {recorded} of them, the fastest peer did not run, and counts with its time in baseline-h100.csv")


if __name__ == "__main__":
    main()
