"""`experts_implementation="moe_dispatch"`, on tiny random models."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from transformers import AutoModelForCausalLM
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS, FP8Experts

import moe_dispatch.transformers  # noqa: F401
from moe_dispatch import Activation, ExpertWeights, registry
from moe_dispatch.probing import recognize
from moe_dispatch.testing.cases import make_case, make_topk, normal, same_bits
from moe_dispatch.testing.suite.checks import ACTIVATIONS
from tests.support.backends import DEVICE
from tests.support.models import FAMILIES, count_calls, first_block, tiny_model

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def assert_close(got, wanted):
    """fp32 sums in another order, through at most two layers."""
    assert (got - wanted).abs().max() <= 2.0**-16 * wanted.abs().max()


def both_ways(model, call):
    for implementation in ("moe_dispatch", "eager"):
        model.set_experts_implementation(implementation)
        yield call()


@pytest.mark.parametrize("name", ["torch", "triton"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_eager(family, name, all_backends, monkeypatch):
    monkeypatch.setenv("MOE_DISPATCH_BACKEND", name)
    calls = count_calls(monkeypatch, registry.installed().backends[name])
    model, tokens = tiny_model(family), torch.randint(3, 96, (2, 7), device=DEVICE)
    assert_close(*both_ways(model, lambda: model(tokens).logits))
    assert len(calls) == 2 and calls[0].problem.activation is not None


def test_a_saved_model_loads_and_generates(tmp_path, monkeypatch):
    tiny_model("granitemoe").save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="moe_dispatch")
    calls = count_calls(monkeypatch, registry.installed().backends["torch"])
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False}
    ours = model.generate(torch.tensor([[5, 6, 7]]), **options)
    model.set_experts_implementation("eager")
    assert torch.equal(ours, model.generate(torch.tensor([[5, 6, 7]]), **options))
    assert [call.problem.tokens for call in calls] == [3, 3, 1, 1, 1, 1, 1, 1]


def test_follows_new_weights_and_dtypes():
    model, hidden = tiny_model("mixtral"), normal(1, 5, 64)
    block = first_block(model)
    before, _ = both_ways(model, lambda: block(hidden))
    block.experts.down_proj.data.mul_(2)
    assert_close(next(both_ways(model, lambda: block(hidden))), 2 * before)
    model.bfloat16()
    assert block(hidden.bfloat16()).dtype == torch.bfloat16


def test_an_unknown_activation_is_called(monkeypatch):
    model, hidden = tiny_model("mixtral", hidden_act="mish"), normal(1, 5, 64)
    calls = count_calls(monkeypatch, registry.installed().backends["torch"])
    assert_close(*both_ways(model, lambda: first_block(model)(hidden)))
    assert [call.problem.activation for call in calls] == [None]


def test_slots_held_by_another_rank_are_skipped(monkeypatch):
    monkeypatch.setenv("MOE_DISPATCH_CHECK", "1")
    model, hidden = tiny_model("mixtral"), normal(5, 64)
    experts, (scores, ids) = first_block(model).experts, make_topk(5, 8, 5)
    wanted = experts(hidden, ids.long(), scores.where(ids < 2, 0))
    experts.gate_up_proj.data, experts.down_proj.data = experts.gate_up_proj[:2], experts.down_proj[:2]
    model.set_experts_implementation("moe_dispatch")
    assert_close(experts(hidden, ids.long().clamp(max=2), scores), wanted)


def test_fp8_experts_run_packed():
    config = tiny_model("mixtral", hidden_size=256, intermediate_size=128).config
    case = make_case(experts=8)
    stored, module = case.weights.quantize("fp8"), FP8Experts(config, block_size=(128, 128)).to(DEVICE)
    module.has_gate, module.has_bias, module.is_transposed, module.is_concatenated = True, False, False, True
    for name, matrices in (("gate_up_proj", stored.w13), ("down_proj", stored.w2)):
        getattr(module, name).copy_(matrices.data)
        getattr(module, f"{name}_scale_inv").copy_(matrices.scales)
    out = ALL_FP8_EXPERTS_FUNCTIONS["moe_dispatch"](module, case.hidden, case.ids.long(), case.scores)
    assert same_bits(out, case.but(weights=ExpertWeights(stored.w13, stored.w2)).run())


def test_compiles_whole():
    model, hidden = tiny_model("gpt_oss"), normal(1, 5, 64)
    block = first_block(model)
    wanted = block(hidden)[0]
    model.set_experts_implementation("moe_dispatch")
    assert_close(torch.compile(block, fullgraph=True, backend="aot_eager")(hidden)[0], wanted)


def test_layers_share_a_graph_unless_their_activations_differ():
    model, hidden, counter = tiny_model("gpt_oss", num_hidden_layers=4), normal(1, 5, 64), CompileCounter()
    model.model.layers[3].mlp.experts.limit = 1.0
    torch.compiler.reset()
    counts = []
    for layer in model.model.layers:
        _, wanted = both_ways(model, lambda layer=layer: layer.mlp(hidden)[0])
        model.set_experts_implementation("moe_dispatch")
        assert_close(torch.compile(layer.mlp, fullgraph=True, backend=counter)(hidden)[0], wanted)
        counts.append(counter.frame_count)
    assert counts[0] == counts[2] < counts[3]


@pytest.mark.parametrize("form", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_each_form_is_recognized_by_its_values(form):
    form = Activation(form) if isinstance(form, str) else form

    def function(joined):
        return form.apply(*joined.chunk(2, -1)) if form.gated else form.apply(None, joined)

    assert recognize(function, {0.5, 0.7, 0.8, 1.702, 25.0}, 48, form.gated, False) == form


def test_a_clamp_that_is_no_attribute_is_not_mistaken_for_none():
    assert recognize(lambda joined: Activation(limit=500.0).apply(*joined.chunk(2, -1)), {7.0}, 48, True, False) is None
