"""Folders, shards, the hub, and JSON as people save it."""

import json
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError

from moe_dispatch import InvalidInputError, UnsupportedError, load
from moe_dispatch.checkpoints import read_config
from tests.checkpoints import writers

INDEX = "model.safetensors.index.json"


def shard_of(name):
    return f"expert-{name.split('.')[5]}.safetensors"


@pytest.fixture
def checkpoint():
    return writers.unquantized(hidden=16, intermediate=8)


@pytest.fixture
def folder(checkpoint, tmp_path):
    return checkpoint.save(tmp_path / "c0ffee", shard_of)


def point_index_at(folder, file):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"]["lm_head.weight"] = file
    (folder / INDEX).write_text(json.dumps(index))


def test_only_the_shards_of_the_wanted_experts_are_needed(checkpoint, folder):
    point_index_at(folder, "absent.safetensors")
    (folder / "expert-0.safetensors").unlink()
    weights = load(folder, 1, experts=[2, 1])
    assert torch.equal(weights.w2, checkpoint.stacked("down_proj")[[2, 1]])
    assert weights.expert_map.tolist() == [-1, 1, 0]
    with pytest.raises(InvalidInputError, match=r"expert-0\.safetensors.*is missing"):
        load(folder, 1)


def test_the_weights_outlive_their_files(checkpoint, folder):
    weights = load(folder, 1, experts=[0])
    shard = folder / "expert-0.safetensors"
    shard.write_bytes(bytes(shard.stat().st_size))
    assert torch.equal(weights.w2, checkpoint.stacked("down_proj")[:1])


@pytest.mark.parametrize("file", ["../x.safetensors", "a/../../x.safetensors", "/x.safetensors", r"..\x.safetensors"])
def test_an_index_stays_inside_its_folder(folder, file):
    point_index_at(folder, file)
    with pytest.raises(InvalidInputError, match=r"index\.json.*outside the checkpoint's folder"):
        load(folder, 1)


def test_a_shard_may_be_a_link_as_in_the_hubs_cache(checkpoint, folder, tmp_path):
    (folder / "expert-0.safetensors").rename(tmp_path / "blob")
    (folder / "expert-0.safetensors").symlink_to(tmp_path / "blob")
    assert torch.equal(load(folder, 1).w2, checkpoint.stacked("down_proj"))


@pytest.mark.parametrize("kept", [0, 4, 40, -1])
def test_a_truncated_shard(folder, kept):
    shard = folder / "expert-1.safetensors"
    shard.write_bytes(shard.read_bytes()[:kept])
    with pytest.raises(InvalidInputError, match=r"expert-1\.safetensors is truncated"):
        load(folder, 1)


def test_a_shard_that_lacks_what_the_index_says(folder):
    (folder / "expert-1.safetensors").write_bytes((folder / "expert-0.safetensors").read_bytes())
    with pytest.raises(InvalidInputError, match=r"expert-1\.safetensors does not give the tensor .*experts\.1\."):
        load(folder, 1)


@pytest.mark.parametrize("shard", ["expert-1.safetensors", "other.safetensors"])
@pytest.mark.parametrize("name", ["experts.1.down_proj.bias", "shared_experts.down_proj.weight", "gate.tid2eid"])
def test_a_tensor_in_a_shard_but_not_in_the_index(checkpoint, tmp_path, name, shard):
    unlisted = (writers.BLOCK + name, "model.layers.1.self_attn.inv_freq", "model.layers.10.mlp.gate.weight")
    others = dict.fromkeys((*unlisted, "lm_head.weight"), shard)
    checkpoint.tensors |= dict.fromkeys(others, torch.ones(16))
    checkpoint.save(tmp_path, lambda name: others.get(name) or shard_of(name))
    index = json.loads((tmp_path / INDEX).read_text())
    index["weight_map"] = {name: file for name, file in index["weight_map"].items() if name not in unlisted}
    (tmp_path / INDEX).write_text(json.dumps(index))
    with pytest.raises(InvalidInputError, match=f"{shard} holds {unlisted[0]}, which {INDEX} does not list"):
        load(tmp_path, 1)
    del checkpoint.tensors[unlisted[0]]
    checkpoint.save(tmp_path, lambda name: others.get(name) or shard_of(name))
    (tmp_path / INDEX).write_text(json.dumps(index))
    assert torch.equal(load(tmp_path, 1).w2, checkpoint.stacked("down_proj"))


def test_a_damaged_shard_that_is_not_needed(checkpoint, folder):
    (folder / "expert-0.safetensors").write_bytes(b"")
    assert torch.equal(load(folder, 1, experts=[1]).w2, checkpoint.stacked("down_proj")[1:2])


def test_pickled_weights(checkpoint, folder):
    point_index_at(folder, "pytorch_model-1.bin")
    with pytest.raises(UnsupportedError, match=r"pytorch_model-1\.bin.*pickled"):
        load(folder, 1)
    (folder / INDEX).unlink()
    with pytest.raises(InvalidInputError, match=f"neither model.safetensors nor {INDEX}"):
        load(folder, 1)
    torch.save(checkpoint.tensors, folder / "pytorch_model.bin")
    with pytest.raises(UnsupportedError, match=r"pytorch_model\.bin.*pickled"):
        load(folder, 1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_json_in_another_encoding(checkpoint, folder, encoding):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text() + "\r\n", encoding=encoding)
    assert torch.equal(load(folder, 1).w2, checkpoint.stacked("down_proj"))


@pytest.mark.parametrize("file", ["config.json", INDEX])
@pytest.mark.parametrize("content", [b"", b'{"a": 1,}', b"[]", b"{}", b'{"a": "\xe9"}'])
def test_broken_json(folder, file, content):
    (folder / file).write_bytes(content)
    with pytest.raises(InvalidInputError, match=file):
        load(folder, 1)


def test_a_path_that_is_no_checkpoint(folder):
    for path, message in [
        (folder / "absent", "there is no folder"),
        ("./absent", "there is no folder"),
        (folder / "config.json", "is a file; pass the folder"),
        (folder.parent, "has no config.json"),
        (None, "must be a path or a name"),
    ]:
        with pytest.raises(InvalidInputError, match=message):
            load(path, 1)


def test_the_hub_is_asked_for_the_needed_files_of_one_revision(checkpoint, folder, monkeypatch):
    given, cache = [], folder.parent / "cache" / folder.name
    cache.mkdir(parents=True)

    def download(name, file, revision):
        if name != "someone/model" or not (folder / file).exists():
            raise LocalEntryNotFoundError("not there")
        given.append((file, revision))
        return str(shutil.copy(folder / file, cache))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert torch.equal(load("someone/model", 1, experts=[2]).w2, checkpoint.stacked("down_proj")[2:])
    assert given == [("config.json", None), (INDEX, folder.name), ("expert-2.safetensors", folder.name)]
    given.clear()
    load("someone/model", 1, experts=[2, 1], revision="v2")
    assert given == [("config.json", "v2"), ("expert-1.safetensors", folder.name)]
    given.clear()
    assert read_config("someone/model", revision="v2").count("n_routed_experts") == writers.E
    assert given == [("config.json", "v2")]
    with pytest.raises(InvalidInputError, match=r"someone/other is no folder.*config\.json: not there"):
        load("someone/other", 1)
    (folder / "expert-0.safetensors").unlink()
    with pytest.raises(InvalidInputError, match=r"gave no expert-0\.safetensors: not there"):
        load("someone/model", 1)


def test_a_hub_name_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub.errors", None)
    with pytest.raises(UnsupportedError, match=r"moe-dispatch\[hub\]"):
        load("someone/model", 1)


def test_a_folder_loads_without_the_heavy_libraries(folder):
    heavy = "{'transformers', 'huggingface_hub', 'compressed_tensors'} & set(sys.modules)"
    code = f"import sys, moe_dispatch; moe_dispatch.load(sys.argv[1], 1); assert not {heavy}"
    subprocess.run([sys.executable, "-c", code, folder], check=True)
