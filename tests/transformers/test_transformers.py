"""`experts_implementation="moe_dispatch"`, on tiny random models."""

import copy
import weakref

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.nn.utils import parametrize
from transformers import AutoModelForCausalLM

import moe_dispatch.transformers  # noqa: F401
from moe_dispatch import Activation
from moe_dispatch.backend import Target
from moe_dispatch.base.log import warn_once
from moe_dispatch.runtime import dispatch, registry
from moe_dispatch.testing.cases import make_topk, normal
from moe_dispatch.testing.suite.checks import ACTIVATIONS
from moe_dispatch.transformers.probing import recognize
from moe_dispatch_backends.reference import TorchBackend
from tests.support.backends import DEVICE
from tests.support.models import FAMILIES, count_calls, experts_of, first_block, tiny_model

pytestmark = pytest.mark.usefixtures("no_grad")


def assert_close(got, wanted):
    """fp32 sums in another order, through at most two layers."""
    assert (got - wanted).abs().max() <= 2.0**-16 * wanted.abs().max()


def both_ways(model, call):
    for implementation in ("moe_dispatch", "eager"):
        model.set_experts_implementation(implementation)
        yield call()


GPT_OSS = Activation(alpha=1.702, limit=7.0, up_offset=1.0)
FORMS = {  # of the first layer; the others' is plain silu
    "gpt_oss": GPT_OSS,
    "openai_privacy_filter": GPT_OSS,
    "minimax_m3_vl_text": GPT_OSS,
    "gemma4_text": Activation("gelu_tanh"),
    "deepseek_v4": Activation(limit=10.0),
    "bailing_hybrid": Activation(limit=4.0, clamp_after=True),
    "inkling2_text": Activation(gate_cap=4.0, up_cap=25.0),
    "nemotron_h": Activation("relu2"),
    "ergo": Activation("relu2"),
}
ON_TRITON = FAMILIES if DEVICE.type == "cuda" else ("mixtral", "gpt_oss", "deepseek_v3", "ergo")


@pytest.mark.parametrize(
    ("family", "name"), [*((family, "torch") for family in FAMILIES), *((family, "triton") for family in ON_TRITON)]
)
def test_logits_match_eager(family, name, all_backends, monkeypatch):
    monkeypatch.setenv("MOE_DISPATCH_BACKEND", name)
    calls = count_calls(monkeypatch, registry.installed().backends[name])
    model, tokens = tiny_model(family), torch.randint(3, 96, (2, 7), device=DEVICE)
    assert_close(*both_ways(model, lambda: model(tokens, use_cache=False)[0]))
    assert len(calls) == 2 and calls[0].problem.activation == FORMS.get(family, Activation())


@pytest.mark.parametrize("family", FAMILIES)
def test_experts_match_eager_past_their_clamps_and_skip_sentinels(family, monkeypatch):
    """A rank with two of the experts, which is fewer than k. Slots of the others come as id 2."""
    monkeypatch.setenv("MOE_DISPATCH_CHECK", "1")
    model, (scores, ids) = tiny_model(family), make_topk(24, 8, 5)
    experts = experts_of(model)[0]
    hidden = 4 * normal(24, experts.down_proj.shape[2 if experts.is_transposed else 1])
    wanted = experts(hidden, ids.long(), scores.where(ids < 2, 0))
    for tensor in experts.parameters():
        if tensor.dim() > 1:
            tensor.data = tensor[:2]
    model.set_experts_implementation("moe_dispatch")
    assert_close(experts(hidden, ids.long().clamp(max=2), scores.where(ids < 2, torch.nan)), wanted)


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


def test_a_slower_backend_warns_once(all_backends, monkeypatch, caplog):
    monkeypatch.setattr(dispatch, "target_of", lambda device: Target(architecture="sm90"))
    warn_once.cache_clear()
    model = tiny_model("mixtral", hidden_act="mish")
    model.set_experts_implementation("moe_dispatch")
    for tokens in (1, 7):
        model(torch.randint(3, 96, (1, tokens), device=DEVICE))
    assert len(caplog.records) == 1 and "slow torch backend" in caplog.text


def test_the_backend_gets_the_present_weights_and_no_copy(install, monkeypatch):
    install(backend := TorchBackend())
    prepared = []
    monkeypatch.setattr(backend, "prepare", lambda weights: prepared.append(weights.w2.data_ptr()) or weights)
    model, hidden = tiny_model("gpt_oss"), normal(1, 5, 64)
    block = first_block(model)
    changes = [
        lambda: None,
        lambda: block.experts.down_proj.mul_(2),
        lambda: setattr(block.experts, "down_proj", torch.nn.Parameter(-block.experts.down_proj)),
        lambda: setattr(block.experts.down_proj_bias, "data", normal(8, 64)),
        lambda: block.load_state_dict(first_block(tiny_model("gpt_oss")).state_dict(), assign=True),
    ]
    for change in changes:
        change()
        for _ in range(2):
            assert_close(*both_ways(model, lambda: block(hidden)[0]))
        assert set(prepared) == {block.experts.down_proj.data_ptr()}
        prepared.clear()


def test_weights_computed_on_each_access_are_followed():
    """As PEFT's LoRA does to experts."""
    model, hidden = tiny_model("mixtral"), normal(1, 5, 64)
    block = first_block(model)
    next(both_ways(model, lambda: block(hidden)))
    parametrize.register_parametrization(block.experts, "down_proj", shift := torch.nn.Softshrink())
    for shift.lambd in (0.01, 0.1):
        assert_close(*both_ways(model, lambda: block(hidden)))


@pytest.mark.parametrize("let_go", ["cast", "offload", "drop"])
def test_nothing_holds_memory_that_the_model_lets_go(let_go):
    model = tiny_model("gpt_oss")
    model.set_experts_implementation("moe_dispatch")
    first_block(model)(normal(1, 5, 64))
    storage = weakref.ref(first_block(model).experts.down_proj.untyped_storage())
    if let_go == "cast":
        model.bfloat16()
    elif let_go == "offload":
        first_block(model).experts.down_proj = torch.nn.Parameter(torch.empty(8, 48, 64, device="meta"))
    else:
        del model
    assert storage() is None


def test_a_copy_of_a_model_that_has_run_is_its_own():
    model, hidden = tiny_model("mixtral"), normal(1, 5, 64)
    model.set_experts_implementation("moe_dispatch")
    before, twin = first_block(model)(hidden), copy.deepcopy(model)
    first_block(model).experts.down_proj.data.zero_()
    assert torch.equal(first_block(twin)(hidden), before)


def test_backward_works_after_calls_without_grad():
    model, (scores, ids) = tiny_model("mixtral"), make_topk(5, 8, 2)
    model.set_experts_implementation("moe_dispatch")
    experts_of(model)[0](normal(5, 64), ids, scores)
    with torch.enable_grad():
        experts_of(model)[0](normal(5, 64), ids, scores).sum().backward()
    assert experts_of(model)[0].down_proj.grad.any()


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
