"""Profiles our kernels in some cells of measure.py with Nsight Compute, and prints a row for each launch.

python benchmarks/profile_cells.py qwen3-30b-bf16:8192 mixtral-tp2-bf16:128:w12a16 > profile.csv

The profiler runs each kernel alone and from cold caches, so a layer's rows add up to more than its time.
"""

import argparse
import csv
import itertools
import subprocess
import sys
import tempfile

import measure
import torch
from workloads import WORKLOADS, make_batch, make_weights

PEAK = "avg.pct_of_peak_sustained_elapsed"
# A column's counter, and how many of the counter's base units make one of the column's.
COLUMNS = {
    "us": ("gpu__time_duration.sum", 1e3),
    "read_mb": ("dram__bytes_read.sum", 2**20),
    "written_mb": ("dram__bytes_write.sum", 2**20),
    "memory_percent": (f"dram__throughput.{PEAK}", 1),
    "l2_percent": (f"lts__throughput.{PEAK}", 1),
    "tensor_percent": (f"sm__pipe_tensor_cycles_active.{PEAK}", 1),
    "issue_percent": (f"smsp__issue_active.{PEAK}", 1),
    "sm_mhz": ("sm__cycles_elapsed.avg.per_second", 1e6),
}


def launch(cells):
    for name, group in itertools.groupby(cells, lambda cell: cell.split(":")[0]):
        w = WORKLOADS[name]
        weights = make_weights(w)
        for cell in group:
            _, tokens, *bf16_as = cell.split(":")
            call = measure.ours(None, *bf16_as)(w, *weights)
            torch.manual_seed(int(tokens))  # These are measure.py's routings.
            batch = make_batch(w, int(tokens))
            call(*batch)
            with torch.cuda.profiler.profile(), torch.cuda.nvtx.range(cell):
                call(*batch)
                torch.cuda.synchronize()


def profile(cells):
    """Returns the profiler's rows, by counter."""
    options = "--profile-from-start off --clock-control none --nvtx --print-nvtx-rename kernel"
    options += " --print-kernel-base function --csv --page raw"
    counters = ",".join(counter for counter, _ in COLUMNS.values())
    with tempfile.NamedTemporaryFile("r") as log:
        ncu = ["ncu", *options.split(), "--metrics", counters, "--log-file", log.name]
        done = subprocess.run([*ncu, sys.executable, __file__, "--launch", *cells], stdout=sys.stderr)
        lines = log.readlines()
    if done.returncode:
        sys.exit("".join(lines))
    return [row for row in csv.DictReader(line for line in lines if line.startswith('"')) if row["ID"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cells", nargs="+", metavar="WORKLOAD:TOKENS[:QUANT]", help="QUANT is as for --bf16-as")
    parser.add_argument("--launch", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.launch:
        return launch(args.cells)
    rows = profile(args.cells)
    print("#", torch.cuda.get_device_name())
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["cell", "kernel", *COLUMNS])
    for row in rows:
        cell, kernel = row["Kernel Name"].split("/", 1)
        figures = (f"{float(row[counter].replace(',', '')) / unit:.1f}" for counter, unit in COLUMNS.values())
        table.writerow([cell, kernel, *figures])


if __name__ == "__main__":
    main()
