"""Winner tables: which entry applies, and what a wrong file is told."""

import gc
import json
import math
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path

import pytest
import torch

from moe_dispatch import ExpertWeights, InvalidInputError, explain
from moe_dispatch.base.devices import target_of
from moe_dispatch.quant.tensor import quantize
from moe_dispatch.runtime import registry, winners
from moe_dispatch.testing.cases import make_case
from moe_dispatch.testing.suite.checks import check
from tests.support.backends import DEVICE, UNDER_TEST

H100 = "NVIDIA H100 80GB HBM3"
FP8 = {"element": "e4m3", "block": [128, 128]}
LAYER = {"weights": FP8, "experts": 16, "hidden": 256, "intermediate": 128, "k": 4}
TABLE = {
    "format_version": 1,
    "architecture": "sm90",
    "layers": [LAYER | {"from_tokens": {"2": "triton", "100": "cutlass_fp8", "1000": "triton"}}],
    "rules": [{"weights": FP8, "from_rows_per_expert": {"0": "cutlass_fp8", "7.5": "triton"}}],
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    def write(table, card=H100, encoding="utf-8"):
        (tmp_path / "winners").mkdir(exist_ok=True)
        path = tmp_path / "winners" / f"{card.replace(' ', '_')}.json"
        path.write_text(json.dumps(table), encoding)
        monkeypatch.setenv("MOE_DISPATCH_CONFIG_DIR", str(tmp_path))
        return path

    return write


def decision(tokens, k=4, experts=16, hidden=256, intermediate=128, device="H100", shared=0, **options):
    w13 = torch.empty(experts, 2 * intermediate, hidden, dtype=torch.bfloat16, device="meta")
    weights = ExpertWeights(w13, w13.new_empty(experts, hidden, intermediate), shared=shared)
    return explain(weights, tokens=tokens, k=k, quant="fp8", device=device, **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_listed_layer_goes_by_its_batch_size(write, encoding):
    path = write(TABLE, encoding=encoding)
    chosen = [decision(tokens).backend for tokens in (1, 99, 100, 999, 1000, 10**6)]
    assert chosen == ["triton", "triton", "cutlass_fp8", "cutlass_fp8", "triton", "triton"]
    assert decision(1).reason == f"measured fastest for this layer, by {path}"
    assert decision(1).rejected["cutlass_fp8"] == "ranks below triton in that table"


def test_another_k_and_experts_held_elsewhere_count_by_rows(write):
    write(TABLE)
    assert [decision(tokens, k=2).backend for tokens in (199, 200)] == ["triton", "cutlass_fp8"]
    elsewhere = torch.arange(64)
    assert [decision(tokens, expert_map=elsewhere).backend for tokens in (399, 400)] == ["triton", "cutlass_fp8"]


def test_other_layers_and_cards_follow_the_rule_and_an_architecture_has_none(write):
    write(TABLE)
    for other in ({"hidden": 512}, {"device": "H200"}):
        assert [decision(tokens, **other).backend for tokens in (29, 30)] == ["cutlass_fp8", "triton"]
    assert "rows per expert" in decision(30, hidden=512).reason
    assert all("priority" in decision(30, device=device).reason for device in ("sm90", "B200"))


def test_a_name_beats_the_table_and_a_winner_that_cannot_run_gives_way(write):
    write(TABLE)
    assert decision(1, backend="cutlass_fp8").backend == "cutlass_fp8"
    assert decision(100, dtype=torch.float32).backend == "triton"


def test_a_backend_that_is_not_installed_gives_way_with_a_warning(write, caplog):
    path = write(TABLE | {"layers": [LAYER | {"from_tokens": {"1.0": "Triton"}}]}, card="h100")
    assert decision(1).backend == decision(2).backend == "cutlass_fp8"
    assert f"in place of Triton, which {path} names" in decision(1).reason
    assert len(caplog.messages) == 1 and "names 'Triton', but the backends here are" in caplog.text


def test_a_backend_with_its_own_layout_wins_every_batch_size_or_none(write):
    w13 = torch.empty(16, 256, 256, dtype=torch.bfloat16, device="meta")
    weights = ExpertWeights(w13, w13[:, :, :128]).quantize("mxfp4")
    layer = LAYER | {"weights": asdict(weights.format), "from_tokens": {"1": "triton", "64": "flashinfer_fp4"}}
    write({"architecture": "sm100", "layers": [layer]}, card="B200")
    assert {explain(weights, tokens=tokens, k=4, device="B200").backend for tokens in (1, 999)} == {"flashinfer_fp4"}


def test_another_cards_wrong_table_only_warns(write, caplog):
    write(TABLE), write(TABLE | {"format_version": 2}, card="NVIDIA B200")
    assert decision(1).backend == "triton" and "NVIDIA_B200.json" in caplog.text


@pytest.mark.parametrize("make", [lambda path: path.symlink_to("gone"), Path.mkdir], ids=["link", "folder"])
def test_another_cards_unreadable_table_only_warns_and_this_cards_is_an_error(write, make, caplog):
    make(write(TABLE).with_name("B200.json"))
    assert decision(1).backend == "triton" and "B200.json" in caplog.text
    with pytest.raises(InvalidInputError, match=r"B200\.json: can't read"):
        decision(1, device="B200")


def test_shared_experts_count_as_they_were_measured(write):
    write(TABLE)
    assert [decision(tokens, k=3, shared=1).backend for tokens in (99, 100)] == ["triton", "cutlass_fp8"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format_version": 2}, '"format_version" must be 1'),
        ({"architecture": "SM 90"}, r"matching regex .* at `\$.architecture`"),
        ({"layer": []}, "unknown field `layer`"),
        ({"layers": {}}, r"Expected `array`, got `object` - at `\$.layers`"),
        ({"layers": [3]}, r"Expected `object`, got `int` - at `\$.layers\[0\]`"),
        ({"layers": [LAYER]}, "missing required field `from_tokens`"),
        ({"layers": [LAYER | {"from_tokens": {}}]}, "length >= 1 .*from_tokens"),
        ({"layers": [LAYER | {"from_tokens": {"1e3": "triton"}}]}, "matching regex .*key.*from_tokens"),
        ({"layers": [LAYER | {"from_tokens": {"1": 5}}]}, "Expected `str`, got `int` .*from_tokens"),
        ({"layers": [TABLE["layers"][0] | {"k": 0}]}, r"Expected `int` >= 1 .*\.k`"),
        ({"layers": TABLE["layers"] * 2}, "two entries have the same"),
        ({"rules": [TABLE["rules"][0] | {"weights": FP8 | {"element": "fp8"}}]}, "element must be one of"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_table_names_the_file_and_the_key(write, change, words):
    path = write(TABLE | change)
    with pytest.raises(InvalidInputError, match=words) as raised:
        decision(1)
    assert str(path) in str(raised.value)


def test_the_shipped_table_names_backends_that_take_its_layers():
    table = winners.read(files("moe_dispatch_configs") / "winners" / f"{H100.replace(' ', '_')}.json")
    assert table.entries
    for entry in table.entries:
        experts, hidden, intermediate = entry.shape or (100, 1280, 640)  # a layer that it does not list
        floats = torch.empty(experts, intermediate, hidden, dtype=torch.bfloat16, device="meta")
        half, w2 = (quantize(m, entry.format) if entry.format else m for m in (floats, floats.mT.contiguous()))
        weights = ExpertWeights((half, half), w2)
        quant = "w4a8" if entry.format and entry.format.element == "int4" else None  # which any backend may serve
        for rows, name in entry.turns.items():
            found = explain(weights, tokens=max(math.ceil(rows * experts - 1e-6), 1), k=1, quant=quant, device=H100)
            assert (found.backend, str(entry.path) in found.reason) == (name, True), found


@pytest.mark.gpu
@pytest.mark.skipif("cutlass_fp8" not in UNDER_TEST, reason="needs cutlass_fp8")
def test_two_backends_take_turns_over_one_copy_of_the_weights(write, monkeypatch):
    write(TABLE, card=target_of(DEVICE).card)
    floats = make_case(experts=16).weights
    weights, ran = floats.quantize("fp8"), []
    gc.collect()
    before = torch.cuda.memory_allocated()
    weights = weights.prepare()
    assert torch.cuda.memory_allocated() == before
    for kind in map(type, registry.installed().backends.values()):  # A variant is another object of its class.
        monkeypatch.setattr(kind, "run", lambda self, *call, run=kind.run: ran.append(self.name) or run(self, *call))
    for tokens in (1, 100, 1000):
        check(make_case(tokens, experts=16, k=4, quant="fp8").but(weights=weights), None)
    assert ran == ["triton", "cutlass_fp8", "triton"]
