"""What we write is read back by us, by compressed-tensors and by transformers."""

import json
import re

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from safetensors.torch import save_file

from moe_dispatch import ExpertWeights, Format, InvalidInputError, QuantizedTensor, UnsupportedError, load, route
from moe_dispatch.checkpoints import Checkpoint, quantization_config, quantize_to_save, write_experts
from moe_dispatch.quant.schemes import SCHEMES
from moe_dispatch.quant.tensor import quantize
from tests.checkpoints import writers
from tests.checkpoints.test_checkpoint import in_memory
from tests.checkpoints.test_formats import CASES
from tests.checkpoints.writers import BLOCK, PROJECTIONS, E, H, I

CONFIG = writers.model_config()


def floats(hidden=H, intermediate=I, **options):
    w13, w2 = torch.randn(E, 2 * intermediate, hidden), torch.randn(E, hidden, intermediate)
    return ExpertWeights(w13.bfloat16(), w2.bfloat16(), **options)


def in_format(format, **options):
    weights = floats(**options)
    return weights.with_matrices([quantize(matrices, format) for matrices in weights.matrices()])


def assert_read_back(weights, folder, config=CONFIG):
    """Returns the tensors and their description."""
    tensors = write_experts(weights, BLOCK, config)
    described = quantization_config({BLOCK: weights.to("meta")}, config)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": described}))
    read = load(folder, 1)
    assert read.scheme(None) == weights.scheme(None)
    rtol = 3e-7 * weights.format.has_global_scale  # It is stored as its reciprocal.
    for found, wanted in zip(read.projections(), weights.projections(), strict=True):
        values = (side.weight.dequantize(torch.float32) for side in (found, wanted))
        torch.testing.assert_close(*values, rtol=rtol, atol=0)
        torch.testing.assert_close(found.bias, wanted.bias, rtol=0, atol=0)
        torch.testing.assert_close(found.input_scale, wanted.input_scale, rtol=rtol, atol=0)
    return tensors, described


def assert_compressed_tensors_decodes(weights, tensors, described):
    (scheme,) = QuantizationConfig.model_validate(described).config_groups.values()
    for name, projection in zip(PROJECTIONS, weights.projections(), strict=True):
        module = f"{BLOCK}experts.2.{name}."
        own = {key.removeprefix(module): tensor for key, tensor in tensors.items() if key.startswith(module)}
        decoded = BaseCompressor.get_value_from_registry(scheme.format).decompress(own, scheme)["weight"]
        wanted = projection.weight.decode(2)
        torch.testing.assert_close(decoded.float(), wanted, rtol=2 * torch.finfo(decoded.dtype).eps, atol=1e-7)


@pytest.mark.parametrize("case", CASES)
def test_every_format_that_loads_is_saved(case, tmp_path):
    weights = in_memory(CASES[case][0]()).read_experts(1)
    assert_compressed_tensors_decodes(weights, *assert_read_back(weights, tmp_path))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("quant", SCHEMES)
def test_every_scheme_is_saved_with_biases(quant, interleaved, tmp_path):
    sample = (torch.randn(8, H).bfloat16(), route(torch.randn(8, E), E)) if SCHEMES[quant].static else None
    weights = floats(interleaved=interleaved, bias13=torch.randn(E, 2 * I), bias2=torch.randn(E, H))
    weights = weights.quantize(quant, calibration=sample)
    tensors, described = assert_read_back(weights, tmp_path)
    if quant != "w12a16":  # It has only our form.
        assert_compressed_tensors_decodes(weights, tensors, described)


@pytest.mark.parametrize("options", [{"interleaved": True}, {"intermediate": 192}])
def test_blocks_that_span_gate_and_up_are_lowered(options, tmp_path):
    weights = in_format(Format("e4m3", (128, 128)), **{"intermediate": 128} | options)
    assert_compressed_tensors_decodes(weights, *assert_read_back(weights, tmp_path))


@pytest.mark.parametrize(
    "format", [Format("int4", (1, 96)), Format("int8", (None, 32)), Format("e2m1", (1, 64), "e8m0")], ids=str
)
def test_other_formats_get_our_own_form_with_a_version(format, tmp_path):
    tensors, described = assert_read_back(in_format(format), tmp_path)
    assert (described["quant_method"], described["version"]) == ("moe_dispatch", 1)
    with pytest.raises(UnsupportedError, match="version is 2; this release reads 1"):
        Checkpoint(CONFIG | {"quantization_config": described | {"version": 2}}, tensors)


def test_damage_to_our_own_form_is_named(tmp_path):
    tensors, described = assert_read_back(floats().quantize("w12a16"), tmp_path)
    config, name = CONFIG | {"quantization_config": described}, f"{BLOCK}experts.2.down_proj.weight_packed"
    with pytest.raises(InvalidInputError, match=f"{name} has rows of {I * 3 // 2 + 1} bytes"):
        Checkpoint(config, tensors | {name: torch.nn.functional.pad(tensors[name], (0, 1))}).read_experts(1)
    described["config_groups"]["group_0"]["quant"] = "w4a16"
    with pytest.raises(UnsupportedError, match=r'group_0\.quant is "w4a16"; it can.t run'):
        Checkpoint(config, tensors).read_experts(1)


def test_a_wide_shared_expert_in_12_bits_is_cut_in_each_plane(tmp_path):
    routed, wide = floats().quantize("w12a16"), floats(intermediate=2 * I).quantize("w12a16")
    tensors, described = write_experts(routed, BLOCK, CONFIG), quantization_config({BLOCK: routed}, CONFIG)
    for name, tensor in write_experts(wide, BLOCK, CONFIG).items():
        tensors.setdefault(name.replace("experts.0.", "shared_experts."), tensor)
    described["config_groups"]["group_0"]["targets"].append(r"re:.*shared_experts\.")
    config = CONFIG | {"n_shared_experts": 2, "quantization_config": described | {"ignore": []}}
    read = load(writers.Checkpoint(config, tensors, {}).save(tmp_path), 1, shared=True)
    assert torch.equal(torch.cat([*read.w2.dequantize()[E:]], 1), wide.w2.dequantize()[0])


@pytest.mark.parametrize("group_size", [64, 96])
def test_layers_may_differ_in_format(group_size):
    layers = {"model.layers.1.mlp.": floats().quantize("fp8")}
    layers["model.layers.11.mlp."] = floats().quantize("w4a16", group_size=group_size)
    tensors = {name: t for block in layers for name, t in write_experts(layers[block], block, CONFIG).items()}
    checkpoint = Checkpoint(CONFIG | {"quantization_config": quantization_config(layers, CONFIG)}, tensors)
    assert [checkpoint.read_experts(n).format for n in (1, 11)] == [weights.format for weights in layers.values()]


def test_the_config_targets_only_the_experts_that_are_given():
    described = quantization_config({BLOCK: floats().quantize("w4a16")}, CONFIG)
    (target,), (ignored,) = described["config_groups"]["group_0"]["targets"], described["ignore"]
    ours = ["model.layers.1.block_sparse_moe.experts.0.w1", "language_model.model.layers.1.experts.12.up_proj"]
    others = ["lm_head", f"{BLOCK}gate", f"{BLOCK}shared_experts.up_proj", "model.layers.11.mlp.experts.0.w1"]
    for name in (*ours, *others, "mtp.layers.1.mlp.experts.0.up_proj"):
        assert bool(re.match(target[3:], name)) == (name in ours) != bool(re.match(ignored[3:], name))


def test_nvfp4_is_called_compressed_tensors_only_if_gate_and_up_share_a_global_scale(tmp_path):
    weights = floats()
    weights.w13[:, :I] *= 3
    assert quantization_config({BLOCK: weights.quantize("nvfp4")}, CONFIG)["quant_method"] == "moe_dispatch"
    assert assert_read_back(quantize_to_save(weights, "nvfp4"), tmp_path)[1]["quant_method"] == "compressed-tensors"
    assert quantization_config({BLOCK: load(tmp_path, 1)}, CONFIG)["quant_method"] == "compressed-tensors"


def test_mixtral_gets_its_own_names():
    tensors = write_experts(floats().quantize("w4a16"), BLOCK, {"model_type": "mixtral"})
    assert "model.layers.1.block_sparse_moe.experts.2.w3.weight_packed" in tensors


@pytest.mark.parametrize("interleaved", [False, True])
def test_gpt_oss_gets_its_own_mxfp4(interleaved, tmp_path):
    weights = floats(interleaved=interleaved, bias13=torch.randn(E, 2 * I), bias2=torch.randn(E, H)).quantize("mxfp4")
    tensors, described = assert_read_back(weights, tmp_path, {"model_type": "gpt_oss", "num_local_experts": E})
    assert described["quant_method"] == "mxfp4"
    assert tensors[f"{BLOCK}experts.gate_up_proj_blocks"].shape == (E, 2 * I, H // 32, 16)


def test_what_is_no_whole_packed_layer_is_refused():
    packed = floats().quantize("w4a16")
    for weights, cause in ((floats(), "must be quantized"), (packed.shard(0, 3), "all the routed experts")):
        with pytest.raises(InvalidInputError, match=f"{BLOCK}experts .*{cause}"):
            write_experts(weights, BLOCK, CONFIG)
    with pytest.raises(InvalidInputError, match="block must be a name such as"):
        write_experts(packed, "mlp", CONFIG)
    far = torch.full_like(packed.w2.scales, 9, dtype=torch.int8)
    packed.w2 = QuantizedTensor(packed.w2.data, packed.w2.scales, packed.format, zero_points=far)
    with pytest.raises(UnsupportedError, match=r"experts\.0\.down_proj has a zero point outside"):
        write_experts(packed, BLOCK, CONFIG)


def test_group_sizes_are_checked():
    assert floats().quantize("w8a16", group_size=64).format == Format("int8", (1, 64))
    for weights, quant, size in (
        (floats(), "nvfp4", 64),
        (floats(), "w4a16", 0),
        (floats().quantize("w4a16"), "w4a16", 64),
    ):
        with pytest.raises(InvalidInputError, match="group_size"):
            weights.quantize(quant, group_size=size)
