"""Tests seeded random layers with random options."""

import pytest
import torch
from hypothesis import assume, given, seed, settings
from hypothesis import strategies as st

from moe_dispatch import Activation
from moe_dispatch.quant.schemes import SCHEMES
from moe_dispatch.testing.cases import DEVICE
from moe_dispatch.testing.suite.checks import ACTIVATIONS, case_for, check, declared_by, declares, must_accept


def activations_of(declared):
    forms = [Activation(form) if isinstance(form, str) else form for form in ("silu", *ACTIVATIONS.values())]
    return [
        form
        for form in forms
        if form.name in declared.activations
        and (form.gated or "ungated" in declared.features)
        and (not form.is_modified or "modified_activation" in declared.features)
    ]


def quants_of(declared):
    formats = {None: None} | {name: scheme.weights for name, scheme in SCHEMES.items()}
    return [name for name, format in formats.items() if declared.formats is None or format in declared.formats]


@st.composite
def cases(draw, backend):
    """Draws cases within the declaration, so that a narrow backend gets some too."""
    declared = declared_by(backend)
    torch.manual_seed(draw(st.integers(0, 2**16)))
    experts, activation = draw(st.integers(1, 12)), draw(st.sampled_from(activations_of(declared)))
    case = case_for(
        backend,
        draw(st.integers(1, 70)),
        hidden=draw(st.sampled_from([32, 72, 128, 200, 384])),
        intermediate=draw(st.sampled_from([32, 40, 128, 136, 256])),
        experts=experts,
        k=draw(st.integers(1, min(experts, 5))),
        dtype=draw(st.sampled_from(sorted(declared.dtypes, key=str))),
        quant=draw(st.sampled_from(quants_of(declared))),
        activation=activation,
        extras={
            "bias": draw(st.booleans()),
            "shared": draw(st.integers(0, 2)),
            "interleaved": activation.gated and draw(st.booleans()),
            "routed_scaling_factor": draw(st.sampled_from([1.0, 0.5, 2.827])),
            "weight_on_input": draw(st.booleans()),
            "combine": draw(st.booleans()),
        },
    )
    if draw(st.booleans()) and declares(backend, "expert_map", case.quant):
        case.options["expert_map"] = (torch.randperm(experts + 2, device=DEVICE) - 2).clamp(min=-1)
    # These ids repeat, and run past each end.
    return case.routed(torch.randint_like(case.ids, -1, experts + 3)) if draw(st.booleans()) else case


@pytest.mark.parametrize("batch", range(4))  # Batches can run in parallel.
def test_random_layers(backend, batch):
    declared = declared_by(backend)
    plain = (case_for(backend, quant=q, activation=a) for q in quants_of(declared) for a in activations_of(declared))
    if not any(case.explain(backend).backend for case in plain):
        assert not must_accept(backend)
        pytest.skip("takes no layer of the kinds that are drawn")

    @seed(batch)
    @settings(max_examples=6)
    @given(cases(backend))
    def matches_the_reference(case):
        assume(case.explain(backend).backend or must_accept(backend))
        check(case, backend)

    matches_the_reference()
