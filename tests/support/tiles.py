"""Tiles worth running: those that we ship, and those that a foreign table might hold."""

from importlib import resources

from moe_dispatch.quant.schemes import SCHEMES
from moe_dispatch_backends.triton import tables
from moe_dispatch_backends.triton.tiles import GemmConfig

FOREIGN = {
    "K of 256": GemmConfig(16, 64, 256, 1, 4, 4),
    "147,456 bytes": GemmConfig(128, 256, 64, 16, 8, 3),
    "no powers of two": GemmConfig(48, 96, 80, 3, 3, 7, swap=True, tma=True, span=3),
    "all ones": GemmConfig(1, 1, 1, 1, 1, 1),
    "huge": GemmConfig(4096, 4096, 4096, 4096, 64, 99, tma=True, span=4096),
}


def shipped(by_shape=False):
    """(quant, step, tile) for each distinct tile, or for one of each height and order."""
    found = {}
    for path in sorted(resources.files("moe_dispatch_configs").glob("triton_*/*.json")):
        table, quant = tables.read(path), next((name for name in SCHEMES if name in path.name), None)
        found |= {(quant, step, tile): None for step in ("up", "down") for tile in getattr(table, step).values()}
    shapes = {(quant, step, tile.m, tile.swap): (quant, step, tile) for quant, step, tile in found}
    return list(shapes.values() if by_shape else found)
