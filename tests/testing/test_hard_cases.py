"""The shipped hard cases, and one that reaches into the built-in backends."""

import pytest

from moe_dispatch.ops import sizes
from moe_dispatch.testing.cases import make_case, same_bits
from moe_dispatch.testing.suite.checks import accepted, check
from moe_dispatch.testing.suite.test_hard_cases import *  # noqa: F403
from moe_dispatch_backends import reference
from moe_dispatch_backends.triton import plan


@pytest.mark.parametrize("combine", [True, False])
def test_chunks(backend, quant, combine, monkeypatch):
    monkeypatch.setattr(sizes, "SCRATCH_BYTES", 40_000)
    monkeypatch.setattr(reference, "SCRATCH_BYTES", 40_000)
    case = make_case(61, quant=quant, shared=1, combine=combine)
    assert 1 < plan.chunk_tokens(accepted(case, backend).problem) < 30
    wanted = check(case, backend)
    if combine:
        assert same_bits(case.run(backend, out=case.hidden), wanted)
