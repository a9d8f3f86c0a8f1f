"""Prints docs/formats.md's table of the backends that run each format on each architecture, from their declarations."""

import torch

import moe_dispatch
from moe_dispatch.quant.schemes import SCHEMES
from moe_dispatch.runtime import registry

ARCHITECTURES = ("sm80", "sm89", "sm90", "sm100", "sm103", "sm107", "sm120")  # the others are like sm80 or sm120


def backends(weights: moe_dispatch.ExpertWeights, quant: str | None, architecture: str) -> str:
    able = [
        f"`{name}`" + "†" * (architecture in backend.capabilities.untested)
        for name, backend in registry.installed().backends.items()
        if name != "torch"
        and moe_dispatch.explain(weights, tokens=128, k=2, quant=quant, device=architecture, backend=name).backend
    ]
    return ", ".join(able)


def table() -> str:
    w13 = torch.empty(8, 1024, 1024, dtype=torch.bfloat16, device="meta")
    plain = moe_dispatch.ExpertWeights(w13, w13.new_empty(8, 1024, 512))
    scaled = moe_dispatch.ExpertWeights(plain.w13, plain.w2, input_scales=(w13.new_empty(()),) * 2)
    rows = [["`quant`", *ARCHITECTURES], ["---"] * (1 + len(ARCHITECTURES))]
    for quant in (None, *SCHEMES):
        without, given = ([backends(weights, quant, name) for name in ARCHITECTURES] for weights in (plain, scaled))
        rows.append([f"`{quant}`", *without])
        if given != without:
            rows.append([f"`{quant}` with `input_scales`", *given])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(table())
