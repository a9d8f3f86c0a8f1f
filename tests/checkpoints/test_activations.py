"""Activations are never rounded more coarsely than the checkpoint asks."""

import pytest
import torch

from moe_dispatch import explain, load, run
from tests.checkpoints import writers
from tests.checkpoints.test_formats import STATIC_FP8, nvfp4, static_fp8
from tests.checkpoints.writers import BLOCK, PROJECTIONS, E, H, compressed

FP8_IN_GROUPS = {"num_bits": 8, "type": "float", "strategy": "group", "dynamic": True}


def with_inputs(preset, inputs):
    checkpoint = compressed(preset)
    checkpoint.config["quantization_config"]["config_groups"]["group_0"]["input_activations"] = inputs
    return checkpoint


def described(checkpoint, **changes):
    checkpoint.config["quantization_config"] |= changes
    return checkpoint


def mixed(checkpoint, algorithm):
    layers = {f"{BLOCK}experts": {"quant_algo": algorithm}}
    checkpoint.config["quantization_config"] = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    return checkpoint


def through(weights, expert, hidden):
    return run(hidden, weights, (torch.ones(len(hidden), 1), torch.full((len(hidden), 1), expert)))


UNQUANTIZED = {
    "CT fp8 tensor": lambda: with_inputs("FP8", None),
    "CT fp8 channel": lambda: with_inputs("FP8_DYNAMIC", None),
    "CT fp8 block": lambda: with_inputs("FP8_BLOCK", None),
    "CT fp8, 16-bit inputs": lambda: with_inputs("FP8_DYNAMIC", STATIC_FP8 | {"num_bits": 16, "dynamic": True}),
    "CT fp8, narrow groups": lambda: with_inputs("FP8_BLOCK", FP8_IN_GROUPS | {"group_size": 32}),
    "CT int8, groups": lambda: with_inputs("W8A8", FP8_IN_GROUPS | {"type": "int", "group_size": 32}),
    "CT nvfp4, fp8 inputs": lambda: with_inputs("NVFP4", STATIC_FP8),
    "fp8, narrow blocks": lambda: writers.transformers_fp8(weight_block_size=(32, 32)),
    "ModelOpt fp8, no input scales": lambda: writers.modelopt(writers.transformers_fp8(weight_block_size=None), "FP8"),
    "ModelOpt mixed, fp8 weights": lambda: mixed(static_fp8(), "W8A16_FP8"),
    "ModelOpt mixed, int4 weights": lambda: mixed(writers.w4afp8(), "W4A16_AWQ"),
    "ModelOpt mixed, nvfp4 with fp8 inputs": lambda: mixed(nvfp4(), "W4A8_NVFP4_FP8"),
    "nvfp4 weights under fp8": lambda: nvfp4({"quant_method": "fp8", "moe_quant_algo": "W4A16_NVFP4"}),
}


@pytest.mark.parametrize("case", UNQUANTIZED)
def test_activations_stay_unquantized_where_no_scheme_is_as_fine_as_the_config(tmp_path, case):
    weights, hidden = load(UNQUANTIZED[case]().save(tmp_path), 1), torch.randn(8, H)
    assert weights.input_scales is None and weights.scheme(None).activations is None
    assert explain(weights, tokens=4096, k=2, device="sm90").activation_format is None
    wanted = through(weights.dequantize(torch.float32), 1, hidden)
    assert (through(weights, 1, hidden) - wanted).norm() < 1e-5 * wanted.norm()


@pytest.mark.parametrize(
    "write",
    [
        lambda: described(static_fp8(), activation_scheme="dynamic"),
        lambda: with_inputs("FP8", STATIC_FP8 | {"strategy": "token", "dynamic": True}),
    ],
)
def test_stored_input_scales_are_unused_if_the_config_says_dynamic(tmp_path, write):
    weights = load(write().save(tmp_path), 1)
    assert weights.input_scales is None and weights.scheme(None).name == "fp8_tensor"


def with_input_scales(checkpoint, scales):
    for expert, scale in enumerate(scales):
        checkpoint.tensors |= {
            f"{BLOCK}experts.{expert}.{name}.input_scale": torch.tensor(scale) for name in PROJECTIONS
        }
    return checkpoint


@pytest.mark.parametrize("write", [static_fp8, lambda: writers.modelopt(nvfp4(), "NVFP4")], ids=["fp8", "nvfp4"])
def test_an_experts_result_depends_on_no_other_experts_scale(tmp_path, write):
    checkpoint, hidden = write(), torch.randn(8, H)
    first, second = (
        through(load(with_input_scales(checkpoint, [other, 1e-2, 1e-2]).save(tmp_path), 1), 1, hidden)
        for other in (1e3, 2e-2)
    )
    assert torch.equal(first, second)


def test_input_scales_are_one_value_only_if_the_experts_that_were_read_agree(tmp_path):
    checkpoint = with_input_scales(static_fp8(), [4.0, 0.5, 0.5])
    checkpoint.tensors[f"{BLOCK}experts.2.up_proj.input_scale"] = torch.tensor(0.25)
    checkpoint.save(tmp_path)
    assert [scales.tolist() for scales in load(tmp_path, 1, experts=[2, 0]).input_scales] == [[0.5, 4.0]] * 2
    assert [scales.tolist() for scales in load(tmp_path, 1, experts=[1, 2]).input_scales] == [0.5] * 2
    assert [scales.shape for scales in load(tmp_path, 1, device="meta").input_scales] == [(E,)] * 2


def test_nvfp4_keeps_its_static_scales_if_only_those_of_w2_differ(tmp_path):
    checkpoint = with_input_scales(writers.modelopt(nvfp4(), "NVFP4"), [0.5] * E)
    checkpoint.tensors[f"{BLOCK}experts.0.down_proj.input_scale"] = torch.tensor(2.0)
    weights = load(checkpoint.save(tmp_path), 1)
    assert [scales.tolist() for scales in weights.input_scales] == [0.5, [2.0, 0.5, 0.5]]
    assert "static_scales" in explain(weights, tokens=8, k=2).problem.features


def test_an_expert_that_calibration_never_reached_is_scaled_dynamically(tmp_path):
    assert load(with_input_scales(static_fp8(), [0.0, 0.5, 0.5]).save(tmp_path), 1).input_scales is None
