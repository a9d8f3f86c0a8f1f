import pytest

from moe_dispatch.engines.packing import Packing

from .cases import FORMATS, E, assert_close, batch, checkpoint, reference

RELOADED = ("bf16", "fp8-block", "awq", "gptq", "modelopt-nvfp4", "w4afp8")


@pytest.fixture(params=FORMATS)
def name(request, engine):
    if request.param in engine.LACKS:
        pytest.skip(f"{engine.NAME} does not load it")
    return request.param


def held_bytes(*groups):
    return sum(
        {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for group in groups for t in group}.values()
    )


def test_a_format_runs_once_through_us_and_is_held_once(engine, name, calls):
    stored = checkpoint(name)
    layer = engine.Layer(stored)
    allotted = held_bytes(layer.parameters())
    assert_close(layer.load(stored.tensors)(*batch()), reference(stored.values, *batch()), name)
    [weights] = calls
    assert (weights.format and weights.scheme(None).name) == FORMATS[name][0]
    # These narrow rows of scales and zero points are padded to several times their size.
    assert held_bytes(layer.parameters(), weights.tensors()) <= allotted * 1.2


@pytest.mark.parametrize("way", range(2))
def test_a_reload_refills_the_tensors_that_a_graph_would_hold(engine, name, way, calls, pytestconfig):
    if name not in RELOADED and not pytestconfig.getoption("--every-format"):
        pytest.skip("runs with --every-format")
    if (name, engine.RELOADS[way]) == ("compressed-fp8-tensor", "layerwise"):
        pytest.skip("vLLM's loader compares the input scales on the meta device")
    old, new = checkpoint(name), checkpoint(name, seed=1)
    layer = engine.Layer(old).load(old.tensors)
    layer(*batch())
    addresses = [tensor.data_ptr() for tensor in calls[0].tensors()]
    for stored in (new, old):
        layer.reload(stored.tensors, engine.RELOADS[way])
        assert_close(layer(*batch()), reference(stored.values, *batch()), name)
    assert calls[-1] is calls[0] and [tensor.data_ptr() for tensor in calls[0].tensors()] == addresses


def test_a_reload_unpacks_each_matrix_once(engine, monkeypatch):
    stored, counts, read = checkpoint("awq"), [], Packing.read
    layer = engine.Layer(stored).load(stored.tensors)
    monkeypatch.setattr(Packing, "read", lambda *given: counts.append(len(given[2]["data"])) or read(*given))
    layer.reload(stored.tensors, engine.RELOADS[0])
    assert sum(counts) == 2 * E
