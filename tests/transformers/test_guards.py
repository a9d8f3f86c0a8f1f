"""What transformers and peft would get wrong is refused, and nothing is changed."""

import pickle

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, Mxfp4Config
from transformers.quantizers import AutoHfQuantizer

from moe_dispatch import UnsupportedError
from moe_dispatch.runtime import registry
from moe_dispatch.transformers import quantize_experts
from tests.support.models import FAMILIES, SIZES, count_calls, experts_of, logits, tiny_model

pytestmark = pytest.mark.usefixtures("no_grad", "on_the_reference")

IDLE = {
    "jetmoe": {"num_local_experts": 4, "kv_channels": 16},
    "doge": {"is_moe": True, "num_experts": 16},
    "dbrx": {
        "d_model": 64,
        "attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 48, "moe_num_experts": 4},
    },
}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def composite_config(family, options):
    return AutoConfig.for_model(
        "llava",
        text_config={"model_type": family, **SIZES, **options},
        vision_config={"model_type": "clip_vision_model", **VISION},
    )


@pytest.mark.parametrize("family", IDLE)
def test_experts_that_would_never_call_us_are_refused(family, tmp_path):
    config = AutoConfig.for_model(family, **SIZES | IDLE[family])
    with pytest.raises(UnsupportedError, match="would never"):
        AutoModelForCausalLM.from_config(config, experts_implementation="moe_dispatch")
    model = AutoModelForCausalLM.from_config(config)
    before = model.get_experts_implementation()
    for request in ("moe_dispatch", {"": "moe_dispatch"}):
        with pytest.raises(UnsupportedError, match="would never"):
            model.set_experts_implementation(request)
    assert model.get_experts_implementation() == before
    model.save_pretrained(tmp_path)
    with pytest.raises(UnsupportedError, match="would never"):
        AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="moe_dispatch")


def test_a_composite_is_judged_by_the_part_that_has_experts():
    model = AutoModel.from_config(composite_config("mixtral", {}), experts_implementation="moe_dispatch")
    for request in ("eager", "moe_dispatch", {"text_config": "eager"}, {"text_config": "moe_dispatch"}):
        model.set_experts_implementation(request)
    assert [experts.config._experts_implementation for experts in experts_of(model)] == ["moe_dispatch"] * 2
    config = composite_config("jetmoe", IDLE["jetmoe"])
    with pytest.raises(UnsupportedError, match="JetMoe"):
        AutoModel.from_config(config, experts_implementation="moe_dispatch")
    with pytest.raises(UnsupportedError, match="JetMoe"):
        (model := AutoModel.from_config(config)).set_experts_implementation({"text_config": "moe_dispatch"})
    assert model.get_experts_implementation()["text_config"] == "eager"


@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("doge", {}), ("qwen3_moe", {"num_experts": 0})])
def test_a_dense_model_takes_the_name(family, options):
    config = AutoConfig.for_model(family, **SIZES | options)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="moe_dispatch")
    model.set_experts_implementation("moe_dispatch")
    assert model(torch.tensor([[5, 6]])).logits.isfinite().all()


def test_a_switch_that_transformers_would_ignore_is_refused(monkeypatch):
    model = tiny_model("mixtral")
    monkeypatch.setattr(model, "_can_set_experts_implementation", lambda: False)  # as for a subclass in a notebook
    with pytest.raises(UnsupportedError, match="would never"):
        model.set_experts_implementation("moe_dispatch")


def test_experts_that_a_quantizer_replaces_are_refused(monkeypatch):
    config = AutoConfig.for_model("gpt_oss", **SIZES | FAMILIES["gpt_oss"])
    model = AutoModelForCausalLM.from_config(config, experts_implementation="moe_dispatch")
    quantizer = AutoHfQuantizer.from_config(Mxfp4Config())

    def replace(model, **options):  # its own would download kernels
        for layer in model.model.layers:
            layer.mlp.experts = torch.nn.Linear(1, 1)

    monkeypatch.setattr(quantizer, "_process_model_before_weight_loading", replace)
    with pytest.raises(UnsupportedError, match="would never"):
        quantizer.preprocess_model(model=model)


def test_a_pickled_model_runs_and_its_pickle_imports_the_integration(tmp_path):
    model = tiny_model("mixtral")
    quantize_experts(model.model.layers[1], "fp8")
    torch.save(model, tmp_path / "model.pt")
    assert torch.equal(logits(torch.load(tmp_path / "model.pt", weights_only=False)), logits(model))
    needed = torch.serialization.get_unsafe_globals_in_checkpoint(tmp_path / "model.pt")
    assert any(name.startswith("moe_dispatch.transformers.") for name in needed)


def test_the_functions_that_release_0_1_pickled_are_found():
    refuse = pickle.loads(b"cmoe_dispatch.transformers.conversion\n_refuse_saving\n.")
    model = tiny_model("mixtral")
    model.register_load_state_dict_post_hook(pickle.loads(b"cmoe_dispatch.transformers.hook\n_refresh\n."))
    assert not model.load_state_dict(model.state_dict()).missing_keys
    with pytest.raises(UnsupportedError, match="call quantize_experts"):
        refuse("folder")


ON_EXPERTS = [{"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}, {"target_modules": "all-linear"}]


def with_lora(model, targets):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **targets))


@pytest.mark.parametrize("targets", ON_EXPERTS, ids=str)
def test_an_adapter_on_float_experts_counts_and_must_be_merged_before_converting(targets, monkeypatch):
    model = tiny_model("qwen3_moe")
    plain, adapted = logits(model), with_lora(model, targets)
    wanted, calls = logits(adapted), count_calls(monkeypatch, registry.installed().backends["torch"])
    model.set_experts_implementation("moe_dispatch")
    got = logits(adapted)
    assert (got - wanted).abs().max() <= 2.0**-16 * wanted.abs().max() < (plain - wanted).abs().max()
    assert [call.problem.activation is None for call in calls] == [False, False]
    for part in (adapted, model.model.layers[1]):
        with pytest.raises(UnsupportedError, match="merge_and_unload"):
            quantize_experts(part, "w8a16")
    assert torch.equal(logits(adapted), got)
    assert (logits(quantize_experts(adapted.merge_and_unload(), "w8a16")) - wanted).norm() < 0.05 * wanted.norm()


def test_an_adapter_elsewhere_goes_with_converted_experts():
    adapted = with_lora(tiny_model("qwen3_moe"), {"target_modules": ["q_proj"]})
    wanted = logits(adapted)
    assert (logits(quantize_experts(adapted, "w8a16")) - wanted).norm() < 0.05 * wanted.norm()


def test_parametrized_experts_are_not_converted():
    model = tiny_model("mixtral")
    torch.nn.utils.parametrize.register_parametrization(experts_of(model)[1], "down_proj", torch.nn.Tanh())
    before = logits(model)
    with pytest.raises(UnsupportedError, match="parametrization"):
        quantize_experts(model, "fp8")
    assert torch.equal(logits(model), before)
