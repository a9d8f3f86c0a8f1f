"""Whole models learn as they do with `eager` experts."""

import os
import runpy
import subprocess
import sys
from functools import partial

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import PreTrainedTokenizerFast, Trainer, TrainingArguments

from moe_dispatch.runtime import registry
from moe_dispatch.transformers import quantize_experts
from tests.support.backends import DEVICE
from tests.support.models import count_calls, tiny_model
from tests.support.pages import ROOT
from tests.support.training import TOKENS, assert_same_steps, learned, train, trainable_model

pytestmark = pytest.mark.filterwarnings("ignore:'pin_memory'")
packed_or_not = pytest.mark.parametrize("quant", [None, "w4a16"])


def eager_steps(family, quant=None, **options):
    return train(trainable_model(family, quant, "eager"), **options)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4_text", "nemotron_h", "deepseek_v3", "qwen3_moe"])
def test_parameters_follow_eager(family, on_the_reference, monkeypatch):
    calls = count_calls(monkeypatch, registry.installed().backends["torch"])
    wanted = eager_steps(family, momentum=0.9)
    assert not calls
    assert_same_steps(train(trainable_model(family), momentum=0.9), wanted)
    assert len(calls) == 2 * len(TOKENS)


@packed_or_not
def test_a_fused_optimizer_is_followed(quant):
    options = {"optimizer": torch.optim.AdamW, "fused": True, "lr": 0.01, "eps": 1e-3}  # A tiny eps amplifies noise.
    assert_same_steps(train(trainable_model("mixtral", quant), **options), eager_steps("mixtral", quant, **options))


@packed_or_not
def test_gradient_checkpointing_changes_no_bit(quant):
    wanted = train(trainable_model("gpt_oss", quant))
    for use_reentrant in (False, True):
        model = trainable_model("gpt_oss", quant)
        model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
        torch.testing.assert_close(train(model), wanted, rtol=0, atol=0)


@packed_or_not
def test_autocast_multiplies_in_bf16(quant, on_the_reference, monkeypatch):
    """Every token takes every expert, so that no rounding changes a choice."""
    make = partial(trainable_model, "mixtral", quant, num_local_experts=3)
    wanted, model = train(make(), lr=0.01), make()
    calls = count_calls(monkeypatch, registry.installed().backends["torch"])
    got = train(model, torch.autocast(DEVICE.type, torch.bfloat16)(model), lr=0.01)
    assert {call.hidden.dtype for call in calls} == {torch.bfloat16}
    for name in [name for name in wanted if ".experts." in name]:  # some dozens of roundings of 2**-8, in quadrature
        assert (got[name] - wanted[name]).norm() < 2.0**-5 * wanted[name].norm()


def test_an_adapted_model_compiles_into_one_graph():
    make = partial(trainable_model, "mixtral", "w4a16", num_hidden_layers=1)
    model, counter = make(), CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    assert_same_steps(train(model, torch.compile(model, backend=counter, fullgraph=True)), train(make()))
    assert counter.frame_count == 1


@pytest.mark.parametrize("kind", ["adapter", "attention", "own names"])
def test_trainer_resumes_a_packed_model(kind, tmp_path):
    def run(checkpoint=None):
        family = "mixtral" if kind == "own names" else "qwen3_moe"
        model = trainable_model(family, "w4a16" if kind == "adapter" else None)
        model = model if kind == "adapter" else quantize_experts(model, "w8a16")
        if kind == "own names":  # Otherwise `Trainer` passes over Mixtral's router, as the manual says.
            model.save_pretrained = partial(model.save_pretrained, save_original_format=False)
        rows, before = [{"input_ids": row, "labels": row} for row in TOKENS.flatten(0, 1)], learned(model)
        settings = TrainingArguments(tmp_path, max_steps=2, save_steps=1, learning_rate=0.01, disable_tqdm=True)
        Trainer(model, settings, train_dataset=rows).train(checkpoint)
        return {name: tensor - before[name] for name, tensor in learned(model).items()}

    wanted = run()
    assert_same_steps(run(str(tmp_path / "checkpoint-1")), wanted)


def test_the_qlora_example_learns_as_decoded_floats_do(tmp_path):
    tiny_model("granitemoe", hidden_size=128, intermediate_size=128, initializer_range=0.2).save_pretrained(tmp_path)
    words = Tokenizer(models.WordLevel({str(number): number for number in range(96)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    (tmp_path / "text").write_text(" ".join(map(str, range(3, 19))))
    main = runpy.run_path(ROOT / "docs" / "examples" / "qlora.py")["main"]
    words = [str(tmp_path / name) for name in ("", "text", "adapter")]
    words += ["--dtype=float32", "--steps=5", "--length=8", "--learning-rate=0.002"]
    losses = main(words)
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()
    assert losses[-1] < 0.8 * losses[0] and losses == pytest.approx(main([*words, "--decoded"]), rel=1e-3)


def test_ddp_and_fsdp2_match_one_process(tmp_path):
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = ["timeout", "300", sys.executable, "-m", "tests.support.training", tmp_path / "store"]
    result = subprocess.run(command, env=variables, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0 and result.stdout.count("matches") == 6, result.stdout + result.stderr
