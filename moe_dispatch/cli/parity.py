"""`moe-dispatch parity`."""

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import torch
import typer

from .layers import Layer
from .lineup import REFERENCE, Lineup
from .naming import takes_layer
from .options import DeviceHere, backend_names, batch_sizes, use_device
from .terminal import Report, progress, reports, table

if TYPE_CHECKING:
    from ..testing import Comparison

Names = Annotated[str | None, typer.Option(help="Backends to compare: a,b. By default all.", metavar="NAMES")]
ROW_COPIES = 3  # the reference and its tolerance hold every slot's row in fp32


@reports
@takes_layer
def parity(
    layer: Layer,
    tokens: Annotated[str, typer.Option(help="The batch sizes.", metavar="N,N")] = "1,16,128,1024",
    device: DeviceHere = None,
    backend: Names = None,
) -> Report:
    """Compares every backend with the reference.

    Exits with 1 if one differs or crashes, or if none could be compared.
    """
    sizes, lineup = batch_sizes(tokens), Lineup(layer, use_device(device), backend_names(backend))
    if not lineup.named and REFERENCE in lineup.running:  # that it agrees with itself is no success
        lineup.running.remove(REFERENCE)
        lineup.declined[REFERENCE] = "is the reference"
    compared = list(_compare(lineup, sizes)) if lineup.running else []

    wrong = dict.fromkeys(result.backend for _, result in compared if not result.matches)
    faults = [f"{name} differs from the reference" for name in wrong] + [f"{name} crashed" for name in lineup.crashed]
    faults += [f"{name} can't run this layer" for name in lineup.named if name in lineup.declined]
    if not compared:
        faults.append("nothing was compared" if faults else f"nothing was compared, as only {REFERENCE} can run it")
    verdict = f"failed: {'; '.join(faults)}" if faults else f"passed: {', '.join(lineup.running)}"

    rows = [(size, r.backend, _outcome(r), f"{r.error:.2e}", f"{r.tolerance:.2e}") for size, r in compared]
    shown = [table(("tokens", "backend", "result", "error", "tolerance"), rows, left=3)] if rows else []
    fields = lineup.fields() | {"results": [_fields(*pair) for pair in compared], "passed": not faults}
    return Report(fields, [*lineup.heading(), *shown, *lineup.notes(), verdict], failed=bool(faults))


def _compare(lineup: Lineup, sizes: list[int]) -> Iterator[tuple[int, "Comparison"]]:
    from ..testing import compare  # it imports the reference backend, which other commands don't need

    layer, device = lineup.layer, lineup.device
    slots = layer.k + layer.outline.shared
    layer.check_fits(device, max(sizes), token_bytes=4 * ROW_COPIES * slots * layer.outline.w2.shape[1])
    torch.manual_seed(0)
    with progress(1 + len(sizes) * len(lineup.running)) as begin:
        begin("getting the weights")
        weights = layer.weights(device)
        for size in sizes:
            if not lineup.running:
                return
            hidden, topk = layer.batch(size, device)
            for name in lineup.running:
                begin(f"comparing {name} at T={size}")
                work = partial(compare, hidden, weights, topk, backend=name, weight_on_input=layer.weight_on_input)
                if result := lineup.attempt(name, f"at T={size}", work):
                    yield size, result


def _outcome(result: "Comparison") -> str:
    return "matches" if result.matches else f"{result.wrong_rows} of {result.rows} rows differ"


def _fields(tokens: int, result: "Comparison") -> dict[str, Any]:
    return {
        "tokens": tokens,
        "backend": result.backend,
        "matches": result.matches,
        "wrong_rows": result.wrong_rows,
        "error": result.error if math.isfinite(result.error) else None,  # JSON has no NaN
        "tolerance": result.tolerance if math.isfinite(result.tolerance) else None,
    }
