"""Tests `route`, as each backend runs it, against its definition in plain Python."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import moe_dispatch
from moe_dispatch.api import routing
from moe_dispatch.backend.problem import RouterSettings
from moe_dispatch.testing.cases import DEVICE, normal, same_bits
from moe_dispatch.testing.suite.checks import declared_by, must_accept

RULES = {
    "mixtral": (8, 2, {}),
    "olmoe": (64, 8, {"renormalize": False}),
    "deepseek-v2": (160, 6, {"groups": 8, "top_groups": 3, "renormalize": False, "routed_scaling_factor": 16}),
    "deepseek-v3": (256, 8, {"scoring": "sigmoid", "bias": True, "groups": 8, "top_groups": 4}),
    "deepseek-v4": (384, 6, {"scoring": "sqrtsoftplus", "bias": True, "routed_scaling_factor": 2.5}),
    "nemotron": (512, 22, {"scoring": "sigmoid", "bias": True, "groups": 1, "top_groups": 1}),
    "soft cap": (896, 16, {"softcap": 3.0}),
    "odd groups": (15, 6, {"scoring": "sigmoid", "bias": True, "groups": 5, "top_groups": 2}),
    "groups of one": (3, 1, {"bias": True, "groups": 3, "top_groups": 2}),
    "one expert": (1, 1, {}),
    "most fused": (1024, 3, {}),
    "past fused": (1025, 3, {}),
}


@pytest.fixture
def route(backend, monkeypatch):
    """Gives `moe_dispatch.route` on this backend, and skips where the core's version would take its place."""
    declared = declared_by(backend)
    if not declared.scorings and not must_accept(backend):
        pytest.skip("has no route")
    monkeypatch.setenv("MOE_DISPATCH_BACKEND", backend)

    def if_declared(logits, k, scoring="softmax", **options):
        if not must_accept(backend):
            if scoring not in declared.scorings:
                pytest.skip(f"does not route by {scoring}")
            if logits.shape[-1] > declared.most_routed_experts:
                pytest.skip(f"routes among at most {declared.most_routed_experts} experts")
        return moe_dispatch.route(logits, k, scoring=scoring, **options)

    return if_declared


def by_definition(row, bias, rule):
    row = [rule.softcap * math.tanh(x / rule.softcap) for x in row] if rule.softcap else row
    total = sum(map(math.exp, row))
    score = {
        "softmax": lambda x: math.exp(x) / total,
        "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
        "sqrtsoftplus": lambda x: math.sqrt(math.log1p(math.exp(x))),
    }[rule.scoring]
    scores = [score(x) for x in row]
    merit = scores if bias is None else [s + b for s, b in zip(scores, bias.tolist(), strict=True)]
    size, counted = len(row) // (rule.groups or 1), 1 if bias is None else 2
    group_merit = [sum(sorted(merit[first : first + size])[-counted:]) for first in range(0, len(row), size)]
    kept = sorted(range(len(group_merit)), key=lambda g: -group_merit[g])[: rule.top_groups]
    ids = sorted((e for e in range(len(row)) if e // size in kept), key=lambda e: -merit[e])[: rule.k]
    divisor = sum(scores[e] for e in ids) if rule.renormalize else 1
    return [scores[e] / divisor * rule.routed_scaling_factor for e in ids], ids


def assert_as_defined(route, logits, k, bias=None, **options):
    got, rule = route(logits, k, bias=bias, **options), RouterSettings(k=k, **options)
    weights, ids = zip(*(by_definition(row, bias, rule) for row in logits.tolist()), strict=True)
    assert (got.weights.dtype, got.ids.dtype) == (torch.float32, torch.int32)
    assert got.ids.tolist() == list(ids)
    # exp(x) is as uncertain as x is: 2**-24 times logits of up to 40, in the score and in its divisor.
    torch.testing.assert_close(got.weights.cpu(), torch.tensor(weights), rtol=100 * 2.0**-24, atol=0)


def with_bias(options, experts):
    return options | {"bias": normal(experts) / 4 - 1} if options.get("bias") else options


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("experts", "k", "options"), RULES.values(), ids=RULES)
def test_rules(route, experts, k, options, dtype):
    assert_as_defined(route, (2 * normal(7, experts)).to(dtype), k, **with_bias(options, experts))


@settings(max_examples=15)
@given(st.data())
def test_random_rules(backend, route, data):
    torch.manual_seed(data.draw(st.integers(0, 2**16)))
    groups, size = data.draw(st.integers(1, 7)), data.draw(st.integers(1, 20))
    top_groups = data.draw(st.integers(1, groups))
    options = {
        "groups": groups,
        "top_groups": top_groups,
        "scoring": data.draw(st.sampled_from(sorted(declared_by(backend).scorings or routing.SCORINGS))),
        "renormalize": data.draw(st.booleans()),
        "bias": normal(groups * size) if data.draw(st.booleans()) else None,
        "softcap": data.draw(st.sampled_from([None, 30.0])),
    }
    assert_as_defined(route, normal(5, groups * size), data.draw(st.integers(1, min(top_groups * size, 9))), **options)


@pytest.mark.parametrize("scoring", routing.SCORINGS)
def test_scores_that_saturate(route, scoring):
    logits = torch.tensor([[20.0, 30.0, 25.0, -5.0], [-40.0, -20.0, -30.0, -25.0]], device=DEVICE)
    assert_as_defined(route, logits, 3, scoring=scoring)


@pytest.mark.parametrize("options", [{}, {"groups": 4, "top_groups": 2}], ids=str)
def test_ties_go_to_the_lower_id(route, options):
    logits = torch.tensor([[0.0] * 8, [-0.0, 0.0] * 4, [-torch.inf] * 7 + [1]], device=DEVICE)
    assert route(logits, 3, **options).ids.tolist() == [[0, 1, 2], [0, 1, 2], [7, 0, 1]]


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("rule", ["mixtral", "deepseek-v3", "odd groups"])
def test_a_bad_row_gets_distinct_valid_ids_and_spoils_no_other(route, rule, poison):
    experts, k, options = RULES[rule]
    logits, options = normal(4, experts), with_bias(options, experts)
    clean = route(logits, k, **options)
    logits[1], logits[2, 3] = poison, poison
    weights, ids = route(logits, k, **options)
    assert all(len(set(row)) == k and set(row) <= set(range(experts)) for row in ids.tolist())
    assert same_bits(weights[::3], clean.weights[::3]) and same_bits(ids[::3], clean.ids[::3])
    if math.isnan(poison):
        assert weights[1:3].isnan().any(1).all()


def test_shapes_and_strides(route):
    logits = normal(16, 2, 3).permute(2, 1, 0)[..., ::2]
    flat = route(logits.reshape(6, 8).contiguous(), 2)
    assert all(same_bits(got, wanted.view(3, 2, 2)) for got, wanted in zip(route(logits, 2), flat, strict=True))
    assert route(logits[0, 0], 2).ids.shape == (2,)
    assert route(logits[:0], 2).ids.shape == (0, 2, 2)
