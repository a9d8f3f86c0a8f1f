"""What a command shows: its report on stdout, as text or JSON, and its progress on stderr."""

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from .signatures import parameters_of, with_parameters

Json = Annotated[bool, typer.Option("--json", help="Write one JSON object instead of text.")]


@dataclass(frozen=True)
class Report:
    fields: dict[str, Any]  # for --json
    parts: Sequence[str | Table]  # for people
    failed: bool = False  # exits with 1


def reports(command: Callable[..., Report]) -> Callable[..., None]:
    """Gives a command --json, and keeps stdout for its report alone."""

    def run(*, as_json: Json = False, **options: Any) -> None:
        with _stdout_to_stderr():
            report = command(**options)
        if as_json:
            print(json.dumps(report.fields, indent=2, allow_nan=False))
        else:
            console = Console(markup=False, emoji=False, highlight=False)
            for part in report.parts:
                # In a pipe, a line stays whole for grep.
                console.print(part, soft_wrap=isinstance(part, str) and not console.is_terminal)
        raise typer.Exit(int(report.failed))

    return with_parameters(run, like=command, parameters=parameters_of(command) | parameters_of(run))


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], *, left: int = 1) -> Table:
    """All but the first `left` columns hold numbers. A cell that is too wide is folded, never cut."""
    columns = (Column(name, justify="left" if n < left else "right", overflow="fold") for n, name in enumerate(headers))
    result = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        result.add_row(*(Text(str(cell)) for cell in row))
    return result


@contextlib.contextmanager
def progress(steps: int) -> Iterator[Callable[[str], None]]:
    """Gives a function to call as each step begins. A terminal shows a bar, and a log gets a line a step."""
    console = Console(stderr=True)
    if not console.is_interactive:
        yield lambda step: print(f"{step}...", file=sys.stderr, flush=True)
        return
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, refresh_per_second=1) as bar:  # drawing disturbs timing
        task = bar.add_task("", total=steps, completed=-1, visible=False)
        yield lambda step: bar.update(task, description=step, advance=1, visible=True, refresh=True)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """A plugin may print, and so may its native code or its compiler."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()  # what came by a reference kept from before
        os.dup2(saved, 1)
        os.close(saved)
