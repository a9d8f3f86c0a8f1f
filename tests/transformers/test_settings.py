"""A change to anything that a module's activation reads takes effect on the next call."""

import copy
import pickle
from types import MethodType

import pytest
import torch

from moe_dispatch import Activation
from moe_dispatch.testing.cases import make_topk, normal
from moe_dispatch.transformers import activation, quantize_experts
from tests.support.models import experts_of, tiny_model

pytestmark = pytest.mark.usefixtures("no_grad")


def clamped_by_config(self, joined):
    gate, up = joined.chunk(2, -1)
    limit = getattr(self.config, "clamp", 9.0)
    return self.act_fn(gate.clamp(max=limit)) * up.clamp(-limit, limit)


def clamped_by_list(self, joined):
    gate, up = joined.chunk(2, -1)
    return self.act_fn(gate.clamp(max=self.limits[1])) * up.clamp(-self.limits[1], self.limits[1])


def new_limit(experts, patch):
    for experts.limit in (1.0, 2.0, 3.0):  # torch.compile makes a number symbolic once it has changed
        yield


def new_alpha(experts, patch):
    experts.alpha = 0.5
    yield


def new_function(experts, patch):
    for experts.act_fn in (torch.nn.GELU(), torch.nn.GELU("tanh")):
        yield
    experts.act_fn.approximate = "none"
    yield


def new_method_and_config(experts, patch):
    experts._apply_gate = MethodType(clamped_by_config, experts)
    yield
    for experts.config.clamp in (1.0, 2.0):
        yield


def new_class_method_and_item(experts, patch):
    experts.limits = [5.0, 1.0]
    patch.setattr(type(experts), "_apply_gate", clamped_by_list)
    yield
    experts.limits[1] = 2.0
    yield


def new_captured_value(experts, patch):
    limit = 1.0
    experts._apply_gate = lambda joined: Activation(limit=limit).apply(*joined.chunk(2, -1))
    yield
    limit = 2.0
    yield


class Wrapped(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = torch.nn.GELU()

    def forward(self, gate):
        return self.inner(gate)


def new_nested_module(experts, patch):
    experts.act_fn = Wrapped()
    yield
    experts.act_fn.inner.approximate = "tanh"
    yield
    experts.act_fn.inner = torch.nn.SiLU()
    yield


CHANGES = [
    new_limit,
    new_alpha,
    new_function,
    new_nested_module,
    new_method_and_config,
    new_class_method_and_item,
    new_captured_value,
]


@pytest.mark.parametrize(
    ("change", "mode"),
    [
        *((change, mode) for change in CHANGES for mode in ("eager", "compiled", "converted")),
        *((change, "converted and compiled") for change in (new_limit, new_function, new_captured_value)),
    ],
)
def test_a_change_takes_effect(change, mode, monkeypatch):
    monkeypatch.setenv("MOE_DISPATCH_BACKEND", "torch")
    model = tiny_model("gpt_oss" if change in (new_limit, new_alpha) else "mixtral", num_hidden_layers=1)
    model.set_experts_implementation("moe_dispatch")
    (experts,), (scores, ids), hidden = experts_of(model), make_topk(5, 8, 2), normal(5, 64)
    w13, w2 = experts.gate_up_proj, experts.down_proj
    w13, w2 = (w13, w2) if experts.is_transposed else (w13.mT, w2.mT)
    bias13, bias2 = (experts.gate_up_proj_bias[ids], experts.down_proj_bias[ids]) if experts.has_bias else (0, 0)
    if "converted" in mode:
        rounded = quantize_experts(experts, "w8a16").quantized.weights.dequantize()
        w13, w2 = rounded.w13.mT, rounded.w2.mT
    torch.compiler.reset()
    whole = change is not new_captured_value
    call = torch.compile(experts, fullgraph=whole, backend="eager") if "compiled" in mode else experts
    call(hidden, ids, scores)
    for _ in change(experts, monkeypatch):
        inner = experts._apply_gate(torch.einsum("th,tkhi->tki", hidden, w13[ids]) + bias13)
        wanted = ((torch.einsum("tki,tkih->tkh", inner, w2[ids]) + bias2) * scores[..., None]).sum(1)
        assert (call(hidden, ids, scores) - wanted).abs().max() <= 2.0**-16 * wanted.abs().max()


def test_only_what_the_function_reads_makes_it_probe_again(monkeypatch):
    probes, recognize = [], activation.recognize
    monkeypatch.setattr(activation, "recognize", lambda *arguments: probes.append(1) or recognize(*arguments))
    experts = experts_of(tiny_model("gpt_oss"))[0]
    activation.activation_of(experts, 48)
    experts.train().bfloat16().config.use_cache = False
    experts.note = 3
    assert activation.activation_of(experts, 48).limit == 7 and len(probes) == 1
    experts.limit = 2
    assert [activation.activation_of(experts, 48).limit for _ in range(2)] == [2, 2] and len(probes) == 2


def test_a_copy_has_its_own_settings():
    experts = experts_of(tiny_model("gpt_oss"))[0]
    activation.activation_of(experts, 48)
    for twin in (copy.deepcopy(experts), pickle.loads(pickle.dumps(experts))):
        twin.limit = 2.0
        assert [activation.activation_of(each, 48).limit for each in (twin, experts)] == [2, 7]


@pytest.mark.parametrize("changed", ["before loading", "after loading"])
def test_a_function_gets_gate_and_up_in_its_modules_order(changed, tmp_path, monkeypatch):
    """gpt-oss interleaves them, and this checkpoint holds them apart."""

    def unnamed(self, joined):
        return joined[..., ::2].sin() * joined[..., 1::2]

    model = quantize_experts(tiny_model("gpt_oss", num_hidden_layers=1), "w8a16")
    model.save_pretrained(tmp_path)
    (saved,), (scores, ids), hidden = experts_of(model), make_topk(5, 8, 2), normal(5, 64)
    if changed == "before loading":
        monkeypatch.setattr(type(saved), "_apply_gate", unnamed)
    (loaded,) = experts_of(type(model).from_pretrained(tmp_path, experts_implementation="moe_dispatch").to(ids.device))
    monkeypatch.setattr(type(saved), "_apply_gate", unnamed)
    wanted = saved(hidden, ids, scores)
    assert (loaded(hidden, ids, scores) - wanted).abs().max() <= 2.0**-16 * wanted.abs().max()
