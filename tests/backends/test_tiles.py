"""Any tile gives the reference's result."""

import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moe_dispatch import ExpertWeights, Format, QuantizedTensor
from moe_dispatch.testing import compare
from moe_dispatch.testing.cases import DEVICE, make_case, uneven
from moe_dispatch.testing.suite.checks import check, each_quant
from moe_dispatch_backends.triton import hardware, plan, tables, tiles
from moe_dispatch_backends.triton.gemv import GemvConfig
from moe_dispatch_backends.triton.tiles import GemmConfig
from tests.support import backends
from tests.support.tiles import FOREIGN, shipped

pytestmark = pytest.mark.usefixtures("all_backends")


def ragged_case(quant, rows):
    """One expert fills a tile and begins another; every scale differs from its neighbours."""
    ids = torch.tensor([0] * (rows + 3) + [2] * 5)[torch.randperm(rows + 8), None]
    return make_case(rows + 8, hidden=384, intermediate=384, experts=3, k=1, quant=quant).routed(ids.int())


@pytest.mark.parametrize(("quant", "step", "tile"), shipped(by_shape=DEVICE.type == "cpu"), ids=str)
def test_every_shipped_tile(quant, step, tile, monkeypatch):
    """The interpreter has no warps or stages, so it gets one tile of each height and order of operands."""

    def tiling(problem):
        assert tiles.legalize(tile, problem, step) == tile or not hardware.has_fp8(problem.target)
        return replace(stock(problem), **{step: tiles.legalize(tile, problem, step)})

    stock = plan.gemm_plan
    monkeypatch.setattr(plan, "gemm_plan", tiling)
    check(ragged_case(quant, tile.m), "triton")


@pytest.mark.parametrize("quant", ["w4a8", "nvfp4"])
def test_a_last_tile_of_half_the_height_gives_the_same_rows(quant):
    ids = torch.tensor([0] * 128 + [1] * 65 + [0] * 64)[:, None]
    case = make_case(257, hidden=128, intermediate=64, experts=2, k=1, quant=quant).routed(ids.int())
    case.hidden[-64:], case.scores[-64:] = case.hidden[:64], case.scores[:64]
    assert "up: 128x" in str(case.explain("triton"))
    result = check(case, "triton")
    assert backends.DEVICE.type == "cpu" or torch.equal(result[-64:], result[:64])  # NumPy's order varies by shape.


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "k"), [(128, 128), (64, 64)])
def test_decoded_weights_outlast_their_products(n, k, monkeypatch):
    """Undrained on Triton 3.6, both tiles got rows wrong on a whole layer. On this small one, only 64x64 did."""
    stock, tile = plan.gemm_plan, GemmConfig(128, n, k, 16, 4, 4, swap=True, tma=True)
    monkeypatch.setattr(plan, "gemm_plan", lambda p: replace(stock(p), down=tiles.legalize(tile, p, "down")))
    case = make_case(1024, hidden=7168, intermediate=256, experts=8, k=4, quant="w4a16")
    assert compare(case.hidden, case.weights, (case.scores, case.ids), "w4a16", backend="triton").wrong_rows == 0


@each_quant
@pytest.mark.parametrize("tile", FOREIGN.values(), ids=FOREIGN)
def test_a_foreign_table(tile, quant, tmp_path, monkeypatch):
    case = make_case(20, hidden=160, intermediate=64, experts=2, quant=quant)
    problem = case.explain("triton").problem
    if backends.DEVICE.type == "cpu":
        problem = backends.UNDER_TEST["triton"].moved(problem)
    (tmp_path / tables.file_name(problem)).write_text(json.dumps({"1": tables.entry(tile, tile)}))
    monkeypatch.setenv("MOE_DISPATCH_CONFIG_DIR", str(tmp_path))
    assert str(tmp_path) in str(case.explain("triton"))
    check(case, "triton")


@given(
    st.builds(GemmConfig, *[st.integers(1, 600)] * 6, swap=st.booleans(), tma=st.booleans(), span=st.integers(1, 99)),
    st.sampled_from(sorted(hardware.SHARED_MEMORY)),
    st.sampled_from([torch.bfloat16, torch.float32]),
    st.sampled_from([None, "fp8"]),
    st.sampled_from(["up", "down"]),
)
def test_a_corrected_tile_fits_and_needs_no_more_correction(tile, architecture, dtype, quant, step):
    problem = make_case(intermediate=256, experts=2, dtype=dtype, quant=quant).explain("torch").problem
    problem = replace(problem, target=replace(problem.target, architecture=architecture))
    legal = tiles.legalize(tile, problem, step)
    assert tiles.shared_memory(legal, problem, step) <= hardware.SHARED_MEMORY[architecture]
    assert min(legal.m, legal.n // tiles.weights_per_tile(problem, step)) >= 16
    assert tiles.legalize(legal, problem, step) == legal


@pytest.mark.parametrize("quant", [None, "fp8", "w4a16"])
@pytest.mark.parametrize("size", [16, 10**6])
def test_strips_from_a_table(size, quant, tmp_path, monkeypatch):
    case = make_case(1, hidden=160, intermediate=64, quant=quant)
    problem = case.explain("triton").problem
    if backends.DEVICE.type == "cpu":
        problem = backends.UNDER_TEST["triton"].moved(problem)
    tile, strip = FOREIGN["all ones"], GemvConfig(size, size, size, size)
    (tmp_path / tables.file_name(problem)).write_text(json.dumps({"1": tables.entry(tile, tile, (strip, strip))}))
    monkeypatch.setenv("MOE_DISPATCH_CONFIG_DIR", str(tmp_path))
    assert f"strips: from {tmp_path}" in str(case.explain("triton"))
    check(case, "triton")


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("quant", ["fp8_channel", "fp8_tensor", "int8", "w8a16"])
def test_scales_that_span_a_row(quant, swap, monkeypatch):
    stock, tile = plan.gemm_plan, GemmConfig(32, 256, 128, 16, 8, 3, swap=swap)
    legal = {step: lambda p, step=step: tiles.legalize(tile, p, step) for step in tiles.STEPS}
    monkeypatch.setattr(plan, "gemm_plan", lambda p: replace(stock(p), up=legal["up"](p), down=legal["down"](p)))
    check(make_case(20, hidden=160, intermediate=144, experts=2, quant=quant), "triton")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("tokens", "spare"), [(1, 4), (20, 4), (20, 1)])
def test_int4_grids_at_any_place_in_a_word(tokens, spare, dtype):
    """Rows of three groups begin one item into their storage, which may end within a word."""

    def stored(rows):
        data = torch.randint(256, (2, rows, 192), dtype=torch.uint8, device=DEVICE)
        scales = (uneven(spare + 6 * rows, block=(1,)) / 1000).to(dtype)
        zero_points = torch.randint(-8, 9, scales.shape, dtype=torch.int8, device=DEVICE)
        scales, zero_points = (grid[1 : 1 + 6 * rows].view(2, rows, 3) for grid in (scales, zero_points))
        return QuantizedTensor(data, scales, Format("int4", (1, 128)), dtype=dtype, zero_points=zero_points)

    case = make_case(tokens, hidden=384, intermediate=384, experts=2, dtype=dtype)
    check(case.but(weights=ExpertWeights(stored(768), stored(384))), "triton")
