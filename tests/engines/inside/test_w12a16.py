import gc
import weakref

import pytest
import torch

from moe_dispatch import InvalidInputError, UnsupportedError
from moe_dispatch.engines import QUANT_VARIABLE

from .cases import assert_close, batch, checkpoint, reference
from .conftest import ENGINE
from .test_formats import held_bytes


@pytest.fixture
def asked(log, monkeypatch):
    monkeypatch.setenv(QUANT_VARIABLE, "w12a16")


def test_bf16_is_converted_and_its_floats_are_freed(engine, asked, calls, log):
    stored = checkpoint("bf16")
    layer = engine.Layer(stored)
    allotted = held_bytes(layer.parameters())
    floats = [weakref.ref(p.untyped_storage()) for p in (layer.routed.w13_weight, layer.routed.w2_weight)]
    assert all(storage() is not None for storage in floats)
    assert_close(layer.load(stored.tensors)(*batch()), reference(stored.values, *batch()))
    gc.collect()
    assert all(storage() is None for storage in floats)
    assert held_bytes(layer.parameters(), calls[0].tensors()) < 0.76 * allotted
    assert log == ["moe_dispatch took 1 of 1 MoE layers: 1 in w12a16 on torch"]


def test_biases_are_kept(engine, asked, calls):
    stored = checkpoint("bf16")
    biases = {module: torch.randn(len(weight)).bfloat16() for module, weight in stored.values.items()}
    tensors = stored.tensors | {f"{module}.bias": bias for module, bias in biases.items()}
    got = engine.Layer(stored, **engine.FORMS["bias"]).load(tensors)(*batch())
    assert_close(got, reference(stored.values, *batch(), biases=biases))
    assert calls[0].quant == "w12a16"


def test_fp16_and_packed_layers_stay_as_they_are(engine, asked, log):
    floats, packed = checkpoint("bf16"), checkpoint("awq")
    first, second = engine.Layer(floats, dtype=torch.float16), engine.Layer(packed)
    first.load(floats.tensors)
    second.load(packed.tensors)
    assert log == ["moe_dispatch took 2 of 2 MoE layers: 1 in float16 on torch; 1 in w4a16 on torch"]


@pytest.mark.skipif(ENGINE != "vllm", reason="SGLang has no temporary parameters to reload through")
def test_vllm_reloads_in_place(engine, asked, calls):
    old, new = checkpoint("bf16"), checkpoint("bf16", seed=1)
    layer = engine.Layer(old).load(old.tensors)
    layer(*batch())
    addresses = [tensor.data_ptr() for tensor in calls[0].tensors()]
    for stored in (new, old):
        layer.reload(stored.tensors, "direct")
        assert_close(layer(*batch()), reference(stored.values, *batch()))
    assert calls[-1] is calls[0] and [tensor.data_ptr() for tensor in calls[0].tensors()] == addresses
    assert layer.routed.w13_weight.numel() == layer.routed.w2_weight.numel() == 0


@pytest.mark.skipif(ENGINE != "vllm", reason="SGLang declines updates")
@pytest.mark.parametrize("changed", [("experts.1.",), ("gate_proj.weight", "up_proj.bias")])
def test_a_partial_update_keeps_the_other_weights(engine, asked, changed):
    def with_biases(stored):
        return stored.tensors | {
            f"{module}.bias": torch.randn(len(w)).bfloat16() for module, w in stored.values.items()
        }

    def loaded(tensors):
        return engine.Layer(checkpoint("bf16"), **engine.FORMS["bias"]).load(tensors)

    old, new = with_biases(checkpoint("bf16")), with_biases(checkpoint("bf16", seed=1))
    update = {name: tensor for name, tensor in new.items() if any(part in name for part in changed)}
    wanted, layer = loaded(old | update)(*batch()), loaded(old)
    layer.reload(update, "direct")
    assert torch.equal(layer(*batch()), wanted)


def test_freed_floats_are_not_saved_as_empty(engine, asked, tmp_path):
    stored = checkpoint("bf16")
    with pytest.raises(RuntimeError, match="experts can't be saved"):
        engine.Layer(stored).load(stored.tensors).save(tmp_path)


@pytest.mark.skipif(ENGINE != "sglang", reason="vLLM reloads")
def test_sglang_refuses_an_update_and_serves_on(engine, asked):
    from sglang.srt.model_executor.model_runner_components.weight_updater import _unsupported_derived_weight_cache_error

    old, new = checkpoint("bf16"), checkpoint("bf16", seed=1)
    layer = engine.Layer(old).load(old.tensors)
    assert QUANT_VARIABLE in _unsupported_derived_weight_cache_error(layer)
    for way in engine.RELOADS:
        with pytest.raises(UnsupportedError, match=QUANT_VARIABLE):
            layer.reload(new.tensors, way)
    assert_close(layer(*batch()), reference(old.values, *batch()))


def test_a_mistyped_value_stops_the_engine(engine, monkeypatch):
    monkeypatch.setenv(QUANT_VARIABLE, "w12")
    with pytest.raises(InvalidInputError, match=f"{QUANT_VARIABLE} must be one of w12a16"):
        engine.Layer(checkpoint("bf16"))
