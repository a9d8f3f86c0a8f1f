"""Loading takes linear work below the limits, and refuses at once above them."""

import itertools
import sys

import pytest
import torch

from moe_dispatch import InvalidInputError, load
from moe_dispatch.checkpoints import config as config_module
from tests.checkpoints import writers
from tests.checkpoints.writers import BLOCK, PROJECTIONS

INT8 = {"weights": {"num_bits": 8, "strategy": "channel"}}
PACKED = {
    "float": {"weight": torch.ones(16, 16)},
    "int8": {"weight": torch.ones(16, 16, dtype=torch.int8), "weight_scale": torch.ones(16, 1)},
    "nvfp4": writers.nvfp4_matrix(torch.ones(16, 16))[0],
}


def layer_of(count, kind, describe=lambda modules: None):
    modules = [f"{BLOCK}experts.{expert}.{name}" for expert in range(count) for name in PROJECTIONS]
    tensors = {f"{module}.{suffix}": tensor for module in modules for suffix, tensor in PACKED[kind].items()}
    return writers.Checkpoint(writers.model_config(describe(modules)) | {"n_routed_experts": count}, tensors)


def listed_by_modelopt(modules):
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": {name: {"quant_algo": "NVFP4"} for name in modules}}


def listed_in_groups(targets):
    groups = {"experts": INT8 | {"targets": targets}, "others": INT8 | {"targets": ["re:.*attn"]}}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


def with_wide_shared_expert(count):
    checkpoint = layer_of(1, "int8", lambda modules: listed_in_groups(["Linear"]))
    for name in PROJECTIONS:
        shape = (16, 16 * count) if name == "down_proj" else (16 * count, 16)
        checkpoint.tensors[f"{BLOCK}shared_experts.{name}.weight"] = torch.ones(shape, dtype=torch.int8)
        checkpoint.tensors[f"{BLOCK}shared_experts.{name}.weight_scale"] = torch.ones(shape[0], 1)
    return checkpoint


def work_of_loading(folder, monkeypatch, **options):
    """Counts the loader's lines that run, the JSON items that it validates and the values that it checks."""
    work, validate, isfinite = [0], config_module.validate, torch.Tensor.isfinite

    def add(amount, result):
        work[0] += amount
        return result

    def trace(frame, event, _):
        return add(1, trace) if "checkpoints" in frame.f_globals["__name__"].split(".")[1:2] else None

    def counted(value, *rest):
        return add(len(value) if isinstance(value, dict | list) else 0, validate(value, *rest))

    before = sys.gettrace()
    with monkeypatch.context() as patch:
        patch.setattr(config_module, "validate", counted)
        patch.setattr(torch.Tensor, "isfinite", lambda tensor: add(tensor.numel(), isfinite(tensor)))
        sys.settrace(trace)
        try:
            load(folder, 1, **options)
        finally:
            sys.settrace(before)
    return work[0]


@pytest.mark.parametrize(
    "write, shared",
    [
        (lambda count: layer_of(count, "float"), False),
        (lambda count: layer_of(count, "nvfp4", listed_by_modelopt), False),
        (lambda count: layer_of(count, "int8", listed_in_groups), False),
        (with_wide_shared_expert, True),
    ],
    ids=["experts", "quantized_layers", "targets", "shared"],
)
def test_the_work_is_linear_in_the_experts(tmp_path, monkeypatch, write, shared):
    few, more, most = (work_of_loading(write(n).save(tmp_path), monkeypatch, shared=shared) for n in (16, 32, 64))
    assert 0 < most - more <= 2.05 * (more - few)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"n_routed_experts": 65537}, "n_routed_experts.*65536"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [10**9] * 2}}, "block_size.*16384"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 10**9}}, "group_size.*16384"),
        ({"quantization_config": {"quant_method": "w4afp8", "group_size": 10**9}}, "group_size.*16384"),
        ({"quantization_config": listed_in_groups([f"re:{n}" for n in range(1024)])}, "1025 patterns.*1024"),
    ],
)
def test_a_config_past_a_limit(tmp_path, changes, message):
    checkpoint = layer_of(1, "int8")
    checkpoint.config |= changes
    with pytest.raises(InvalidInputError, match=message):
        load(checkpoint.save(tmp_path), 1)


def test_json_that_is_too_deep_or_too_long(tmp_path):
    layer_of(1, "float").save(tmp_path)
    (tmp_path / "config.json").write_text("[" * 100_000)
    with pytest.raises(InvalidInputError, match=r"config\.json can't be read as JSON"):
        load(tmp_path, 1)
    with (tmp_path / "config.json").open("w") as file:
        file.truncate((256 << 20) + 1)
    with pytest.raises(InvalidInputError, match=r"config\.json is larger than 256 MiB"):
        load(tmp_path, 1)


def test_endless_ids_are_not_read_to_their_end(tmp_path):
    ids = iter(range(1000))
    with pytest.raises(InvalidInputError, match="distinct ids from 0 to 1"):
        load(layer_of(2, "float").save(tmp_path), 1, experts=ids)
    assert list(itertools.islice(ids, 1)) == [3]
