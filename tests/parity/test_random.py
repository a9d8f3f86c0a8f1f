"""Seeded random layers with random options."""

import pytest
import torch
from hypothesis import assume, given, seed, settings
from hypothesis import strategies as st

from moe_dispatch.schemes import SCHEMES
from tests.parity.test_options import ACTIVATIONS
from tests.support.backends import DEVICE, UNDER_TEST, must_accept
from tests.support.cases import make_case
from tests.support.oracle import check


@st.composite
def cases(draw, declared):
    """Sizes and formats follow the declaration, so that a narrow backend gets cases too."""

    def size(*choices):
        return -(-draw(st.sampled_from(choices)) // declared.size_multiple) * declared.size_multiple

    formats = {None: None} | {name: scheme.weights for name, scheme in SCHEMES.items()}
    quants = [name for name, format in formats.items() if declared.formats is None or format in declared.formats]
    torch.manual_seed(draw(st.integers(0, 2**16)))
    experts = draw(st.integers(1, 12))
    activation = draw(st.sampled_from(["silu", *ACTIVATIONS.values()]))
    gated = activation != "relu2" and getattr(activation, "gated", True)
    case = make_case(
        draw(st.integers(1, 70)),
        hidden=size(32, 72, 128, 200, 384),
        intermediate=size(32, 40, 128, 136, 256),
        experts=experts,
        k=draw(st.integers(1, min(experts, 5))),
        dtype=draw(st.sampled_from(declared.dtypes)),
        quant=draw(st.sampled_from(quants)),
        activation=activation,
        bias=draw(st.booleans()),
        shared=draw(st.integers(0, 2)),
        interleaved=gated and draw(st.booleans()),
        routed_scaling_factor=draw(st.sampled_from([1.0, 0.5, 2.827])),
        weight_on_input=draw(st.booleans()),
        combine=draw(st.booleans()),
    )
    if draw(st.booleans()):
        case.options["expert_map"] = (torch.randperm(experts + 2, device=DEVICE) - 2).clamp(min=-1)
    # Repeats, and ids one past each end.
    return case.routed(torch.randint_like(case.ids, -1, experts + 3)) if draw(st.booleans()) else case


@pytest.mark.parametrize("batch", range(4))  # so that they can run in parallel
def test_random_layers(backend, batch):
    @seed(batch)
    @settings(max_examples=6)
    @given(cases(UNDER_TEST[backend].capabilities))
    def matches_the_reference(case):
        decision = case.explain(backend)
        assume(decision.backend or must_accept(backend))
        check(case, backend)

    matches_the_reference()
