"""The marks and the skip that the tests share."""

import pytest

from moe_dispatch.schemes import SCHEMES
from moe_dispatch.testing.cases import Case, is_4_bit, make_case, make_topk, map_weights, normal, same_bits, uneven
from tests.support.backends import must_accept

__all__ = ["Case", "is_4_bit", "make_case", "make_topk", "map_weights", "normal", "same_bits", "uneven"]

each_quant = pytest.mark.parametrize("quant", [None, "fp8", "w4a8"])  # enough for every backend to run
every_quant = pytest.mark.parametrize(
    "quant", [None, "fp8", *(pytest.param(name, marks=pytest.mark.in_turn) for name in SCHEMES if name != "fp8")]
)
tiny_and_sorted = pytest.mark.parametrize("tokens", [1, 4])  # Triton's two paths


def accepted(case, backend):
    """The backend's decision. Skips if it declines a case that it may."""
    decision = case.explain(backend)
    if decision.backend is None:
        assert not must_accept(backend), decision
        pytest.skip(decision.rejected[backend])
    return decision
