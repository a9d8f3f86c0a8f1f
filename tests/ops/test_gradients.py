"""The shared steps have no backward pass, and say so."""

import pytest

from moe_dispatch import UnsupportedError, ops
from moe_dispatch.testing.cases import make_topk, normal

STEPS = {
    "expand": lambda x, alignment: ops.expand(x[:4], alignment),
    "permute": ops.permute,
    "quantize": lambda x, alignment: ops.quantize(x)[1],
    "transpose_scales": ops.transpose_scales,
    "finalize's rows": lambda x, alignment: ops.finalize(x, alignment, None),
    "finalize's weights": lambda x, alignment: ops.finalize(x.detach(), alignment, x[:4, :2]),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_backward_raises(step):
    result = step(normal(8, 128).requires_grad_(), ops.align(make_topk(4, 4, 2)[1], 4))
    with pytest.raises(UnsupportedError, match="backward"):
        result.sum().backward()
