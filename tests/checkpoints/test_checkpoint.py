"""`Checkpoint` reads a whole model from tensors in memory, as `load` reads a layer from files."""

import pytest
import torch

from moe_dispatch import Activation, InvalidInputError, UnsupportedError, load
from moe_dispatch.checkpoints import Checkpoint
from tests.checkpoints import writers
from tests.checkpoints.test_formats import CASES
from tests.checkpoints.writers import BLOCK

LINEAR = "model.layers.0.self_attn.o_proj"


def in_memory(written):
    described = written.files.get("hf_quant_config.json", {}).get("quantization")
    return Checkpoint({"quantization_config": described} | written.config, written.tensors)


@pytest.mark.parametrize("case", CASES)
def test_tensors_in_memory_give_what_files_give(case, tmp_path):
    written = CASES[case][0]()
    weights, wanted = in_memory(written).read_experts(1), load(written.save(tmp_path), 1)
    assert weights.spec() == wanted.spec()
    for tensor, other in zip(weights.tensors(), wanted.tensors(), strict=True):
        assert torch.equal(tensor.float(), other.float())
    assert in_memory(written).read_experts(1, device="meta").w2.shape == wanted.w2.shape

    first = f"{BLOCK}experts.0.down_proj"
    linear = {name.replace(first, LINEAR): t for name, t in written.tensors.items() if name.startswith(first)}
    beside = {f"{LINEAR}.bias": torch.ones(3), f"{LINEAR}.k_scale": torch.ones(()), "lm_head.weight": torch.ones(2, 2)}
    experts, written.tensors = set(written.tensors), written.tensors | linear | beside
    checkpoint = in_memory(written)
    assert checkpoint.blocks == {1: BLOCK} and checkpoint.is_packed(1)
    assert set(checkpoint.expert_names(1)) == experts
    assert checkpoint.quantized_linears() == {LINEAR: list(linear)}
    assert torch.equal(checkpoint.decode(LINEAR, torch.float32), wanted.w2.decode(0))


def test_shared_experts_are_linears_and_the_meta_device_counts_the_routed():
    checkpoint = in_memory(writers.compressed("W4A16", shared=1))
    assert set(checkpoint.quantized_linears()) == {f"{BLOCK}shared_experts.{name}" for name in writers.PROJECTIONS}
    assert checkpoint.decode(f"{BLOCK}shared_experts.up_proj").dtype == torch.bfloat16
    assert checkpoint.read_experts(1, device="meta").nbytes == checkpoint.read_experts(1).nbytes
    with pytest.raises(InvalidInputError, match="no quantized linear 'lm_head'"):
        checkpoint.decode("lm_head")


def test_the_callers_activation_stands_in_for_an_unknown_familys():
    written = writers.unquantized()
    written.config |= {"model_type": "novel", "swiglu_limit": 3.0, "hidden_size": 8}
    checkpoint = in_memory(written)
    assert not checkpoint.is_packed(1)
    with pytest.raises(UnsupportedError, match="swiglu_limit"):
        checkpoint.read_experts(1)
    assert checkpoint.read_experts(1, activation=Activation(limit=3.0)).activation.limit == 3
    written.tensors[f"{BLOCK}experts.act_fn.alpha"] = torch.ones(())
    assert in_memory(written).read_experts(1, activation=torch.tanh).activation is torch.tanh
    assert len(in_memory(written).expert_names(1)) == len(written.tensors) - 1
