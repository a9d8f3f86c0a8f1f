"""What users stored with a release opens in every later one. Never write these files again: add a folder."""

import io
import pickle
from pathlib import Path

import pytest
import torch

from moe_dispatch import ExpertWeights, MoELayer, TopK, explain, run
from moe_dispatch.quant.schemes import SCHEMES
from moe_dispatch.testing.cases import make_case, same_bits

STORED = Path(__file__).with_name("stored") / "0.1"
KINDS = ["float", "fp8", "nvfp4", "mxfp4", "int8", "zero_points"]


def opened(name, **options):
    return torch.load(STORED / f"{name}.pt", **options)


def assert_as_then(kind, compute):
    """Another CPU may sum in another order, and so round the last bit the other way."""
    results = opened("results")
    torch.testing.assert_close(compute(results["hidden"]), results[kind], rtol=2.0**-7, atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_states_open(kind):
    assert_as_then(kind, MoELayer.from_state_dict(opened("states")[kind]))


@pytest.mark.parametrize("kind", KINDS)
def test_weights_saved_whole_open_and_can_do_all_that_new_ones_can(kind):
    weights = opened("weights", weights_only=False)[kind]
    assert type(weights) is ExpertWeights
    assert_as_then(kind, lambda hidden: run(hidden, weights.prepare(), weights.router(hidden)))
    state, then = MoELayer(weights.shard(0, 1, by="intermediate")).state_dict(), opened("states")[kind]
    assert list(state) == list(then) and all(same_bits(state[name][None], then[name][None]) for name in list(then)[1:])


@pytest.mark.parametrize("kind", ["float", "nvfp4"])
def test_layers_saved_whole_open(kind):
    stored = opened("layers", weights_only=False)
    assert type(stored["topk"]) is TopK
    assert_as_then(kind, stored[kind])
    stored[kind].load_state_dict(opened("states")["fp8"])
    assert_as_then("fp8", stored[kind])


def test_tables_open(monkeypatch):
    monkeypatch.setenv("MOE_DISPATCH_CONFIG_DIR", str(STORED / "tables"))
    w13 = torch.empty(4, 128, 128, dtype=torch.bfloat16, device="meta")
    one, some, many = (explain((w13, w13.new_empty(4, 128, 64)), tokens=t, k=2, device="H100") for t in (1, 256, 512))
    assert (one.backend, some.backend, many.backend) == ("triton", "triton", "cutlass_w16a16")
    assert "4x128, 2 warps" in str(one) and "32x64x64, 4 warps, 2 stages, swapped" in str(some)


@pytest.mark.parametrize("quant", [None, *SCHEMES])
def test_pickle_and_torch_save_round_trip(quant):
    case = make_case(hidden=64, intermediate=32, bias=True)
    layer = MoELayer(case.weights.quantize(quant) if quant else case.weights)
    wanted, file = layer(case.hidden, case.topk, backend="torch"), io.BytesIO()
    torch.save([layer, layer.state_dict()], file)
    for again in (pickle.loads(pickle.dumps(layer)), torch.load(io.BytesIO(file.getvalue()), weights_only=False)[0]):
        assert same_bits(again(case.hidden, case.topk, backend="torch"), wanted)
        assert list(again.state_dict()) == list(layer.state_dict())
