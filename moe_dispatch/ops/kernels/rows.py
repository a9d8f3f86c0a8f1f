"""Activations as kernels take them."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..sizes import ACTIVATION_GROUP

GROUP = tl.constexpr(ACTIVATION_GROUP)


class Rows(NamedTuple):
    """Holds contiguous activations."""

    data: tl.tensor
    scales: tl.tensor  # one for each row and GROUP columns, or for each row; None unless the data is quantized


@triton.jit
def within(start: tl.tensor, BLOCK: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """Returns the mask of an aligned block. It costs nothing where blocks fit evenly."""
    if SIZE % BLOCK == 0:
        return tl.full([BLOCK], True, tl.int1)
    else:
        return start + tl.arange(0, BLOCK) < SIZE
