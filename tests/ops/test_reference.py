"""The reference itself, against transformers and against the layer written out in float64."""

import pytest
import torch
from torch.nn import functional

import moe_dispatch
from moe_dispatch import Activation, ExpertWeights, InvalidInputError, route
from moe_dispatch.testing.cases import make_case, normal, same_bits
from moe_dispatch.testing.suite.checks import assert_within
from tests.support.backends import DEVICE
from tests.support.models import first_block, tiny_model

ROUTING = {
    "mixtral": {},
    "qwen3_moe": {"renormalize": False},
    "gpt_oss": {},
    "deepseek_v3": {"scoring": "sigmoid", "groups": 4, "top_groups": 2, "routed_scaling_factor": 2.5},
}


@pytest.fixture(autouse=True)
def torch_backend(monkeypatch):
    monkeypatch.setenv("MOE_DISPATCH_BACKEND", "torch")
    with torch.no_grad():
        yield


def assert_fp32_close(got, wanted):
    assert_within(got, wanted, 64 * 2.0**-24 * wanted.norm(dim=-1))  # a random walk over a few hundred terms, twice


@pytest.mark.parametrize("family", ROUTING)
def test_routers_of_transformers(family):
    block = first_block(tiny_model(family))
    router = block.router if family == "gpt_oss" else block.gate
    logits, weights, ids = router(normal(200, 64))
    ours = route(logits, 3, bias=getattr(router, "e_score_correction_bias", None), **ROUTING[family])
    assert torch.equal(ours.ids.sort().values.long(), ids.sort().values)
    assert_fp32_close(ours.weights.gather(1, ours.ids.argsort()), weights.gather(1, ids.argsort()))


@pytest.mark.parametrize("family", ROUTING)
def test_experts_of_transformers(family):
    experts, hidden, topk = first_block(tiny_model(family)).experts, normal(50, 64), route(normal(50, 8), 3)
    weights = (experts.gate_up_proj, experts.down_proj)
    if family == "gpt_oss":
        weights = ExpertWeights(
            *(matrices.mT for matrices in weights),
            activation=Activation(alpha=1.702, limit=7.0, up_offset=1.0),
            bias13=experts.gate_up_proj_bias,
            bias2=experts.down_proj_bias,
            interleaved=True,
        )
    assert_fp32_close(moe_dispatch.run(hidden, weights, topk), experts(hidden, topk.ids.long(), topk.weights))


def test_deepseeks_whole_block_with_its_shared_expert():
    block, hidden = first_block(tiny_model("deepseek_v3")), normal(1, 50, 64)
    shared, experts = block.shared_experts, block.experts
    w13 = torch.cat([experts.gate_up_proj, torch.cat([shared.gate_proj.weight, shared.up_proj.weight])[None]])
    weights = ExpertWeights(w13, torch.cat([experts.down_proj, shared.down_proj.weight[None]]), shared=1)
    options = ROUTING["deepseek_v3"] | {"routed_scaling_factor": 1.0, "bias": block.gate.e_score_correction_bias}
    topk = route(hidden @ block.gate.weight.T, 3, **options)
    assert_fp32_close(moe_dispatch.run(hidden, weights, topk, routed_scaling_factor=2.5), block(hidden))


FORMS = {
    Activation(): lambda g, u: functional.silu(g) * u,
    Activation("gelu"): lambda g, u: g * (1 + torch.erf(g / 2**0.5)) / 2 * u,
    Activation("gelu_tanh"): lambda g, u: functional.gelu(g, approximate="tanh") * u,
    Activation("relu2", gated=True): lambda g, u: g.clamp(min=0) ** 2 * u,
    Activation(limit=0.5): lambda g, u: functional.silu(g.clamp(max=0.5)) * u.clamp(-0.5, 0.5),
    Activation(limit=0.5, clamp_after=True): lambda g, u: functional.silu(g).clamp(max=0.5) * u.clamp(-0.5, 0.5),
    Activation(gate_cap=0.8, up_cap=2.0): lambda g, u: 0.8 * (g / 0.8).tanh() * g.sigmoid() * 2 * (u / 2).tanh(),
}


@pytest.mark.parametrize("on_input", [False, True])
@pytest.mark.parametrize("form", FORMS, ids=range(len(FORMS)))
def test_slot_by_slot_in_float64(form, on_input):
    places = [2, -1, 0, 3, 1]
    options = {"routed_scaling_factor": 2.5, "weight_on_input": on_input, "expert_map": torch.tensor(places).to(DEVICE)}
    case = make_case(3, dtype=torch.float32, activation=form, bias=True, shared=1, **options)
    case, stored = case.routed([[0, 1], [4, 4], [5, 3]]), case.weights

    def expert(index, x):
        gate, up = (stored.w13[index].double() @ x + stored.bias13[index]).chunk(2)
        return stored.w2[index].double() @ FORMS[form](gate, up) + stored.bias2[index]

    wanted = torch.stack([expert(4, x) for x in case.hidden.double()])
    for token, slot in ((0, 0), (1, 0), (1, 1), (2, 1)):
        index, x, weight = places[case.ids[token, slot]], case.hidden[token].double(), case.scores[token, slot]
        wanted[token] += 2.5 * (expert(index, x * weight) if on_input else expert(index, x) * weight)
    assert_fp32_close(case.run(), wanted)


def test_fp8_activations_are_rounded_per_token_and_128_columns():
    def rounded(x):
        groups = x.view(-1, 128)
        scales = groups.abs().amax(1, keepdim=True) / 448
        return ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten()

    case = make_case(3, intermediate=256, k=1, dtype=torch.float32, quant="fp8")
    stored, wanted = case.weights.quantize("fp8").dequantize(), []
    for x, index in zip(case.hidden, case.ids[:, 0], strict=True):
        gate, up = (stored.w13[index] @ rounded(x)).chunk(2)
        wanted.append(stored.w2[index] @ rounded(functional.silu(gate) * up))
    assert_fp32_close(case.run(), torch.stack(wanted))


def test_fp32_stays_ieee_under_autocast_and_tf32():
    case = make_case(64, dtype=torch.float32)
    wanted = case.run()
    with torch.autocast(DEVICE.type):
        assert same_bits(case.run(), wanted)
    torch.set_float32_matmul_precision("medium")
    try:
        assert_fp32_close(case.run(), wanted)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("interleaved", [False, True])
def test_callable_activations(interleaved):
    case = make_case(dtype=torch.float32, interleaved=interleaved)

    def with_activation(function):
        stored = case.weights
        return case.but(weights=ExpertWeights(stored.w13, stored.w2, activation=function, interleaved=interleaved))

    def gating(joined):
        gate, up = (joined[:, ::2], joined[:, 1::2]) if interleaved else joined.chunk(2, 1)
        return functional.silu(gate) * up

    assert_fp32_close(with_activation(gating).run(), case.run())
    assert_fp32_close(with_activation(torch.nn.SiLU()).run(), case.run())
    with pytest.raises(InvalidInputError, match=r"activation must turn \[\d, 256\] into \[\d, 128\]"):
        with_activation(torch.sum).run()
