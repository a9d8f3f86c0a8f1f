"""Finds the `Activation` that a function computes, so that kernels can run it."""

from collections.abc import Callable, Collection, Iterator
from itertools import product

import torch
from torch import Tensor

from ..base.activations import FUNCTIONS, Activation


@torch.no_grad()
def recognize(
    function: Callable[[Tensor], Tensor], numbers: Collection[float], width: int, gated: bool, interleaved: bool
) -> Activation | None:
    """Returns the form, with constants among `numbers`, that agrees with `function` of [rows, (1 + gated) * width]."""
    sizes = torch.logspace(-2, 5, 32, device="cpu", dtype=torch.float32)  # far past any clamp
    points = torch.cartesian_prod(*[torch.cat([-sizes, sizes])] * 2)
    places = torch.arange(-(-len(points) // width) * width, device="cpu") % len(points)
    gate, up = points[places].view(-1, width, 2).unbind(2)
    joined = torch.stack([gate, up], 2 if interleaved else 1).flatten(1) if gated else up.clone()
    wanted = function(joined).float()
    # This allows for fp32 noise. Where the function cancels to nearly zero, that is relative to what multiplies it.
    slack = 1e-5 * wanted.abs() + 1e-6 * (up.abs() + 1 if gated else 1)
    for form in _forms(sorted(numbers), gated):
        if ((form.apply(gate if gated else None, up) - wanted).abs() <= slack).all():
            return form
    return None


def _forms(numbers: list[float], gated: bool) -> Iterator[Activation]:
    yield from (Activation(name, gated=gated) for name in FUNCTIONS)
    if gated:
        for name, limit, after in product(FUNCTIONS, numbers, (False, True)):
            yield Activation(name, gated=True, limit=limit, clamp_after=after)
        for first, second in product(numbers, numbers):
            yield Activation(alpha=first, limit=second, up_offset=1.0)
            yield Activation(gate_cap=first, up_cap=second)
