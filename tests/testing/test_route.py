"""The shipped tests of `route`, on the backends that have one."""

import pytest

from moe_dispatch.api import routing
from moe_dispatch.testing.cases import normal
from moe_dispatch.testing.suite.test_route import *  # noqa: F403
from tests.support.backends import UNDER_TEST


@pytest.fixture(
    params=[
        name for name, b in UNDER_TEST.items() if name == "torch" or (b.capabilities.scorings and name != "triton-sm80")
    ]
)
def backend(request, all_backends):
    return request.param


def test_the_fused_kernel_is_used_up_to_1024_experts(backend, route, monkeypatch):
    calls, torch_version = [], routing.route_with_torch
    monkeypatch.setattr(routing, "route_with_torch", lambda *given: calls.append(1) or torch_version(*given))
    route(normal(1, 1024), 3)
    assert len(calls) == (backend == "torch")
