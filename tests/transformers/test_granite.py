"""A real model. These run only with --granite or --granite-layer."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from moe_dispatch import ExpertWeights, Format, QuantizedTensor
from moe_dispatch.runtime import registry
from moe_dispatch.testing.cases import Case
from moe_dispatch.testing.suite.checks import check
from moe_dispatch.transformers import quantize_experts
from tests.support import granite
from tests.support.backends import DEVICE
from tests.support.models import count_calls


@pytest.mark.granite
@torch.no_grad()
def test_generates_what_the_stock_model_does(monkeypatch):
    tokenizer, model = AutoTokenizer.from_pretrained(granite.NAME), granite.load("moe_dispatch")
    calls = count_calls(monkeypatch, registry.installed().backends["torch"])
    text, prompt = (tokenizer(words, return_tensors="pt") for words in (granite.TEXT, "The capital of France is"))

    def outputs():
        return model(**text).logits, model.generate(**prompt, min_new_tokens=8, max_new_tokens=8, do_sample=False)[0]

    logits, tokens = outputs()
    model.set_experts_implementation("eager")
    stock_logits, stock_tokens = outputs()
    print(f"largest logit difference {(logits - stock_logits).abs().max():.2g}; {tokenizer.decode(tokens)!r}")
    assert len(calls) == (1 + 8) * model.config.num_hidden_layers
    assert (logits - stock_logits).abs().max() < 1e-3
    assert tokens.tolist() == stock_tokens.tolist() and "Paris" in tokenizer.decode(tokens)


@pytest.mark.granite
@torch.no_grad()
def test_w12a16_leaves_the_logits_as_they_are():
    text = AutoTokenizer.from_pretrained(granite.NAME)(granite.TEXT, return_tensors="pt")
    model = granite.load("moe_dispatch")
    wanted = model(**text).logits
    difference = (quantize_experts(model, "w12a16")(**text).logits - wanted).abs().max()
    print(f"largest logit difference {difference:.2g}")
    assert 0 < difference < 1e-3


@pytest.fixture(scope="module")
def layer(pytestconfig):
    if path := pytestconfig.getoption("--granite-layer"):
        return load_file(path)
    if pytestconfig.getoption("--granite"):
        return granite.capture_layer()
    pytest.skip("pass --granite or --granite-layer")


@pytest.mark.parametrize("tokens", [slice(None), slice(-1, None)], ids=["the text", "its last token"])
def test_a_real_layer_in_fp8(layer, all_backends, tokens):
    saved = {name: tensor.to(DEVICE) for name, tensor in layer.items()}
    format = Format("e4m3", (128, 128))
    weights = ExpertWeights(*(QuantizedTensor(saved[name], saved[f"{name}_scales"], format) for name in ("w13", "w2")))
    case = Case(saved["hidden"][tokens].bfloat16(), weights, saved["scores"][tokens], saved["ids"][tokens], "fp8")
    out, stock, reference = check(case, "triton"), saved["out"][tokens], case.run("torch").float()
    from_stock, from_reference = ((out - other).norm() / other.norm() for other in (stock, reference))
    print(f"{len(out)} tokens: {from_stock:.4f} from the stock fp32 layer, {from_reference:.4f} from the torch backend")
    assert from_stock < 5**0.5 * 2.0**-4  # five roundings to e4m3, in quadrature
