"""Tests what only the built-in backends promise. `suite` beside this file links to the tests for every backend."""

import itertools

import pytest
import torch

import moe_dispatch
from moe_dispatch.api import routing
from moe_dispatch.ops import reference, sizes
from moe_dispatch.testing.cases import make_case, normal, same_bits
from moe_dispatch.testing.oracle import expected
from moe_dispatch.testing.suite.checks import accepted, assert_within, check, each_quant, every_quant
from moe_dispatch_backends.triton import plan
from tests.support.backends import OLDER_BUILDS


@every_quant
@pytest.mark.parametrize("combine", [True, False])
def test_chunks(backend, quant, combine, monkeypatch):
    monkeypatch.setattr(sizes, "SCRATCH_BYTES", 40_000)
    monkeypatch.setattr(reference, "SCRATCH_BYTES", 40_000)
    case = make_case(61, quant=quant, shared=1, combine=combine)
    assert 1 < plan.chunk_tokens(accepted(case, backend).problem) < 30
    wanted = check(case, backend)
    if combine:
        assert same_bits(case.run(backend, out=case.hidden), wanted)


@pytest.mark.parametrize("name", ["torch", "triton"])
def test_the_fused_routing_kernel_is_used_up_to_1024_experts(all_backends, name, monkeypatch):
    calls, torch_version = [], routing.route_with_torch
    monkeypatch.setenv("MOE_DISPATCH_BACKEND", name)
    monkeypatch.setattr(routing, "route_with_torch", lambda *given: calls.append(1) or torch_version(*given))
    moe_dispatch.route(normal(1, 1024), 3)
    assert len(calls) == (name == "torch")


@every_quant
def test_a_tiny_fp16_batch_keeps_an_intermediate_past_65504(backend, quant):
    if backend.startswith("cutlass") and backend != "cutlass_w4a8":
        pytest.skip("it keeps the intermediate in fp16, as the interface allows")
    case = make_case(1, dtype=torch.float16, quant=quant)
    case.weights.w13.mul_(256), case.weights.w2.div_(256)
    check(case, backend)


@every_quant
@pytest.mark.parametrize("tokens", [1, 37])
def test_backends_agree_with_each_other(all_backends, tokens, quant):
    case = make_case(tokens, quant=quant, bias=True)
    names = [name for name in all_backends if name not in OLDER_BUILDS]
    decisions = [decision for name in names if (decision := case.explain(name)).backend]
    assert {decision.backend for decision in decisions} >= {"torch", "triton"}
    for first, second in itertools.combinations(decisions, 2):
        (exact, allowed, _), (other_exact, other_allowed, _) = expected(case, first), expected(case, second)
        # Backends that quantize activations differently are apart by what their references are.
        assert_within(
            case.run(first.backend) - exact, case.run(second.backend) - other_exact, allowed.maximum(other_allowed)
        )


@each_quant
def test_the_comparison_catches_small_faults(all_backends, quant):
    case = make_case(16, quant=quant)
    wanted, *bounds = expected(case, case.explain("torch"))
    one_row_off = wanted.clone()
    one_row_off[7] *= 1.06 if quant else 1.02
    unquantized_activations = case.but(quant=None, weights=case.weights.quantize(quant or "fp8").dequantize()).run(
        "torch"
    )
    for faulty in (one_row_off, unquantized_activations):
        with pytest.raises(AssertionError, match="too far"):
            assert_within(faulty, wanted, *bounds)
