"""Defines the `moe-dispatch` command. Its flags, exit codes and JSON are public; these modules are not."""

import sys

import click

from ..base.errors import MoEDispatchError
from . import bench, build, demo, explain, info, parity, presets, quantize, tune
from .measure import is_out_of_memory

COMMANDS = (
    demo.demo,
    info.info,
    presets.presets,
    explain.explain,
    parity.parity,
    bench.bench,
    tune.tune,
    build.build,
    quantize.quantize,
)
app = click.Group(commands=COMMANDS, help="Runs a Mixture-of-Experts layer on the fastest backend that fits.")


def main() -> None:
    try:
        app(prog_name="moe-dispatch")
    except MoEDispatchError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        smaller = "fewer --tokens, or one rank's share with --tp or --ep"
        advice = "it needs room for one layer on --device" if sys.argv[1:2] == ["quantize"] else f"try {smaller}"
        print(f"error: out of memory; {advice}", file=sys.stderr)
        sys.exit(2)
