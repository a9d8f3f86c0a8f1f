"""Finding and reading tile tables."""

import json
import re
from dataclasses import replace

import pytest
import torch

from moe_dispatch import InvalidInputError, explain
from moe_dispatch_backends.triton import plan, tables, tiles
from moe_dispatch_backends.triton.tiles import GemmConfig

NAME = "E=8,N=7168,device_name=NVIDIA_H100_80GB_HBM3.json"
W13 = torch.empty(8, 14336, 4096, dtype=torch.bfloat16, device="meta")
MIXTRAL = (W13, W13.new_empty(8, 4096, 7168))


def entry(m=64, **changes):
    sizes = {"BLOCK_SIZE_M": m, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 3}
    return sizes | {"num_warps": 4, "num_stages": 3} | changes


HUGE = dict.fromkeys(tiles.KEYS.values(), 10**6)


def problem(tokens=100, device="H100", quant=None):
    return explain(MIXTRAL, tokens=tokens, k=2, device=device, quant=quant, backend="torch").problem


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Puts a table into the user's folder, as a new process on Triton 3.6.0 would find it."""
    monkeypatch.setenv("MOE_DISPATCH_CONFIG_DIR", str(tmp_path))
    monkeypatch.setattr(tables, "triton_version", lambda: (3, 6, 0))

    def write_table(name, content):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        plan.reread_tables()
        return path

    return write_table


def test_file_names_are_those_of_sglang():
    assert tables.file_name(problem()) == NAME
    blocks = "E=8,N=7168,device_name=NVIDIA_B200,dtype=fp8_w8a8,block_shape=[128, 128].json"
    assert tables.file_name(problem(device="B200", quant="fp8")) == blocks


def test_the_nearest_token_count_wins(write):
    write(NAME, {"512": entry(128), "16": entry(16), "64": entry(32)})
    heights = {tokens: plan.gemm_plan(problem(tokens)).up.m for tokens in (2, 40, 41, 288, 289, 10**6)}
    assert heights == {2: 16, 40: 16, 41: 32, 288: 32, 289: 128, 10**6: 128}


def test_a_shard_counts_only_its_own_share_of_the_slots(write):
    def of_shard(tokens):
        return replace(problem(tokens), all_experts=64)

    write(NAME, {"512": entry(128), "16": entry(16), "64": entry(32)})
    assert [plan.gemm_plan(of_shard(tokens)).up.m for tokens in (128, 512, 4096)] == [16, 32, 128]
    assert [tiles.default_config(one, "up").m for one in (problem(512), of_shard(512), problem(64))] == [128, 32, 32]
    assert plan.is_tiny(of_shard(8)) and not plan.is_tiny(problem(8))


def test_unreadable_tables_of_other_cards_do_no_harm(write, tmp_path):
    write(NAME.replace("H100", "A100"), b"{")
    (tmp_path / NAME.replace("H100", "H20")).symlink_to(tmp_path / "gone")
    (tmp_path / "triton_3_5_0").mkdir(mode=0)
    assert "configs/triton_3_6_0" in plan.gemm_plan(problem()).source


def test_lookup_order(write, caplog):
    write("README.txt", b"")
    assert plan.gemm_plan(problem(device="H200")).source == "the formula"
    assert "triton_3_6_0" in plan.gemm_plan(problem()).source and not caplog.records
    for folder in ("triton_3_1_0", "configs/triton_3_3_1", "triton_3_7_0", "triton_3_6_0"):
        path = write(f"{folder}/{NAME}", {"1": entry()})
        assert plan.gemm_plan(problem(100)).source == plan.gemm_plan(problem(200)).source == str(path)
    assert len(caplog.records) == 3 and "no tile table for Triton 3.6.0" in caplog.records[0].message


def test_vllms_form(write):
    name = "E=8,N=7168,device_name=NVIDIA_H100_80GB_HBM3,dtype=fp8_w8a8,block_shape=[128,128].json"
    write(name, {"triton_version": "3.5.0", "1": entry(32, SPLIT_K=1, waves_per_eu=0)})
    tiling = plan.gemm_plan(problem(quant="fp8"))
    assert tiling.up == tiling.down == GemmConfig(32, 64, 64, 3, 4, 3)


def test_the_second_gemm_has_tiles_of_its_own(write):
    write(NAME, {"format_version": 1, "1": entry(32, SWAP_AB=True, down=entry(64, USE_TMA=True, TILES_PER_PROGRAM=2))})
    assert plan.gemm_plan(problem()).up == GemmConfig(32, 64, 64, 3, 4, 3, swap=True)
    assert plan.gemm_plan(problem()).down == GemmConfig(64, 64, 64, 3, 4, 3, tma=True, span=2)
    write(NAME.replace(".json", "_down.json"), {"7": entry(128)})
    assert plan.gemm_plan(problem()).down.m == 128


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(write, encoding):
    write(NAME, json.dumps({"1": entry(32)}, indent=2).replace("\n", "\r\n").encode(encoding))
    assert plan.gemm_plan(problem()).up.m == 32


MALFORMED = {
    "can't read it as JSON: Expecting": b'{"1": {},}',
    "can't read it as JSON: Expecting value": b"",
    '"1" appears 2 times': b'{"1": {}, "1": {}}',
    "at most 1048576 bytes": b" " * (1 << 21),
    "Expected `object`, got `array`": [entry()],
    "the token counts: Expected `object` of length >= 1": {},
    'the token count "many": Expected `str` matching': {"many": entry()},
    '"format_version" must be 1': {"format_version": 2, "1": entry()},
    '"16": Expected `object`, got `int`': {"1": entry(), "16": 64},
    '"1": Object missing required field `BLOCK_SIZE_N`': {"1": {"BLOCK_SIZE_M": 16}},
    '"1": Expected `int`, got `str` - at `$.num_warps`': {"1": entry(num_warps="4")},
    '"1": Expected `int` >= 1 - at `$.BLOCK_SIZE_M`': {"1": entry(0)},
    '"1": Expected `object | null`, got `array` - at `$.strips`': {"1": entry(strips=[])},
    '"1": Object missing required field `down` - at `$.strips`': {"1": entry(strips={"up": entry()})},
    '"1": Expected `bool`, got `int` - at `$.USE_TMA`': {"1": entry(USE_TMA=1)},
    '"1": Expected `int`, got `bool` - at `$.down.num_stages`': {"1": entry(down=entry(num_stages=True))},
}


@pytest.mark.parametrize("message", MALFORMED)
def test_a_malformed_table_names_the_file_and_the_key(write, message):
    path = write(NAME, MALFORMED[message])
    with pytest.raises(InvalidInputError, match=f"{re.escape(str(path))}.*{re.escape(message)}"):
        explain(MIXTRAL, tokens=100, k=2, device="H100", backend="triton")


def test_a_missing_folder_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_DISPATCH_CONFIG_DIR", str(tmp_path / "typo"))
    with pytest.raises(InvalidInputError, match=r"MOE_DISPATCH_CONFIG_DIR must name a folder.*typo"):
        plan.gemm_plan(problem())


def test_the_default_folder_is_searched_unless_another_is_named(write, tmp_path, monkeypatch):
    path = write(f"home/moe_dispatch/{NAME}", {"1": entry()})
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "home"))
    assert plan.gemm_plan(problem()).source != str(path)
    monkeypatch.delenv("MOE_DISPATCH_CONFIG_DIR")
    assert plan.gemm_plan(problem()).source == str(path)
    plan.reread_tables()


def test_the_shipped_tables_can_be_switched_off(write, monkeypatch):
    monkeypatch.setenv("MOE_DISPATCH_SHIPPED_TABLES", "0")
    assert plan.gemm_plan(problem()).source == "the formula"
    assert "highest priority" in explain(MIXTRAL, tokens=1, k=2, device="H100", quant="fp8").reason
    assert str(write(NAME, {"1": entry()})) == plan.gemm_plan(problem()).source
    monkeypatch.setenv("MOE_DISPATCH_SHIPPED_TABLES", "off")
    plan.reread_tables()
    with pytest.raises(InvalidInputError, match="MOE_DISPATCH_SHIPPED_TABLES must be 0 or 1, got 'off'"):
        plan.gemm_plan(problem())


def test_strips_are_corrected_and_do_not_serve_transposed_weights(write):
    path = write(NAME, {"1": entry(strips={"up": entry(BLOCK_SIZE_N=5, BLOCK_SIZE_K=300), "down": HUGE})})
    striping = plan.gemv_plan(problem(1), (False, False))
    assert (striping.source, str(striping.up)) == (str(path), "4x256, 4 warps, 3 stages")
    assert str(striping.down) == "16x4096, 8 warps, 1 stages"
    assert plan.gemv_plan(problem(1), (False, True)).source == "the formula"


def test_a_k_tile_wider_than_the_scale_block_is_narrowed():
    assert tiles.legalize(GemmConfig(16, 128, 256, 1, 4, 3), problem(quant="fp8"), "down") == GemmConfig(
        16, 128, 128, 1, 4, 3
    )


def test_a_tile_from_a_larger_card_is_shrunk():
    tile, small = GemmConfig(128, 256, 64, 1, 8, 3), problem(device="sm89")
    assert tiles.legalize(tile, problem(), "down") == tile and tiles.shared_memory(tile, small, "down") >= 147_456
    assert tiles.shared_memory(tiles.legalize(tile, small, "down"), small, "down") <= 101_376
