"""What a backend may declare, and the reasons that come of it."""

import pytest

from moe_dispatch import explain
from moe_dispatch.backend.problem import CONDITIONS, FEATURES
from moe_dispatch.testing import make_case


@pytest.mark.parametrize(("quant", "advised"), [("w4a8", True), ("mxfp4", False), ("w8a16", False)])
def test_a_need_is_a_reason_only_for_weights_that_the_backend_takes(quant, advised):
    weights = make_case().weights.quantize(quant)
    decision = explain(weights, tokens=4, k=2, quant="w4a16" if advised else None, device="sm90")
    reason = decision.rejected["cutlass_w4a8"]
    assert ('"w4a8" for int4' in reason) == advised
    assert ("does not support weights of" in reason) != advised


def test_the_manual_has_every_feature_and_need(pytestconfig):
    page = (pytestconfig.rootpath / "docs" / "reference" / "backend-api.md").read_text("utf-8")
    assert [name for name in (*FEATURES, *CONDITIONS) if f"`{name}`" not in page] == []
