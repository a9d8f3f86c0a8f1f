"""peft's LoRA on the experts. The oracle is stock peft, on the same model in floats."""

import copy
import runpy

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from moe_dispatch import UnsupportedError
from moe_dispatch.transformers import MoEDispatchConfig, quantize_experts
from moe_dispatch.transformers.packed import packed_modules
from tests.support.backends import DEVICE
from tests.support.models import experts_of, logits, tiny_model
from tests.transformers.test_transformers_fp8 import MXFP4, fp8_model

peft = pytest.importorskip("peft")

EXPERTS = ["experts.gate_up_proj", "experts.up_proj", "experts.down_proj"]
ON_EXPERTS = {"target_modules": [], "target_parameters": EXPERTS}
OURS = {"experts_implementation": "moe_dispatch"}
load = AutoModelForCausalLM.from_pretrained


def assert_close(got, wanted):
    """fp32 sums in another order, through two layers."""
    assert (got - wanted).abs().max() <= 2.0**-14 * wanted.abs().max()


def config(**options):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "init_lora_weights": False} | (options or ON_EXPERTS))


def twins(family, quant):
    """Returns a model that calls us, and one with the same values that has never heard of us."""
    torch.manual_seed(0)
    stock = tiny_model(family)
    ours = copy.deepcopy(stock)
    ours.set_experts_implementation("moe_dispatch")
    if quant:
        stock.load_state_dict(copy.deepcopy(quantize_experts(ours, quant, group_size=16)).dequantize().state_dict())
    return ours, stock


def gradients(model):
    logits(model).sin().mean().backward()
    return {name: tensor.grad for name, tensor in model.named_parameters() if tensor.requires_grad}


def assert_same_gradients(model, oracle):
    peft.set_peft_model_state_dict(oracle, peft.get_peft_model_state_dict(model))
    got, wanted = gradients(model), gradients(oracle)
    assert got and got.keys() == wanted.keys()
    for name in wanted:
        assert_close(got[name], wanted[name])


@pytest.mark.parametrize("quant", [None, "w4a16"])
@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("mixtral", {"target_modules": "all-linear"}),
        ("deepseek_v3", {"target_modules": "all-linear"}),
        ("qwen3_moe", {"target_modules": r".*1\.mlp\.experts\.(gate|up)_proj"}),
        ("gpt_oss", ON_EXPERTS | {"use_rslora": True, "rank_pattern": {"down_proj": 3}}),
        ("llama4_text", ON_EXPERTS),
        ("nemotron_h", ON_EXPERTS | {"lora_alpha": 200}),
        ("muse_spark_text", {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_adapter_is_that_of_stock_peft(family, targets, quant, tmp_path):
    ours, stock = twins(family, quant)
    plain, names = logits(stock), list(ours.state_dict())
    ours = peft.get_peft_model(ours, config(**targets))
    ours.save_pretrained(tmp_path / "ours")
    stock = peft.PeftModel.from_pretrained(stock, tmp_path / "ours", is_trainable=True).eval()
    assert any(".experts." in name for name in load_file(tmp_path / "ours" / "adapter_model.safetensors"))
    assert (logits(stock) - plain).norm() > 0.01 * plain.norm()
    assert_close(logits(ours), logits(stock))
    assert_same_gradients(ours, stock)

    ours, stock = ours.unload(), peft.get_peft_model(stock.unload(), config(**targets))
    assert list(ours.state_dict()) == names
    stock.save_pretrained(tmp_path / "stock")
    ours = peft.PeftModel.from_pretrained(ours, tmp_path / "stock")
    assert_close(logits(ours), logits(stock))
    assert_close(logits(ours.merge_and_unload()), logits(stock))


def test_llama4_is_switched_over_under_its_adapter():
    model = peft.get_peft_model(tiny_model("llama4_text"), config())
    wanted = logits(model)
    model.set_experts_implementation("moe_dispatch")
    assert len(experts_of(model)) == 2
    assert_close(logits(model), wanted)


@pytest.mark.parametrize("quant", [None, "w4a16"])
def test_nothing_is_as_large_as_the_float_experts(quant):
    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            is_alias = function.is_view or function.overloadpacket is torch.ops.aten.set_
            if isinstance(result, torch.Tensor) and not is_alias:
                self.largest = max(self.largest, result.numel())
            return result

    logits(twins("qwen3_moe", None)[0])  # The torch backend's very first call frees a large block on purpose.
    largest = []
    for model in twins("qwen3_moe", quant):
        with Sizes() as sizes:
            gradients(peft.get_peft_model(model, config()))
        largest.append(sizes.largest)
    assert largest[0] < experts_of(model)[0].down_proj.numel() < largest[1]


@torch.no_grad()
@pytest.mark.parametrize("quant", [None, "w4a16"])
def test_adapters_are_disabled_switched_joined_and_merged(quant):
    def results(model):
        torch.manual_seed(1)
        yield logits(model)
        model = peft.get_peft_model(model, config())
        model.add_adapter("other", config(r=3, **ON_EXPERTS))
        yield logits(model)
        with model.disable_adapter():
            yield logits(model)
        model.set_adapter("other")
        yield logits(model)
        model.base_model.set_adapter(["default", "other"])
        yield logits(model)
        model.merge_adapter()
        yield logits(model)
        model.unmerge_adapter()
        model.delete_adapter("other")
        yield logits(model)
        model.merge_adapter(safe_merge=True)
        with model.disable_adapter():
            yield logits(model)

    ours, stock = twins("gpt_oss", quant)
    got = list(results(ours))
    for one, wanted in zip(got, list(results(stock)), strict=True):
        assert_close(one, wanted)
    assert not torch.allclose(got[1], got[3]) and torch.equal(got[0], got[2])
    if quant:
        assert len(packed_modules(ours)) == 2 and torch.equal(got[-1], got[0])


@pytest.mark.parametrize(("family", "layers"), [("qwen3_moe", ""), ("qwen3_moe", "layers.1.mlp."), ("gpt_oss", "")])
def test_a_checkpoint_takes_an_adapter_and_saves_it_merged(family, layers, tmp_path):
    """gpt-oss interleaves gate and up, which this checkpoint holds apart."""
    quantize_experts(tiny_model(family), "w4a16", group_size=16).save_pretrained(tmp_path / "packed")
    model = load(tmp_path / "packed", **OURS)
    model = peft.get_peft_model(model, config(target_modules=[], target_parameters=[layers + x for x in EXPERTS]))
    model.to(DEVICE).save_pretrained(tmp_path / "adapter")
    wanted = logits(model)
    assert_close(logits(load(tmp_path / "adapter", **OURS).to(DEVICE)), wanted)
    merged = model.merge_and_unload()
    assert merged.is_quantized == bool(layers) and len(packed_modules(merged)) == bool(layers)
    merged.save_pretrained(tmp_path / "merged")
    assert_close(logits(load(tmp_path / "merged", **OURS if layers else {}).to(DEVICE)), wanted)


@pytest.mark.parametrize("name", ["experts", "mlp"])
def test_packed_experts_are_refused_as_modules_to_save(name):
    model = quantize_experts(tiny_model("mixtral"), "w8a16")
    with pytest.raises(UnsupportedError, match=r"modules_to_save.*target_parameters"):
        peft.get_peft_model(model, config(target_modules=["q_proj"], modules_to_save=[name]))


def test_the_biases_of_packed_experts_are_refused_as_targets():
    options = peft.LoraConfig(target_modules=["q_proj"], target_parameters=["experts.down_proj_bias"])
    with pytest.raises(UnsupportedError, match="down_proj_bias"):
        peft.get_peft_model(quantize_experts(tiny_model("gpt_oss"), "w8a16"), options)


def test_offloaded_experts_take_an_adapter_but_no_merge(tmp_path):
    tiny_model("qwen3_moe").save_pretrained(tmp_path)
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    options = {"device_map": places | {"model.layers.1": "disk"}, "offload_folder": tmp_path / "offloaded"}
    results = []
    for extra in ({}, options):
        model = load(tmp_path, quantization_config=MoEDispatchConfig("w8a16"), **extra)
        torch.manual_seed(0)
        model = peft.get_peft_model(model, config())
        results.append(model(torch.arange(3, 10)[None]).logits)
    with pytest.raises(UnsupportedError, match=r"layers\.1\.mlp\.experts is packed and offloaded"):
        model.merge_and_unload()
    assert torch.equal(*results) and len(packed_modules(model)) == 2


@pytest.mark.parametrize("is_converted", [False, True])
def test_the_fp8_experts_of_transformers_take_an_adapter_but_no_merge(is_converted):
    model, _, weights = fp8_model(MXFP4)
    if is_converted:
        quantize_experts(model, "mxfp4")
    stock = tiny_model("mixtral", hidden_size=256, intermediate_size=128, num_hidden_layers=1)
    floats, prefix = weights.dequantize(torch.float32), "model.layers.0.mlp.experts"
    stock.load_state_dict(
        model.state_dict() | {f"{prefix}.gate_up_proj": floats.w13, f"{prefix}.down_proj": floats.w2}, strict=False
    )
    model, stock = (peft.get_peft_model(one, config()) for one in (model, stock))
    assert_same_gradients(model, stock)
    with pytest.raises(UnsupportedError, match="is in FP8"):
        model.merge_adapter()


def test_prepare_model_for_kbit_training_changes_no_value():
    model = quantize_experts(tiny_model("gpt_oss").bfloat16(), "w4a16", group_size=16)
    logits(model)
    cast = peft.get_peft_model(copy.deepcopy(model).float(), config())
    model = peft.get_peft_model(peft.prepare_model_for_kbit_training(model), config())
    assert_same_gradients(model, cast)
    assert_close(logits(model.merge_and_unload()), logits(cast))


def test_an_outdated_peft_refuses_only_adapters_on_packed_experts(monkeypatch):
    tuner = peft.tuners.tuners_utils.BaseTuner
    monkeypatch.setattr(tuner, "_inject_parameters", tuner._inject_parameters)  # so that the guard is taken out again
    runpy.run_module("moe_dispatch.transformers.outdated_peft")
    packed, floats = twins("mixtral", "w4a16")
    peft.get_peft_model(floats, config())
    peft.get_peft_model(copy.deepcopy(packed), config(target_modules=[], target_parameters=["q_proj.weight"]))
    with pytest.raises(UnsupportedError, match=r"layers.0.mlp.experts, which is packed.*peft>=0.22"):
        peft.get_peft_model(packed, config())
