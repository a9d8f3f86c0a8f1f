"""Shows a command's report on stdout, as text or JSON, and its progress on stderr."""

import contextlib
import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text


@dataclass(frozen=True)
class Report:
    fields: dict[str, Any]  # These are for --json.
    parts: Sequence[str | Table]  # These are for people.
    failed: bool = False  # The command then exits with 1.


class ReportCommand(click.Command):
    """Shows the `Report` that its function returns, and keeps stdout for that alone."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.params.append(click.Option(["--json"], is_flag=True, help="Write one JSON object instead of text."))

    def invoke(self, context: click.Context) -> None:
        as_json = context.params.pop("json")
        with _stdout_to_stderr():
            report = super().invoke(context)
        if as_json:
            print(json.dumps(report.fields, indent=2, allow_nan=False))
        else:
            console = Console(markup=False, emoji=False, highlight=False)
            for part in report.parts:  # In a pipe, a line stays whole for grep.
                console.print(part, soft_wrap=isinstance(part, str) and not console.is_terminal)
        context.exit(int(report.failed))


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], *, left: int = 1) -> Table:
    """Returns a table with numbers in all but its first `left` columns. A wide cell is folded, never cut."""
    columns = (Column(name, justify="left" if n < left else "right", overflow="fold") for n, name in enumerate(headers))
    result = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        result.add_row(*(Text(str(cell)) for cell in row))
    return result


def format_number(value: float) -> str:
    """Returns a positive number with at least three digits, and no exponent."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}"


def format_bytes(size: int) -> str:
    unit, name = (2**30, "GiB") if size >= 2**30 else (2**20, "MiB") if size >= 2**20 else (2**10, "KiB")
    return f"{size / unit:,.1f} {name}"


@contextlib.contextmanager
def progress(steps: int) -> Iterator[Callable[[str], None]]:
    """Yields a function to call as each step begins. A terminal shows a bar, and a log gets a line for each step."""
    console = Console(stderr=True)
    if not console.is_interactive:
        yield lambda step: print(f"{step}...", file=sys.stderr, flush=True)
        return
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, refresh_per_second=1) as bar:  # Drawing disturbs timing.
        task = bar.add_task("", total=steps, completed=-1, visible=False)
        yield lambda step: bar.update(task, description=step, advance=1, visible=True, refresh=True)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Diverts what a plugin prints, even from native code or a compiler."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()  # A plugin may have kept a reference to the real one.
        os.dup2(saved, 1)
        os.close(saved)
