"""Asserts that a backend matches the reference."""

from moe_dispatch.testing.oracle import expected
from tests.support.cases import accepted


def assert_within(got, wanted, allowed):
    assert got.shape == wanted.shape
    distance = (got.float() - wanted).norm(dim=-1)
    wrong = ~(distance <= allowed)
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {wrong.numel()} rows are too far from the reference; first at "
        f"{wrong.nonzero()[0].tolist()}: {distance[wrong][0]:.3g} where {allowed[wrong][0]:.3g} is allowed"
    )


def check_accepted(case, backend):
    """`check`, for a case that this backend has no excuse to decline."""
    assert case.explain(backend).backend == backend, case.explain(backend)
    return check(case, backend)


def check(case, backend):
    """Runs the case, asserts that it matches the reference, and returns the result."""
    decision = accepted(case, backend)
    got = case.run(backend)
    assert got.dtype == case.hidden.dtype
    assert_within(got, *expected(case, decision))
    return got
