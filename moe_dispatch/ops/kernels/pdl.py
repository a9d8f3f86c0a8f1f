"""With programmatic dependent launch (PDL), a kernel is set up while the one before it drains."""

import triton
import triton.language as tl
from triton.language.extra import cuda


@triton.jit
def pdl_wait(USE_PDL: tl.constexpr) -> None:
    """Waits for the previous kernel. Every kernel calls this before it touches memory.

    No kernel signals the next one early: on an H100 that makes a one-token call up to 40% slower.
    """
    if USE_PDL:
        cuda.gdc_wait()
