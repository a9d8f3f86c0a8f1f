"""A model with packed experts is saved, and behaves, as any other."""

import copy
import json
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import CompileConfig, CompressedTensorsConfig

from moe_dispatch import InvalidInputError, UnsupportedError
from moe_dispatch.quant.schemes import SCHEMES
from moe_dispatch.testing.cases import normal
from moe_dispatch.transformers import MoEDispatchConfig, loading, quantize_experts
from moe_dispatch.transformers.packed import packed_modules
from tests.support.backends import DEVICE
from tests.support.models import logits, tiny_llama4_composite, tiny_model
from tests.transformers.checkpoints import FAMILIES, load, write

pytestmark = pytest.mark.usefixtures("no_grad", "on_the_reference")

OURS = {"experts_implementation": "moe_dispatch", "device_map": str(DEVICE)}


def assert_close(got, wanted):
    """fp32 sums in another order."""
    assert (got - wanted).abs().max() <= 2.0**-16 * wanted.abs().max()


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def method(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"]


@pytest.mark.parametrize(
    ("family", "quant"),
    [
        *(("qwen3_moe", quant) for quant in SCHEMES),
        *((family, "w4a16") for family in ("granitemoe", "gpt_oss", "llama4_text", "nemotron_h", "deepseek_v4")),
        ("gpt_oss", "mxfp4"),
    ],
)
def test_what_is_saved_loads_the_same(family, quant, tmp_path):
    model = quantize_experts(tiny_model(family, **FAMILIES.get(family, {})), quant)
    model.save_pretrained(tmp_path)
    again, findings = load(tmp_path, **OURS, output_loading_info=True)
    assert not any(findings.values()) and packed_modules(again).keys() == packed_modules(model).keys()
    # compressed-tensors stores the reciprocal of nvfp4's global scale.
    torch.testing.assert_close(logits(again), logits(model), rtol=0, atol=1e-5 if quant == "nvfp4" else 0)
    again.save_pretrained(tmp_path / "again")
    assert method(tmp_path / "again") == method(tmp_path) == again.config.quantization_config["quant_method"]


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "deepseek_v3"])
def test_stock_transformers_reads_the_same_weights(family, tmp_path, caplog):
    model = quantize_experts(tiny_model(family, **FAMILIES[family]).bfloat16(), "w4a16")
    model.save_pretrained(tmp_path, max_shard_size="500KB")
    assert "transformers alone" not in caplog.text
    stock, findings = load(tmp_path, dtype=torch.bfloat16, device_map=str(DEVICE), output_loading_info=True)
    assert method(tmp_path) == "compressed-tensors" and not any(findings.values()) and not packed_modules(stock)
    torch.testing.assert_close(stock.state_dict(), model.dequantize().state_dict(), rtol=0, atol=0, check_dtype=False)


def test_stock_transformers_reads_llama4(tmp_path):
    model = quantize_experts(tiny_model("llama4_text", **FAMILIES["llama4_text"]), "w8a16")
    model.save_pretrained(tmp_path)
    assert_close(logits(load(tmp_path).to(DEVICE)), logits(model))
    with pytest.raises(UnsupportedError, match="would never"):  # Its quantizer gives each expert linears.
        load(tmp_path, quantization_config=CompressedTensorsConfig(dequantize=True), **OURS)


@pytest.mark.parametrize(
    ("family", "steps", "cause"),
    [
        ("granitemoe", [("w8a16", [])], "the packed experts of granitemoe"),
        ("mixtral", [("w8a16", [0])], "layers of float experts"),
        ("llama4_text", [("w8a16", [0])], "layers of float experts"),
        ("mixtral", [("w8a16", [0]), ("w4a16", [1])], "layers of experts in several formats"),
        ("mixtral", [("nvfp4", [])], "nvfp4 experts"),
        ("mixtral", [("int8", [])], "int8 experts"),
        ("mixtral", [("fp8", [])], "fp8 experts"),
    ],
)
def test_stock_transformers_raises_for_what_it_cannot_read(family, steps, cause, tmp_path, caplog):
    model = tiny_model(family, **FAMILIES.get(family, {}))
    for quant, skip_layers in steps:
        quantize_experts(model, quant, skip_layers=skip_layers)
    model.save_pretrained(tmp_path)
    assert method(tmp_path) == "compressed-tensors" and f"can't read {cause}" in caplog.text
    with pytest.raises(ValueError, match=f"can't read {cause}.*experts_implementation"):
        load(tmp_path)
    load(tmp_path, **OURS).dequantize().save_pretrained(tmp_path)
    assert not packed_modules(load(tmp_path))


def test_what_is_pushed_has_its_guard(tmp_path, monkeypatch):
    model, pushed = quantize_experts(tiny_model("granitemoe"), "w8a16"), []
    for name in ("hf_api", "create_and_tag_model_card"):
        monkeypatch.setattr(transformers.modeling_utils, name, mock.MagicMock())
    monkeypatch.setattr(type(model), "_upload_modified_files", lambda _, path, *a, **k: pushed.append(contents(path)))
    model.save_pretrained(tmp_path, push_to_hub=True)
    assert pushed == [contents(tmp_path)] and b"transformers alone" in pushed[0]["config.json"]


def test_a_format_that_compressed_tensors_lacks_is_saved_in_ours(tmp_path, monkeypatch):
    model = quantize_experts(tiny_model("mixtral"), "w4a16")  # I=48 ends in half a group.
    model.save_pretrained(tmp_path)
    assert method(tmp_path) == "moe_dispatch" and torch.equal(logits(load(tmp_path).to(DEVICE)), logits(model))
    monkeypatch.setattr(loading, "choose_loader", lambda *_: None)  # as in a process that hasn't imported us
    with pytest.raises(ValueError, match="can't read this format"):
        load(tmp_path)


def test_a_composite_model_and_its_language_model_load_what_it_saved(tmp_path):
    model = tiny_llama4_composite()
    quantize_experts(model, "w8a16", skip_layers=[0]).save_pretrained(tmp_path)
    for kind in (type(model), transformers.Llama4ForCausalLM, transformers.AutoModelForCausalLM):
        assert_close(logits(kind.from_pretrained(tmp_path, **OURS)), logits(model))
        with pytest.raises(ValueError, match="transformers alone"):
            kind.from_pretrained(tmp_path)


def test_a_loaded_model_is_saved_over_its_own_files(tmp_path):
    packed, _ = write("mixtral", "modelopt", tmp_path)
    model = load(packed, **OURS)
    wanted = logits(model)
    (packed / "model.safetensors-00001-of-00002.safetensors").touch()  # Qwen3.5 names its shards so.
    for size, count in (("300KB", 0), ("1GB", 1)):
        model.save_pretrained(packed, max_shard_size=size)
        assert len([*packed.glob("model.safetensors")]) == count != len([*packed.glob("*.index.json")])
        torch.testing.assert_close(logits(load(packed, **OURS)), wanted, rtol=0, atol=1e-5)
    assert not [*packed.glob("*-of-*")] and torch.equal(logits(model), wanted)


@pytest.mark.parametrize("kind", ["packed", "dequantized", "without a folder"])
def test_an_offloaded_model_outlives_the_files_that_it_is_saved_over(kind, tmp_path):
    source, tokens = tmp_path / "source", torch.tensor([[5, 6, 7]])
    tiny_model("gpt_oss").save_pretrained(source)
    places = dict.fromkeys(["model.embed_tokens", "model.layers", "model.rotary_emb", "lm_head"], "cpu")
    folder = None if kind == "without a folder" else tmp_path / "offloaded"
    model = load(source, device_map=places | {"model.norm": "disk"}, offload_folder=folder)
    quantize_experts(model, "w8a16")
    wanted, before = (model.dequantize() if kind == "dequantized" else model)(tokens).logits, contents(source)
    if folder:
        model.save_pretrained(source, max_shard_size="300KB")
        assert not (source / "model.safetensors").exists()
    else:
        with pytest.raises(InvalidInputError, match="offload_folder"):
            model.save_pretrained(source, max_shard_size="300KB")
        assert contents(source) == before
        model.save_pretrained(tmp_path / "other")
    assert torch.equal(model(tokens).logits, wanted)


def test_floats_that_are_saved_over_a_packed_model_replace_it(tmp_path):
    model = quantize_experts(tiny_model("mixtral"), "w8a16")
    model.save_pretrained(tmp_path)
    model.dequantize().save_pretrained(tmp_path, max_shard_size="500KB")
    assert_close(logits(load(tmp_path).to(DEVICE)), logits(model))


def test_gpt_oss_is_saved_with_mxfp4_beside_another_format(tmp_path):
    model = quantize_experts(tiny_model("gpt_oss", intermediate_size=64), "mxfp4", skip_layers=[0])
    quantize_experts(model, "w8a16", skip_layers=[1]).save_pretrained(tmp_path)
    assert_close(logits(load(tmp_path, **OURS)), logits(model))


def test_the_experts_of_a_given_state_are_saved(tmp_path):
    model, other = (quantize_experts(tiny_model("mixtral"), "w8a16") for _ in range(2))
    model.save_pretrained(tmp_path, state_dict=other.state_dict())
    assert torch.equal(logits(load(tmp_path, **OURS)), logits(other))


LATENT = {"n_routed_experts": 8, "moe_intermediate_size": 48, "kv_lora_rank": 16, "q_lora_rank": 16}


def tiny_kimi():
    pytest.importorskip("transformers.models.kimi_k25")
    text = tiny_model("deepseek_v3").config.to_dict()
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model("kimi_k25", text_config=text, vision_config=vision)
    return transformers.AutoModelForImageTextToText.from_config(config).eval().to(DEVICE)


@pytest.mark.parametrize(
    ("make", "skip_layers"),
    [(lambda: tiny_model("hy_v4", **LATENT), []), (tiny_kimi, []), (lambda: tiny_model("aria_text"), [0])],
    ids=["projections", "layers", "floats"],
)
def test_experts_whose_names_transformers_would_change_are_saved(make, skip_layers, tmp_path):
    model = quantize_experts(make(), "w8a16", skip_layers=skip_layers)
    model.save_pretrained(tmp_path)
    model.set_experts_implementation("moe_dispatch")
    assert torch.equal(logits(type(model).from_pretrained(tmp_path, **OURS)), logits(model))


def test_stock_transformers_finds_the_experts_of_mistral_large4(tmp_path):
    floats = tiny_model("mistral_large4_text", **LATENT, first_k_dense_replace=1)
    floats.save_pretrained(tmp_path)
    type(floats).from_pretrained(tmp_path, quantization_config=MoEDispatchConfig("w8a16")).save_pretrained(tmp_path)
    assert not any(type(floats).from_pretrained(tmp_path, output_loading_info=True)[1].values())


@pytest.mark.parametrize(("name", "cause"), [("talker", "several stacks"), ("mtp", r"mtp\.layers\.0\.mlp\.experts")])
def test_what_could_not_be_loaded_is_not_saved(name, cause, tmp_path):
    model = tiny_model("mixtral")
    model.add_module(name, copy.deepcopy(model.model))
    with pytest.raises(UnsupportedError, match=cause):
        quantize_experts(model, "w8a16").save_pretrained(tmp_path)
    assert not contents(tmp_path)


def test_packed_experts_under_an_adapter_are_not_saved(tmp_path):
    peft, model = pytest.importorskip("peft"), quantize_experts(tiny_model("mixtral"), "w8a16")
    peft.get_peft_model(model, peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"]))
    with pytest.raises(UnsupportedError, match="merge_and_unload"):
        model.save_pretrained(tmp_path)


@pytest.mark.parametrize("described", [None, {"quant_method": "misspelt"}], ids=str)
def test_packed_experts_that_the_config_does_not_describe_are_refused(described, tmp_path):
    quantize_experts(tiny_model("mixtral"), "w8a16").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": described}))
    with pytest.raises(InvalidInputError, match=r"_scale.*quantization_config"):
        load(tmp_path, **OURS)


def test_scales_that_are_left_beside_floats_need_no_description(tmp_path):
    model, file = tiny_model("qwen3_moe"), tmp_path / "model.safetensors"
    model.save_pretrained(tmp_path)
    floats = load_file(file)
    weights = [name for name in floats if ".experts." in name]
    floats |= {f"{name}_scale_inv": torch.ones(1, 1) for name in weights}
    save_file(floats, file)
    assert_close(logits(load(tmp_path, **OURS)), logits(model))
    save_file(floats | {name: floats[name].to(torch.float8_e4m3fn) for name in weights}, file)
    with pytest.raises(InvalidInputError, match="quantization_config"):
        load(tmp_path, **OURS)


def test_packed_layers_that_the_model_lacks_need_no_description(tmp_path):
    """A float model's files may keep a packed layer for speculative decoding."""
    quantize_experts(tiny_model("mixtral"), "w8a16", skip_layers=[0]).save_pretrained(tmp_path)
    config = tiny_model("mixtral", num_hidden_layers=1).config
    assert not load(tmp_path, config=config, **OURS, output_loading_info=True)[1]["missing_keys"]


@pytest.mark.parametrize("part", ["", "model.layers.1.mlp.experts"])
def test_a_save_that_fails_leaves_what_was_there(part, tmp_path, monkeypatch):
    model = tiny_model("mixtral")
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    before, stock, written = contents(tmp_path), transformers.modeling_utils.safe_save_file, []
    quantize_experts(model.get_submodule(part), "fp8")

    def fill_the_disk(*arguments, **options):
        if written:
            raise OSError("No space left on device")
        written.append(stock(*arguments, **options))

    with monkeypatch.context() as patches, pytest.raises(OSError, match="No space"):
        patches.setattr(transformers.modeling_utils, "safe_save_file", fill_the_disk)
        model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert written and contents(tmp_path) == before
    with pytest.raises(InvalidInputError, match="is a file"):
        model.save_pretrained(tmp_path / "config.json")
    with pytest.raises(UnsupportedError, match="variant"):
        model.save_pretrained(tmp_path, variant="packed")
    model.save_pretrained(tmp_path)
    assert_close(logits(load(tmp_path, **OURS)), logits(model))


def test_two_methods_are_not_saved_as_one(tmp_path):
    model = tiny_model("mixtral")
    model.hf_quantizer = transformers.quantizers.AutoHfQuantizer.from_config(transformers.FineGrainedFP8Config())
    with pytest.raises(UnsupportedError, match="one method"):
        quantize_experts(model, "w4a16").save_pretrained(tmp_path)
    assert not contents(tmp_path)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4_text", "nemotron_h"])
def test_counts_its_parameters_and_dequantizes(family, tmp_path):
    floats = tiny_model(family)
    floats.save_pretrained(tmp_path / "floats")
    model = load(tmp_path / "floats", quantization_config=MoEDispatchConfig("w4a16"), device_map=str(DEVICE))
    assert model.is_quantized and model.num_parameters() == floats.num_parameters()
    assert all(tensor.numel() for tensor in model.parameters())
    assert not [name for part in model.modules() for name in vars(part) if callable(getattr(type(part), name, None))]
    wanted = logits(model)
    assert model.dequantize() is model and not model.is_quantized and not packed_modules(model)
    model.set_experts_implementation("eager")
    model.save_pretrained(tmp_path / "again")
    for plain in (model, load(tmp_path / "again").to(DEVICE)):
        assert_close(logits(plain), wanted)
    names = [load_names(tmp_path / name) for name in ("floats", "again")]
    assert names[0] == names[1]


def load_names(folder):
    return transformers.modeling_utils.load_state_dict(str(folder / "model.safetensors")).keys()


def test_a_llama4_block_compiles_whole():
    block, hidden = quantize_experts(tiny_model("llama4_text"), "w4a16").model.layers[0].feed_forward, normal(1, 5, 64)
    torch.testing.assert_close(torch.compile(block, fullgraph=True, backend="aot_eager")(hidden), block(hidden))


def test_generates_with_a_static_cache_and_compiles_whole(tmp_path):
    tiny_model("qwen3_moe", num_hidden_layers=1).save_pretrained(tmp_path)
    model = load(tmp_path, quantization_config=MoEDispatchConfig("w4a16"), device_map=str(DEVICE))
    prompt, options = torch.tensor([[5, 6, 7]], device=DEVICE), {"min_new_tokens": 4, "max_new_tokens": 4}
    graphs = []
    compiling = CompileConfig(fullgraph=True, mode=None, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    compiling._compile_all_devices = True
    static = model.generate(prompt, **options, cache_implementation="static", compile_config=compiling)
    assert torch.equal(static, model.generate(prompt, **options))
    assert len(graphs) == 1 and "moe_dispatch.run" in graphs[0].code
