"""Options that several commands take, and their checks."""

import difflib
from collections.abc import Collection
from typing import Annotated

import torch
import typer

from ..base.devices import default_device, find_device
from ..base.errors import InvalidInputError
from ..runtime import registry
from ..runtime.selection import parse_request

MOST_TOKENS = 1 << 31
FLOATS = "none"  # as --quant

BackendNames = Annotated[
    str | None, typer.Option(help="Backends to force, in order of preference: a,b.", metavar="NAMES")
]
DeviceHere = Annotated[str | None, typer.Option(help="cpu or cuda:N. By default the GPU, if any.", metavar="NAME")]


def check_known(option: str, given: str, known: Collection[str], listed: str | None = None) -> None:
    if given not in known:
        containing = [name for name in known if given and given.lower() in name]
        close = containing or difflib.get_close_matches(given.lower(), known)
        hint = f"; did you mean {' or '.join(close[:3])}?" if close else ""
        raise InvalidInputError(f"{option} must be {listed or 'one of ' + ', '.join(known)}, got {given!r}{hint}")


def backend_names(text: str | None) -> tuple[str, ...]:
    """Those that --backend names, each once; none if it was not given."""
    if text is None:
        return ()
    installed = registry.installed()
    if not installed.failures:  # or else the name may be a broken plugin's, and `parse_request` says what broke
        for name in filter(None, map(str.strip, text.split(","))):
            check_known("--backend", name, installed.backends)
    return tuple(dict.fromkeys(parse_request(text).names))


def batch_sizes(text: str) -> list[int]:
    try:
        sizes = [int(size) for size in text.split(",")]
    except ValueError:
        sizes = [0]
    if not all(1 <= size <= MOST_TOKENS for size in sizes):
        raise InvalidInputError(f"--tokens must be numbers from 1 to {MOST_TOKENS}, such as 1,16,128; got {text!r}")
    return list(dict.fromkeys(sizes))


def use_device(name: str | None) -> torch.device:
    """The device that --device names, made the current one."""
    device = default_device() if name is None else find_device(name, "ask `explain` about a card that is not here")
    if device.type not in ("cpu", "cuda"):
        raise InvalidInputError(f"--device must be cpu or cuda:N, got {name!r}")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device
