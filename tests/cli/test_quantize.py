"""Tests `moe-dispatch quantize`, and who reads the folders that it writes."""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, conversion_mapping

from moe_dispatch import Format, load
from moe_dispatch.checkpoints import Checkpoint, conversion
from tests.checkpoints import writers
from tests.checkpoints.test_families import SIZES
from tests.cli.test_cli import command  # noqa: F401
from tests.support.models import tiny_llama4_composite
from tests.support.pages import ROOT, examples

FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 128},
    "granitemoe": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16},
    "llama4_text": {"num_local_experts": 4, "head_dim": 16, "intermediate_size_mlp": 16},
}


def saved(folder, family="mixtral"):
    config = AutoConfig.for_model(family, **SIZES | FAMILIES[family] | {"hidden_size": 256, "intermediate_size": 128})
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "floats")
    return folder / "floats"


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@pytest.fixture
def quantize(command, tmp_path):  # noqa: F811
    return lambda source, *options: command("quantize", source, tmp_path / "packed", "--device", "cpu", *options)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_experts_are_quantized_and_all_else_is_kept(quantize, tmp_path, monkeypatch, family):
    source, target = saved(tmp_path, family), tmp_path / "packed"
    for name in ("tokenizer.json", "templates/tools.jinja", "original/model.pth", ".git/config"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    monkeypatch.setattr(conversion, "SHARD_BYTES", 1 << 19)
    code, out, err = quantize(source, "--quant", "w4a16", "--group-size", 64, "--skip-layers", 0, "--json")
    assert (code, json.loads(out)["layers"]) == (0, [1]) and "quantizing layer 1" in err

    packed, wanted = load(target, 1), load(source, 1).quantize("w4a16", group_size=64)
    assert packed.format == Format("int4", (1, 64)) and (packed.router is None) == (wanted.router is None)
    for found, other in zip(packed.projections(), wanted.projections(), strict=True):
        assert torch.equal(found.weight.dequantize(), other.weight.dequantize())
    before, after = Checkpoint.open(source), Checkpoint.open(target)
    kept = before.tensors.keys() - set(before.expert_names(1))
    assert after.tensors.keys() - set(after.expert_names(1)) == kept and not after.is_packed(0)
    assert all(torch.equal(before.tensors[name], after.tensors[name]) for name in kept)
    others = [name for name in listing(target) if not name.startswith("model")]
    assert others == ["config.json", "generation_config.json", "templates", "templates/tools.jinja", "tokenizer.json"]
    assert len({path.stat().st_mode for path in target.glob("*.*")}) == 1


def assert_transformers_reads(folder, **options):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert model(torch.arange(3)[None]).logits.isfinite().all()
    experts = next(module.experts for module in model.model.layers[1].children() if hasattr(module, "experts"))
    if isinstance(experts, torch.nn.ModuleList):
        w13 = torch.stack([torch.cat([expert.gate_proj.weight, expert.up_proj.weight]) for expert in experts])
        found = w13, torch.stack([expert.down_proj.weight for expert in experts])
    else:
        found = experts.gate_up_proj, experts.down_proj
    for matrices, wanted in zip(found, load(folder, 1).dequantize().matrices(), strict=True):
        torch.testing.assert_close(matrices.bfloat16(), wanted, rtol=2**-7, atol=0)  # It may round the scales to bf16.


@pytest.mark.parametrize(
    "family, quant",
    [
        *(
            ("mixtral", quant)
            for quant in ("w4a16", "w4a8", "w8a16", "fp8_channel", "fp8_tensor", "fp8_w8a16", "mxfp4")
        ),
        ("qwen3_moe", "w4a16"),
        ("llama4_text", "w4a16"),
    ],
)
def test_transformers_reads_the_same_weights(quantize, tmp_path, family, quant):
    assert quantize(saved(tmp_path, family), "--quant", quant)[0] == 0
    assert_transformers_reads(tmp_path / "packed")


def test_transformers_reads_granite_as_the_manual_says(quantize, tmp_path):
    code, out, _ = quantize(saved(tmp_path, "granitemoe"), "--quant", "w4a16")
    assert code == 0 and "transformers alone can't read" in out
    with pytest.raises(ValueError, match="can't read the packed experts of granitemoe"):
        assert_transformers_reads(tmp_path / "packed")
    stock = conversion_mapping.get_checkpoint_conversion_mapping("granitemoe")
    try:
        exec(next(e.code for e in examples(ROOT / "docs/guide/checkpoints.md") if "WeightConverter" in e.code), {})
        assert_transformers_reads(tmp_path / "packed", transformers_weights=None)
    finally:
        conversion_mapping.register_checkpoint_conversion_mapping("granitemoe", stock, overwrite=True)


def test_the_language_model_of_a_composite_loads_by_itself(quantize, tmp_path):
    tiny_llama4_composite().bfloat16().save_pretrained(tmp_path / "floats")
    assert quantize(tmp_path / "floats", "--quant", "w8a16")[0] == 0
    _, report = transformers.Llama4ForCausalLM.from_pretrained(tmp_path / "packed", output_loading_info=True)
    assert not report["missing_keys"]


def test_transformers_finds_the_shards_and_removes_them_when_it_saves_there(quantize, tmp_path):
    source, target = saved(tmp_path), tmp_path / "packed"
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"transformers_weights": "model.safetensors"}))
    assert quantize(source, "--quant", "w4a16")[0] == 0
    assert_transformers_reads(target)
    AutoModelForCausalLM.from_pretrained(source).save_pretrained(target)
    assert [path.name for path in target.glob("*.safetensors")] == ["model.safetensors"]


def test_an_empty_target_is_filled_and_not_replaced(quantize, tmp_path, monkeypatch):
    """It may be a mounted volume, or the working directory."""
    source = writers.unquantized().save(tmp_path / "floats")
    (tmp_path / "packed").mkdir()
    monkeypatch.chdir(tmp_path / "packed")
    assert quantize(source, "--quant", "fp8")[0] == 0
    assert load(".", 1).format and not [name for name in os.listdir() if name.startswith(".")]


def test_experts_of_another_size_are_refused_in_any_piece(quantize, tmp_path):
    written, narrow = writers.unquantized(), writers.unquantized(intermediate=64)
    written.tensors |= {name: tensor for name, tensor in narrow.tensors.items() if ".experts.2." in name}
    code, _, err = quantize(written.save(tmp_path / "floats"), "--quant", "w8a16")
    assert code == 2 and "experts.2 has" in err


def test_an_unknown_family_keeps_its_names(quantize, tmp_path):
    written = writers.as_mixtral(writers.unquantized())
    written.config |= {"model_type": "novel", "swiglu_limit": 3.0}
    assert quantize(written.save(tmp_path / "floats"), "--quant", "fp8")[0] == 0
    assert written.tensors.keys() < Checkpoint.open(tmp_path / "packed").tensors.keys()


@pytest.mark.parametrize(
    "options, message",
    [
        (("--quant", "int4"), "w4a16"),
        (("--quant", "fp8", "--group-size", 64), "group_size must be None for fp8"),
        (("--quant", "fp8", "--skip-layers", "first"), "must be numbers and ranges"),
        (("--quant", "fp8", "--skip-layers", "5-9"), "has 5-9, but experts are in 1"),
        (("--quant", "fp8", "--skip-layers", "0-1"), "leaves no layer"),
    ],
)
def test_wrong_options_are_refused(quantize, tmp_path, options, message):
    code, _, err = quantize(writers.unquantized().save(tmp_path / "floats"), *options)
    assert code == 2 and message in err and not (tmp_path / "packed").exists()


def test_a_quantized_source_and_a_used_target_are_refused(quantize, tmp_path):
    assert "has a quantization_config" in quantize(writers.gptq().save(tmp_path / "gptq"), "--quant", "fp8")[2]
    source = writers.unquantized().save(tmp_path / "packed")
    assert "is no empty folder" in quantize(source, "--quant", "fp8")[2]
    assert listing(source) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize("fault", ["not finite", "No space left"])
def test_a_failure_leaves_what_was_there(quantize, tmp_path, monkeypatch, fault):
    def fill_the_disk(shard, path, metadata):
        save_file(shard, path, metadata)
        raise OSError("No space left")

    source = saved(tmp_path)
    if fault == "not finite":
        tensors = load_file(source / "model.safetensors")
        tensors["model.layers.1.block_sparse_moe.experts.3.w2.weight"][0, 0] = torch.nan
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, source / "model.safetensors")
    else:
        monkeypatch.setattr(conversion, "save_file", fill_the_disk)
    (tmp_path / "packed").mkdir()
    before = listing(tmp_path)
    code, _, err = quantize(source, "--quant", "w4a16")
    assert code == 2 and fault in err and listing(tmp_path) == before


MEASURE = r"""
import pathlib, re, sys
from moe_dispatch.cli import app

def status(key):
    return 1024 * int(re.search(key + r":\s+(\d+)", pathlib.Path("/proc/self/status").read_text())[1])

before = status("VmRSS")
app(sys.argv[1:], standalone_mode=False)
print(status("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_follows_one_layer_and_not_the_model(tmp_path):
    matrix, layers = torch.ones(512, 1024, dtype=torch.bfloat16), 3
    shapes = {"gate_proj": matrix, "up_proj": matrix, "down_proj": matrix.mT}
    tensors = {
        f"model.layers.{layer}.mlp.experts.{expert}.{name}.weight": weight
        for layer in range(layers)
        for expert in range(32)
        for name, weight in shapes.items()
    }
    source = writers.Checkpoint(writers.model_config() | {"n_routed_experts": 32}, tensors).save(tmp_path / "floats")
    arguments = ["quantize", source, tmp_path / "packed", "--quant", "w4a16", "--device", "cpu"]
    printed = subprocess.run([sys.executable, "-c", MEASURE, *arguments], check=True, stdout=subprocess.PIPE).stdout
    assert int(printed.split()[-1]) < 32 * 3 * matrix.nbytes + (128 << 20)  # the second is for temporaries
