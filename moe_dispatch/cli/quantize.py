"""Defines `moe-dispatch quantize`."""

import re
from collections.abc import Collection
from pathlib import Path

import click

from ..base.devices import default_device, find_device
from ..base.errors import InvalidInputError
from ..checkpoints import Checkpoint
from ..checkpoints.conversion import Conversion
from ..checkpoints.stock import GUARD_KEY, is_guard
from ..quant.schemes import SCHEMES
from .options import check_quant, count_option, device_option
from .output import Report, ReportCommand, format_bytes, progress


@click.command(cls=ReportCommand)
@click.argument("source")
@click.argument("target", type=click.Path(path_type=Path))
@click.option("--quant", metavar="NAME", required=True, help="The format, such as w4a16 or fp8.")
@count_option("--group-size", type=click.IntRange(1, 1 << 14), help="The columns that share a scale.")
@click.option("--skip-layers", metavar="A,B-C", default="", help="The layers whose experts stay floats.")
@click.option("--revision", metavar="NAME", help="A branch, tag or commit on the hub.")
@device_option
def quantize(
    source: str,
    target: Path,
    quant: str,
    group_size: int | None,
    skip_layers: str,
    revision: str | None,
    device: str | None,
) -> Report:
    """Quantizes a model's experts, a layer at a time. SOURCE is a folder or hub name, and TARGET a new folder."""
    check_quant(quant, SCHEMES)
    format = SCHEMES[quant].grouped(group_size)
    checkpoint = Checkpoint.open(source, revision=revision)
    if not checkpoint.blocks:
        raise InvalidInputError(f"{source} has no experts in a known layout")
    layers = sorted(checkpoint.blocks.keys() - _parse_layers(skip_layers, checkpoint.blocks))
    if not layers:
        raise InvalidInputError("--skip-layers leaves no layer to quantize")
    conversion = Conversion(checkpoint, layers, quant, group_size, find_device(device or default_device(), "pass cpu"))
    with progress(len(layers) + 1) as begin:
        config = conversion.write(target, begin)
    method = config["quantization_config"]["quant_method"]
    size = sum(path.stat().st_size for path in target.expanduser().glob("*.safetensors"))
    fields = {"target": str(target), "quant": quant, "quant_method": method, "layers": layers, "weight_bytes": size}
    done = f"{len(layers)} of {len(checkpoint.blocks)} layers' experts are {format}"
    lines = [f"wrote {format_bytes(size)} to {target}, with quant_method {method}: {done}"]
    if is_guard(config.get(GUARD_KEY)):
        lines.append(config[GUARD_KEY])
    return Report(fields, lines)


def _parse_layers(text: str, known: Collection[int]) -> set[int]:
    layers: set[int] = set()
    for item in text.split(",") if text else ():
        if not (match := re.fullmatch(r" *(\d{1,9})(?:-(\d{1,9}))? *", item)):
            raise InvalidInputError(f"--skip-layers must be numbers and ranges, such as 0,20-23; got {item!r}")
        if not (named := {layer for layer in known if int(match[1]) <= layer <= int(match[2] or match[1])}):
            raise InvalidInputError(f"--skip-layers has {item}, but experts are in {', '.join(map(str, known))}")
        layers |= named
    return layers
