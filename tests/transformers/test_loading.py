"""`from_pretrained` of quantized checkpoints, and with a `MoEDispatchConfig`."""

import itertools
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, Mxfp4Config

from moe_dispatch import InvalidInputError, QuantizedTensor, UnsupportedError
from moe_dispatch.runtime import registry
from moe_dispatch.transformers import MoEDispatchConfig, loading, quantize_experts
from moe_dispatch.transformers.packed import packed_modules
from tests.checkpoints.test_published import STEP
from tests.support.backends import DEVICE
from tests.support.models import SIZES, count_calls, experts_of, logits, tiny_model
from tests.transformers.checkpoints import FORMATS, load, write

pytestmark = pytest.mark.usefixtures("no_grad", "on_the_reference")

OURS = {"experts_implementation": "moe_dispatch", "device_map": str(DEVICE)}
FAMILIES = ("qwen3_moe", "mixtral", "deepseek_v3", "llama4_text")
MOSTLY_EXPERTS = ("qwen3_moe", "mixtral", "llama4_text")  # DeepSeek is so only with its 256, which are slow to write.
CASES = [*((family, format) for format in FORMATS for family in FAMILIES), ("gpt_oss", "mxfp4")]


def relative_error(got, wanted):
    """Takes the median over tokens, since one routing flip moves a token's logits a lot."""
    return ((got - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median()


@pytest.mark.parametrize(("family", "format"), CASES)
def test_loads_packed_and_matches_the_decoded_model(family, format, tmp_path, monkeypatch):
    packed, decoded = write(family, format, tmp_path, num_hidden_layers=1)
    monkeypatch.setattr(QuantizedTensor, "dequantize", None)
    model, findings = load(packed, **OURS, output_loading_info=True)
    assert not any(findings.values()) and model.is_quantized and len(packed_modules(model)) == 1
    twin = load(decoded, experts_implementation="eager", device_map=str(DEVICE))
    assert model.num_parameters() == twin.num_parameters()
    # The libraries round what they decode to 16 bits. fp8 also rounds the experts' two inputs to 4 bits of precision.
    assert relative_error(logits(model), logits(twin)) < (2**-3 if "fp8" in format else 2**-6)


@pytest.mark.parametrize(("family", "format"), [*zip(itertools.cycle(MOSTLY_EXPERTS), FORMATS), ("gpt_oss", "mxfp4")])
def test_takes_little_more_than_its_file(family, format, tmp_path):
    """As in published models, the experts have nearly all the weights. The others are decoded."""
    count = "num_experts" if family == "qwen3_moe" else "num_local_experts"
    packed, _ = write(family, format, tmp_path, num_hidden_layers=1, **{count: 48})
    model = load(packed, **OURS, dtype=torch.bfloat16)
    assert model.get_memory_footprint() < 1.1 * (packed / "model.safetensors").stat().st_size


def test_a_model_that_does_not_ask_loads_as_transformers_has_it(tmp_path, monkeypatch):
    packed, _ = write("gpt_oss", "mxfp4", tmp_path)
    monkeypatch.setattr(loading, "Checkpoint", None)
    for options in ({}, OURS):
        model = load(packed, quantization_config=Mxfp4Config(dequantize=True), **options)
        assert not packed_modules(model) and experts_of(model)[0].down_proj.is_floating_point()
    tiny_model("mixtral").save_pretrained(tmp_path / "floats")
    assert not hasattr(load(tmp_path / "floats", **OURS), "hf_quantizer")
    assert not loading.choose_loader(transformers.PreTrainedConfig(text_config={"a": 1}), None, None)  # remote code's


def test_transformers_keeps_the_loading_that_it_does_better(monkeypatch):
    def choose(family, stored, device_map=None, **options):
        config = AutoConfig.for_model(family, quantization_config=stored, **options)
        config._experts_implementation = "moe_dispatch"
        return loading.choose_loader(config, None, device_map)

    awq, fp8, nvfp4 = ({"quant_method": name} for name in ("awq", "fp8", "compressed-tensors"))
    assert choose("mixtral", awq) and not choose("llama", awq) and not choose("mixtral", {"quant_method": "hqq"})
    assert not choose("mixtral", fp8, distributed_config={})
    with pytest.raises(UnsupportedError, match="parallelism"):
        choose("mixtral", nvfp4 | {"format": "nvfp4-pack-quantized"}, distributed_config={})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(loading, "is_kernels_available", lambda: True)
    assert not choose("mixtral", fp8, "auto") and choose("mixtral", fp8, {"": "cpu"})
    assert choose("mixtral", fp8 | {"store_dtype": "mxfp4"}, "auto")
    monkeypatch.setattr(loading, "is_kernels_available", lambda: False)
    assert choose("mixtral", fp8, "auto")


def test_llama4_is_served_in_floats(tmp_path, monkeypatch):
    model, calls = tiny_model("llama4_text"), count_calls(monkeypatch, registry.installed().backends["torch"])
    wanted = logits(model)
    model.save_pretrained(tmp_path)
    assert not experts_of(load(tmp_path))
    model.set_experts_implementation("moe_dispatch")
    for served in (model, load(tmp_path, **OURS)):
        assert relative_error(logits(served), wanted) < 2**-16
        served.set_experts_implementation("eager")
        assert relative_error(logits(served), wanted) < 2**-16
    assert len(calls) == 4


def test_llama4_under_another_name_still_weights_its_inputs(tmp_path):
    model = quantize_experts(tiny_model("llama4_text"), "w8a16")
    model.save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("llama4_text", "derived"))
    assert torch.equal(logits(type(model).from_pretrained(tmp_path, **OURS)), logits(model))


@pytest.mark.parametrize("family", ["granitemoe", "mixtral", "gpt_oss", "llama4_text", "nemotron_h", "gemma4_text"])
def test_quantizing_on_load_is_quantizing_afterwards(family, tmp_path):
    tiny_model(family).save_pretrained(tmp_path, max_shard_size="200KB")
    options = {"group_size": 16, "skip_layers": [0]}
    on_load = load(tmp_path, quantization_config=MoEDispatchConfig("w4a16", **options), dtype=torch.bfloat16)
    later = quantize_experts(load(tmp_path, **OURS, dtype=torch.bfloat16), "w4a16", **options)
    assert len(packed_modules(on_load)) == 1 and torch.equal(logits(on_load.to(DEVICE)), logits(later.to(DEVICE)))


def test_quantizing_on_load_holds_few_floats_and_names_a_bad_expert(tmp_path, monkeypatch):
    model, counts, convert = tiny_model("mixtral"), [], MoEDispatchConfig.convert
    options = MoEDispatchConfig.from_dict(MoEDispatchConfig("w4a16").to_dict())
    experts_of(model)[1].down_proj[5, 0, 0] = torch.inf
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(MoEDispatchConfig, "convert", lambda *given: counts.append(len(given[1].w2)) or convert(*given))
    with pytest.raises(InvalidInputError, match=r"layers\.1\.block_sparse_moe\.experts\.5 holds a weight that is not"):
        load(tmp_path, quantization_config=options)
    assert set(counts) == {2}


def test_step_is_quantized_on_load_and_saved_under_its_own_names(tmp_path):
    text = SIZES | STEP | {"swiglu_limits": [0, 0.01], "sliding_window": 8}
    vision = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
    kind = transformers.Step3p7ForConditionalGeneration
    floats = kind(transformers.Step3p7Config(text_config=text, vision_config=vision)).eval().to(DEVICE)
    if not experts_of(floats):
        pytest.skip("in this release of transformers, Step does not use the hook")
    floats.save_pretrained(tmp_path)
    kind.from_pretrained(tmp_path, quantization_config=MoEDispatchConfig("w8a16")).save_pretrained(tmp_path)
    assert "model.layers.1.moe.experts.3.up_proj.weight_packed" in load_file(tmp_path / "model.safetensors")
    assert torch.equal(logits(kind.from_pretrained(tmp_path, **OURS)), logits(quantize_experts(floats, "w8a16")))


def test_a_quantized_checkpoint_can_be_converted_on_load(tmp_path, caplog):
    packed, _ = write("mixtral", "compressed-tensors w8a16", tmp_path)
    model = load(packed, quantization_config=MoEDispatchConfig("mxfp4"))
    assert {module.quantized.weights.quant for module in experts_of(model)} == {"mxfp4"}
    assert "a second time" in caplog.text


@pytest.mark.parametrize("is_stored", [True, False])
def test_a_device_map_counts_packed_bytes_and_offloads(is_stored, tmp_path):
    packed, decoded = write("mixtral", "fp8", tmp_path, num_hidden_layers=4, tie_word_embeddings=True)
    folder, options = (packed, OURS) if is_stored else (decoded, {"quantization_config": MoEDispatchConfig("w4a16")})
    whole = load(folder, **options | {"device_map": "cpu"})
    tokens, size = torch.tensor([[5, 6, 7]]), whole.get_memory_footprint()

    def within(share, **more):
        return load(folder, **options | {"device_map": "auto"}, max_memory={"cpu": int(share * size)}, **more)

    assert not any(tensor.is_meta for tensor in within(1.5).parameters())  # Floats would take three times as much.
    with pytest.raises(InvalidInputError, match="offload_folder"):
        within(0.7)
    model = within(0.7, offload_folder=tmp_path / "offloaded")
    assert torch.equal(model(tokens).logits, whole(tokens).logits)
    assert [module.quantized._weights.device.type for module in experts_of(model)][::3] == ["cpu", "meta"]
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(load(tmp_path / "saved", **options | {"device_map": "cpu"})(tokens).logits, whole(tokens).logits)


def test_an_adapter_loads_with_a_packed_model(tmp_path):
    peft = pytest.importorskip("peft")
    packed, _ = write("qwen3_moe", "gptq", tmp_path)
    adapted = peft.get_peft_model(
        load(packed, **OURS), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    )
    adapted.save_pretrained(tmp_path / "adapter")
    assert torch.equal(logits(load(tmp_path / "adapter", **OURS)), logits(adapted))


def test_refusals_name_their_cause(tmp_path):
    packed, decoded = write("mixtral", "awq", tmp_path)
    with pytest.raises(InvalidInputError, match="quant must be one of"):
        MoEDispatchConfig("int3")
    with pytest.raises(InvalidInputError, match="skip_layers has 7"):
        load(decoded, quantization_config=MoEDispatchConfig("fp8", skip_layers=[7]))
    with pytest.raises(InvalidInputError, match=r"layers\.0\.mlp\.experts has E, H and I of \[8, 128, 64\]"):
        load(packed, **OURS, config=AutoConfig.from_pretrained(packed, intermediate_size=64))
    tensors = load_file(packed / "model.safetensors")
    save_file(tensors, packed / "model.other.safetensors")
    with pytest.raises(UnsupportedError, match="main safetensors files"):
        load(packed, **OURS, variant="other")
    save_file({name: tensor for name, tensor in tensors.items() if "3.w2.scales" not in name}, packed / "cut")
    (packed / "cut").replace(packed / "model.safetensors")
    with pytest.raises(InvalidInputError, match=r"experts\.3\.w2\.scales is missing"):
        load(packed, **OURS)
    config = json.loads((packed / "config.json").read_text())
    config["quantization_config"]["bits"] = 3
    (packed / "config.json").write_text(json.dumps(config))
    with pytest.raises(UnsupportedError, match="bits is 3"):
        load(packed, **OURS)


def test_a_gate_under_an_unknown_name_is_not_called_missing(tmp_path):
    tiny_model("inkling2_text", unpadded_vocab_size=96).save_pretrained(tmp_path)
    with pytest.raises(UnsupportedError, match=r"w13_weight.* no known layout"):
        load(tmp_path, quantization_config=MoEDispatchConfig("fp8"))


def test_what_no_reader_takes_is_refused(tmp_path):
    tiny_model("aria_text").save_pretrained(tmp_path / "aria")
    with pytest.raises(UnsupportedError, match=r"(?s)fc1.* no known layout.*quantize_experts"):
        load(tmp_path / "aria", quantization_config=MoEDispatchConfig("fp8"))
    packed, _ = write("mixtral", "fp8", tmp_path)
    tensors = load_file(packed / "model.safetensors")
    save_file({name: tensor for name, tensor in tensors.items() if "q_proj.weight_" not in name}, packed / "cut")
    (packed / "cut").replace(packed / "model.safetensors")
    with pytest.raises(UnsupportedError, match=r"q_proj\.weight is quantized"):
        load(packed, **OURS)
