"""`moe_dispatch.testing.compare`, and the tolerance behind it."""

import math
import subprocess
import sys

import pytest
import torch

from moe_dispatch import ExpertWeights, InvalidInputError, UnsupportedError
from moe_dispatch.ops import reference
from moe_dispatch.quant.schemes import SCHEMES
from moe_dispatch.testing import compare, make_case
from moe_dispatch.testing.oracle import FP8_SUM_ROUNDOFF, expected
from moe_dispatch_backends.reference import TorchBackend


class Spoilt(TorchBackend):
    name = "spoilt"

    def __init__(self, spoil):
        self.spoil = spoil

    def run(self, prepared, call):
        super().run(prepared, call)
        self.spoil(call.out)


def compared(case, backend):
    return compare(case.hidden, case.weights, case.topk, case.quant, backend=backend, **case.options)


@pytest.mark.parametrize("quant", [None, "fp8", "fp4"])
@pytest.mark.parametrize("combine", [True, False])
def test_a_right_backend_matches(quant, combine):
    case = make_case(6, quant=quant, shared=1, combine=combine, routed_scaling_factor=2.5)
    case.ids[0] = -1
    shaped = case.but(**{name: getattr(case, name).view(2, 3, -1) for name in ("hidden", "scores", "ids")})
    found = compared(shaped, "torch")
    assert found.matches and (found.backend, found.rows) == ("torch", 6 if combine else 18)
    assert 0 < found.error <= 2.0**-8 < found.tolerance < 0.06  # it rounds once to bf16


@pytest.mark.parametrize("factor", [0.97, 1.03])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("quant", [None, *SCHEMES])
def test_a_bias_of_three_percent_is_a_mismatch(install, quant, dtype, factor):
    install(Spoilt(lambda out: out.mul_(factor)))
    found = compared(make_case(16, experts=8, k=8, dtype=dtype, quant=quant), "spoilt")
    assert not found.matches and found.error > found.tolerance


@pytest.mark.parametrize("cancels", [False, True])
@pytest.mark.parametrize("size", [32, 256])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_hoppers_truncation_is_within_the_bound_on_bias(monkeypatch, dtype, size, cancels):
    case = make_case(200, hidden=size, intermediate=size, experts=2, dtype=dtype, quant="fp8")
    if cancels:
        for matrices in (case.weights.w13, case.weights.w2):
            matrices[1] = matrices[0] * (1 + 0.02 * torch.randn_like(matrices[0]))
        case.scores[:, 0], case.scores[:, 1] = 1, -1
    result, _, max_bias = expected(case, case.explain("torch"))
    exact = reference._project
    monkeypatch.setattr(reference, "_project", lambda *given: exact(*given) * (1 - FP8_SUM_ROUNDOFF))
    bias = ((case.run("torch") - result) * torch.nn.functional.normalize(result)).sum(-1).abs()
    assert 0.05 < (bias / max_bias).max() < 0.75


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float16, 2**-20), (torch.bfloat16, 2**-100), (torch.float32, 0)])
def test_results_that_underflow_have_no_bias(dtype, scale):
    case = make_case(16, experts=8, k=8, dtype=dtype, routed_scaling_factor=scale)
    assert compared(case, "torch").matches


def test_the_weights_own_expert_map_counts():
    case = make_case()
    held = torch.tensor([3, -1, 0, 1], device=case.hidden.device)
    assert compared(
        case.but(weights=ExpertWeights(case.weights.w13, case.weights.w2, expert_map=held)), "torch"
    ).matches


def test_the_worst_row_is_reported(install):
    install(Spoilt(lambda out: out[2].mul_(1.001)))
    found = compared(make_case(dtype=torch.float32), "spoilt")
    assert not found.matches and found.wrong_rows == 1
    assert found.error == pytest.approx(0.001, rel=0.01) and found.tolerance < 2e-5


def test_rows_that_are_not_written_or_not_zero_are_wrong(install, monkeypatch):
    install(spoilt := Spoilt(lambda out: out[0].fill_(1e-20)))
    case = make_case()
    case.ids[0] = -1
    found = compared(case, "spoilt")
    assert found.wrong_rows == 1 and found.error > found.tolerance == 0
    monkeypatch.setattr(spoilt, "run", lambda prepared, call: None)
    found = compared(make_case(), "spoilt")
    assert found.wrong_rows == 4 and math.isnan(found.error)


def test_what_cannot_be_compared_raises():
    with pytest.raises(UnsupportedError, match="cutlass_fp8"):
        compared(make_case(), "cutlass_fp8")
    with pytest.raises(InvalidInputError, match="at least one token"):
        compared(make_case(0), "torch")
    with pytest.raises(InvalidInputError, match="k must be at most the 4 experts, got 5"):
        make_case(k=5)


def test_comparing_needs_no_pytest():
    program = """
import sys
sys.modules["pytest"] = sys.modules["hypothesis"] = None
from moe_dispatch.testing import compare, make_case
case = make_case()
print(compare(case.hidden, case.weights, case.topk, backend="torch").matches)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "True\n", result.stderr
