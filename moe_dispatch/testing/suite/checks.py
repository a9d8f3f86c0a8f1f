"""Gives the tests their formats, cases that fit a backend, and their assertions."""

import math

import pytest
import torch

from moe_dispatch import Activation, route
from moe_dispatch.base.devices import target_of
from moe_dispatch.quant.schemes import SCHEMES
from moe_dispatch.runtime import registry
from moe_dispatch.runtime.arguments import output_shape
from moe_dispatch.testing.cases import DEVICE, make_case, normal
from moe_dispatch.testing.gradients import both_passes, distances, expected_gradients
from moe_dispatch.testing.oracle import expected, row_errors

ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_tanh": "gelu_tanh",
    "relu2": "relu2",
    "ungated silu": Activation("silu", gated=False),
    "gpt-oss": Activation(alpha=1.702, limit=0.7, up_offset=1.0),
    "clamp first": Activation(limit=0.5),
    "clamp last": Activation(limit=0.5, clamp_after=True),
    "soft cap": Activation(gate_cap=0.8, up_cap=25.0),
}
FEATURE_OF_OPTION = {  # Every other option has its feature's name.
    "shared": "shared_experts",
    "activation": "modified_activation",
    "routed_scaling_factor": "scaling_factor",
    "combine": "uncombined",
}


def quants(*always, others=pytest.mark.spare_format):
    """Runs a test in every format. The mark lets the project's own run leave some out."""
    marked = [pytest.param(name, marks=others) for name in SCHEMES if name not in always]
    return pytest.mark.parametrize("quant", [*always, *marked])


every_quant = quants(None, "fp8", others=pytest.mark.in_turn)
each_quant = quants(None, "fp8", "w4a8")
tiny_and_sorted = pytest.mark.parametrize("tokens", [1, 4])  # Kernels often have a GEMV and a GEMM path.


def must_accept(backend):
    """Returns whether it is a fault for this backend to decline a valid case."""
    return backend in ("torch", "triton", "triton-sm80")


def declared_by(backend):
    return registry.installed().backends[backend].capabilities


def _limits(backend, quant):
    """Returns the declarations that hold for this format on this device."""
    declared, keys = declared_by(backend), (target_of(DEVICE).architecture, SCHEMES[quant].weights if quant else None)
    return [declared, *(declared.narrower[key] for key in keys if key in declared.narrower)]


def declares(backend, feature, quant=None):
    return must_accept(backend) or all(feature in limit.features for limit in _limits(backend, quant))


def case_for(backend, tokens=4, *, quant=None, hidden=256, intermediate=128, extras=None, **options):
    """Calls `make_case`, but changes what the test is not about, so that a narrow backend gets to run it.

    Sizes are rounded up, the default dtype and activation are ones that it takes, and it gets the `extras` it declares.
    """
    limits = _limits(backend, quant)
    multiple = math.lcm(*(limit.size_multiple for limit in limits))
    sizes = {"hidden": hidden + -hidden % multiple, "intermediate": intermediate + -intermediate % multiple}

    def first_taken(field, *choices):
        return next((c for c in choices if all(c in getattr(limit, field) for limit in limits)), choices[0])

    defaults = {
        "dtype": first_taken("dtypes", torch.bfloat16, torch.float16, torch.float32),
        "activation": first_taken("activations", "silu", "gelu_tanh", "gelu"),
    }
    taken = {key: x for key, x in (extras or {}).items() if declares(backend, FEATURE_OF_OPTION.get(key, key), quant)}
    return make_case(tokens, quant=quant, **sizes, **defaults | taken | options)


def routed_by(case, logits, **options):
    scores, ids = route(logits, 2, **options)
    return case.but(scores=scores, ids=ids)


def map_bytes(weights, change):
    """Applies `change` to each tensor. torch does little with some one-byte floats, so it gets those as integers."""
    return weights.map_tensors(lambda _, t: change(t.view(torch.uint8) if t.itemsize == 1 else t).view(t.dtype))


def accepted(case, backend):
    """Returns the backend's decision, or skips if it declines a case that it may."""
    decision = case.explain(backend)
    if decision.backend is None:
        assert not must_accept(backend), decision
        pytest.skip(decision.rejected[backend])
    return decision


def assert_within(got, wanted, max_distance, max_bias=None):
    assert got.shape == wanted.shape
    error, allowed = row_errors(got, wanted, max_distance, max_distance if max_bias is None else max_bias)
    wrong = ~(error <= allowed)
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {wrong.numel()} rows are too far from the reference, in distance or bias; first at "
        f"{wrong.nonzero()[0].tolist()}: {error[wrong][0]:.3g} where {allowed[wrong][0]:.3g} is allowed"
    )


def check_accepted(case, backend):
    """Checks a case that this backend has no excuse to decline."""
    assert case.explain(backend).backend == backend, case.explain(backend)
    return check(case, backend)


def check(case, backend):
    """Runs the case, asserts that it matches the reference, and returns the result."""
    decision = accepted(case, backend)
    got = case.run(backend)
    assert got.dtype == case.hidden.dtype
    assert_within(got, *expected(case, decision))
    return got


def gradient_for(case):
    """Returns a random gradient of the case's result."""
    shape = output_shape(case.hidden, case.ids, case.weights.shared, case.options.get("combine", True))
    return normal(*shape).to(case.hidden.dtype)


def assert_gradients(found, expected):
    for name, gradient in found.items():
        wanted, allowed = expected[name]
        assert gradient.shape == wanted.shape
        error = distances(name, gradient.cpu().double() - wanted)
        wrong = ~(error <= allowed)
        assert not wrong.any(), (
            f"the gradient of {name} is too far from float64's in {int(wrong.sum())} of {wrong.numel()} places; "
            f"first at {wrong.nonzero()[0].tolist()}: {error[wrong][0]:.3g} where {allowed[wrong][0]:.3g} is allowed"
        )


def check_gradients(case, backend, names=None, d_out=None):
    """Runs both passes, checks the result and the gradients of these names, or all, and returns those gradients."""
    decision, d_out = accepted(case, backend), gradient_for(case) if d_out is None else d_out
    out, found = both_passes(case, backend, d_out, names)
    assert_within(out, *expected(case, decision))  # No gradient shows a fault in the down projection.
    assert_gradients(found, expected_gradients(case, decision, d_out))
    return found
