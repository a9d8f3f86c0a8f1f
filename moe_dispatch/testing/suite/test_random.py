"""Tests seeded random layers with random options."""

import pytest
import torch
from hypothesis import assume, given, seed, settings
from hypothesis import strategies as st

from moe_dispatch import Activation
from moe_dispatch.quant.schemes import SCHEMES
from moe_dispatch.testing.cases import DEVICE
from moe_dispatch.testing.suite.checks import ACTIVATIONS, case_for, check, declared_by, declares, must_accept

FORMS = [Activation(form) if isinstance(form, str) else form for form in ("silu", *ACTIVATIONS.values())]
KINDS = [{"quant": quant, "activation": form} for quant in (None, *SCHEMES) for form in FORMS]


@st.composite
def cases(draw, backend, kinds):
    """Draws cases within the declaration, so that a narrow backend gets some too."""
    torch.manual_seed(draw(st.integers(0, 2**16)))
    experts, kind = draw(st.integers(1, 12)), draw(st.sampled_from(kinds))
    case = case_for(
        backend,
        draw(st.integers(1, 70)),
        hidden=draw(st.sampled_from([32, 72, 128, 200, 384])),
        intermediate=draw(st.sampled_from([32, 40, 128, 136, 256])),
        experts=experts,
        k=draw(st.integers(1, min(experts, 5))),
        dtype=draw(st.sampled_from(sorted(declared_by(backend).dtypes, key=str))),
        **kind,
        extras={
            "bias": draw(st.booleans()),
            "shared": draw(st.integers(0, 2)),
            "interleaved": kind["activation"].gated and draw(st.booleans()),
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
    kinds = [kind for kind in KINDS if must_accept(backend) or case_for(backend, **kind).explain(backend).backend]
    if not kinds:
        pytest.skip("takes no layer of the kinds that are drawn")

    @seed(batch)
    @settings(max_examples=6)
    @given(cases(backend, kinds))
    def matches_the_reference(case):
        assume(case.explain(backend).backend or must_accept(backend))
        check(case, backend)

    matches_the_reference()
