from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import gelu, relu, silu

from moe_dispatch import InvalidInputError, UnsupportedError
from moe_dispatch.engines import parameters

from .cases import BLOCK, E, assert_close, batch, checkpoint, expert, reference
from .conftest import ENGINE

only_sglang = pytest.mark.skipif(ENGINE != "sglang", reason="only SGLang does this")


def oai(alpha, limit):
    return lambda gate, up: (g := gate.clamp(max=limit)) * torch.sigmoid(alpha * g) * (up.clamp(-limit, limit) + 1)


def interleaved(activation):
    """Reads the rows that were loaded as gate and then up as if the two took turns."""
    return lambda gate, up: activation(*torch.cat([gate, up], 1).unflatten(1, (-1, 2)).unbind(2))


ACTIVATIONS = {
    "gelu": lambda gate, up: gelu(gate) * up,
    "gelu_tanh": lambda gate, up: gelu(gate, approximate="tanh") * up,
    "clamp": lambda gate, up: silu(gate.clamp(max=0.5)) * up.clamp(-0.5, 0.5),
    "clamp_after": lambda gate, up: silu(gate).clamp(max=0.5) * up.clamp(-0.5, 0.5),
    "oai": interleaved(oai(1.702, 7)),
    "oai_apart": oai(1.5, 0.5),
    "situ": lambda gate, up: 0.5 * (gate / 0.5).tanh() * gate.sigmoid() * 0.75 * (up / 0.75).tanh(),
}


@pytest.mark.parametrize("form", ACTIVATIONS)
def test_activations(engine, form, calls):
    stored = checkpoint("bf16")
    got = engine.Layer(stored, **engine.FORMS[form]).load(stored.tensors)(*batch())
    assert_close(got, reference(stored.values, *batch(), activation=ACTIVATIONS[form]))
    assert len(calls) == 1


@pytest.mark.parametrize("name", ["bf16", "modelopt-nvfp4", "fp8-tensor"])
def test_ungated_experts(engine, name, calls):
    stored = checkpoint(name)
    tensors = {key: tensor for key, tensor in stored.tensors.items() if "up_proj" not in key}
    got = engine.Layer(stored, **engine.FORMS["relu2"]).load(tensors)(*batch())
    assert_close(got, reference(stored.values, *batch(), activation=lambda gate, _: relu(gate).square()), name)
    assert len(calls) == 1


@pytest.mark.parametrize(("name", "hidden", "intermediate"), [("bf16", 256, 512), ("mxfp4", 96, 160)])
def test_biases_and_the_engines_padding(engine, name, hidden, intermediate, calls):
    stored = checkpoint(name, hidden=hidden, intermediate=intermediate)
    layer = engine.Layer(stored, hidden, intermediate, **engine.FORMS["bias"])
    if engine.NAME == "SGLang" and name == "mxfp4":  # Its loader leaves the padding of H to the model.
        pad = {"gate_proj": lambda t: (0, t.shape[1] * 5 // 3), "down_proj": lambda t: (0, 0, 0, 160)}
        pad["up_proj"] = pad["gate_proj"]
        tensors = {key: torch.nn.functional.pad(t, pad[key.split(".")[-2]](t)) for key, t in stored.tensors.items()}
    else:
        tensors = stored.tensors
    for load in (layer.load, lambda tensors: layer.reload(tensors, engine.RELOADS[0])):
        biases = {module: torch.randn(len(weight)).bfloat16() for module, weight in stored.values.items()}
        load(tensors | {f"{module}.bias": bias for module, bias in biases.items()})
        assert_close(layer(*batch(24, hidden)), reference(stored.values, *batch(24, hidden), biases=biases), name)
    assert [weights.w2.shape for weights in calls] == [(E, hidden, intermediate)] * 2


@pytest.mark.parametrize("name", ["bf16", "awq"])
def test_a_model_in_fp16(engine, name, calls):
    stored, (hidden, logits) = checkpoint(name), batch()
    got = engine.Layer(stored, dtype=torch.float16).load(stored.tensors)(hidden.half(), logits)
    assert_close(got, reference(stored.values, hidden, logits))
    assert [weights.dtype for weights in calls] == [torch.float16]


@pytest.mark.skipif(ENGINE != "vllm", reason="SGLang's Marlin refuses it")
def test_awq_without_zero_points_ignores_their_parameter(engine):
    stored = checkpoint("awq")
    centred = {key: torch.full_like(t, -0x77777778) for key, t in stored.tensors.items() if key.endswith("qzeros")}
    wanted = engine.Layer(stored).load(stored.tensors | centred)(*batch())
    with mock.patch.dict(stored.config["quantization_config"], zero_point=False):
        layer = engine.Layer(stored)
    assert_close(layer.load(stored.tensors)(*batch()), wanted.float())


def test_the_routing_weight_on_the_input(engine, calls):
    stored = checkpoint("bf16")
    got = engine.Layer(stored, **engine.FORMS["on_input"]).load(stored.tensors)(*batch())
    assert_close(got, reference(stored.values, *batch(), on_input=True))
    assert len(calls) == 1


def test_a_fused_shared_expert(engine, calls):
    stored, (hidden, logits) = checkpoint("bf16", experts=E + 1), batch()
    got = engine.Layer(stored, **engine.FORMS["shared"]).load(stored.tensors)(hidden, logits)
    assert_close(got, reference(stored.values, hidden, logits) + expert(stored.values, E, hidden))
    assert len(calls) == 1


@pytest.mark.parametrize("name", ["bf16", "mxfp4"])
def test_the_routed_scale_is_applied_once(engine, name):
    stored = checkpoint(name)
    for layer in engine.scaled_layers(stored, 2.5):
        assert_close(layer.load(stored.tensors)(*batch()), 2.5 * reference(stored.values, *batch()), name)


@pytest.mark.parametrize("name", ["awq", "w4afp8", "gptq", "gptq-8"])
@pytest.mark.parametrize("way", range(2))
def test_an_update_of_some_experts_or_of_none_keeps_the_others(engine, name, way):
    if engine.NAME == "vLLM":
        pytest.skip("vLLM takes only whole updates")
    old, new = checkpoint(name), checkpoint(name, seed=1)
    layer = engine.Layer(old).load(old.tensors)
    layer.reload({}, engine.RELOADS[way])
    changed = (f"{BLOCK}experts.1.up_proj", f"{BLOCK}experts.2.down_proj")
    layer.reload({key: tensor for key, tensor in new.tensors.items() if key.startswith(changed)}, engine.RELOADS[way])
    assert_close(layer(*batch()), reference(old.values | {key: new.values[key] for key in changed}, *batch()), name)


@pytest.mark.parametrize("name", ["fp8-tensor", "awq", "modelopt-nvfp4"])
def test_a_start_on_dummy_weights_takes_real_ones_later(engine, name):
    stored = checkpoint(name)
    layer = engine.load_dummies(engine.Layer(stored))
    layer.reload(stored.tensors, engine.RELOADS[0])
    assert_close(layer(*batch()), reference(stored.values, *batch()), name)


@pytest.mark.parametrize("name", ["bf16", "mxfp4"])
def test_a_compiled_layer_has_one_op_for_the_experts(engine, name):
    stored, graphs = checkpoint(name), []
    layer = engine.Layer(stored).load(stored.tensors)
    got = layer.compiled(*batch(), lambda graph, _: graphs.append(graph) or graph)
    assert_close(got, reference(stored.values, *batch()), name)
    assert [graph.code.count(f"torch.ops.{engine.OP}") for graph in graphs] == [1]


@pytest.mark.parametrize("name", ["bf16", "awq"])
def test_a_reload_in_inference_mode_does_not_stop_one_outside_it(engine, name):
    old, new = checkpoint(name), checkpoint(name, seed=1)
    layer = engine.Layer(old).load(old.tensors)
    with torch.inference_mode():
        layer.reload(old.tensors, engine.RELOADS[0])
    layer.reload(new.tensors, engine.RELOADS[0])
    assert_close(layer(*batch()), reference(new.values, *batch()), name)


@pytest.mark.parametrize("name", ["bf16", "fp8-block"])
def test_parameters_in_the_engines_own_layout_are_saved(engine, name, tmp_path):
    stored = checkpoint(name)
    layer = engine.Layer(stored).load(stored.tensors)
    layer.save(tmp_path)
    [saved] = [t for key, t in load_file(*tmp_path.iterdir()).items() if key.endswith("w2_weight")]
    assert torch.equal(saved[1].float(), stored.tensors[f"{BLOCK}experts.1.down_proj.weight"].float())


@pytest.mark.parametrize("name", ["awq", "w4afp8", "gptq-8", "modelopt-nvfp4", "fp8-tensor"])
def test_parameters_in_another_layout_are_not_saved(engine, name, tmp_path):
    stored = checkpoint(name)
    with pytest.raises(RuntimeError, match="experts can't be saved"):
        engine.Layer(stored).load(stored.tensors).save(tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_broken_scale_stops_the_load(engine):
    stored = checkpoint("fp8-block")
    broken = stored.tensors | {f"{BLOCK}experts.1.down_proj.weight_scale_inv": torch.full((2, 4), torch.nan)}
    with pytest.raises(InvalidInputError, match="finite"):
        engine.Layer(stored).load(broken)
    with pytest.raises(InvalidInputError, match="finite"):
        engine.Layer(stored).load(stored.tensors).reload(broken, engine.RELOADS[0])


def test_one_line_counts_the_layers_and_gives_each_reason(engine, log, monkeypatch):
    stored, packed = checkpoint("bf16"), checkpoint("awq")
    layers = [engine.Layer(stored), engine.Layer(stored)]
    for setting in engine.REFUSALS.values():
        with setting():
            layers.append(engine.Layer(stored))
    monkeypatch.delenv("MOE_DISPATCH_BACKEND")
    layers.append(engine.Layer(stored))
    monkeypatch.setenv("MOE_DISPATCH_BACKEND", "torch")
    last = engine.Layer(packed)
    for layer in layers:
        layer.load(stored.tensors)
    assert not log
    last.load(packed.tensors).reload(packed.tensors, engine.RELOADS[0])
    reasons = [*engine.REFUSALS, "we have measured no fast kernels on cpu, and MOE_DISPATCH_BACKEND names none"]
    left = "; ".join(f"1 left to {engine.NAME}, as {reason}" for reason in reasons)
    taken = "2 in bfloat16 on torch; 1 in w4a16 on torch"
    assert log == [f"moe_dispatch took 3 of {len(layers) + 1} MoE layers: {taken}; {left}"]
    assert [type(layer.routed.quant_method).__module__.startswith("moe_dispatch") for layer in layers].count(True) == 2


@only_sglang
def test_a_clamp_that_the_model_sets_later_is_applied(engine, calls):
    stored = checkpoint("bf16")
    layer = engine.Layer(stored)
    layer.routed.moe_runner_config.gemm1_clamp_limit = 0.5  # as GigaChat 3.5 does
    got = layer.load(stored.tensors)(*batch())
    assert_close(got, reference(stored.values, *batch(), activation=ACTIVATIONS["clamp_after"]))
    assert len(calls) == 1


def test_a_layer_that_the_model_changes_later_goes_back_to_the_engine(engine, log):
    stored, norm = checkpoint("bf16"), torch.nn.Parameter(torch.ones(E))
    as_ergo = {"the model has added its own norm": lambda routed: routed.register_parameter("norm", norm)}
    for reason, change in (engine.CHANGES | as_ergo).items():
        layer = engine.Layer(stored)
        change(layer.routed)
        assert type(layer.load(stored.tensors).routed.quant_method).__module__.startswith(ENGINE)
        assert log.pop() == f"moe_dispatch took 0 of 1 MoE layers: 1 left to {engine.NAME}, as {reason}"


def test_another_makers_gpu_is_left_though_a_backend_is_named(engine, log, monkeypatch):
    stored = checkpoint("bf16")
    layer = engine.Layer(stored)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    layer.load(stored.tensors)
    assert log == [f"moe_dispatch took 0 of 1 MoE layers: 1 left to {engine.NAME}, as the GPU is not NVIDIA's"]


def test_a_setting_that_only_the_engine_allows_leaves_it_the_layer(engine):
    assert engine.Layer(checkpoint("bf16"), swiglu_limit=-1.0).routed.quant_method.served is None


@only_sglang
def test_nvfp4_that_is_quantized_as_it_loads_is_left(engine):
    config = engine.QUANTIZATION_METHODS["modelopt_fp4"](group_size=16, exclude_modules=[], packed_modules_mapping={})
    with mock.patch.object(type(config), "from_config", return_value=config):
        assert engine.Layer(checkpoint("modelopt-nvfp4")).routed.quant_method.served is None


@only_sglang
def test_fp8_is_left_where_only_its_quantized_rows_would_arrive(engine):
    """Under these options, GLM-5-Next passes hidden states that it has never written."""
    from sglang.srt.runtime_context import get_parallel

    with get_parallel().override(enable_prefill_cp=True, enable_cp_tp_group_sharing=True):
        assert engine.Layer(checkpoint("fp8-block")).routed.quant_method.served is None
        assert engine.Layer(checkpoint("bf16")).routed.quant_method.served


@only_sglang
def test_fp8_blocks_that_hold_both_gate_and_up_are_left(engine):
    """Ling 3 requantizes its shards so on a GPU, and of our kernels only Triton's read them."""
    with mock.patch("sglang.srt.layers.quantization.fp8.Fp8MoEMethod._supports_blockwise_fp8_tail", return_value=True):
        assert engine.Layer(checkpoint("fp8-block"), intermediate=192).routed.quant_method.served is None


@only_sglang
@pytest.mark.parametrize(
    ("name", "skipped", "missing"),
    [
        ("compressed-mxfp4", "weight_packed", "w13_weight, w2_weight"),  # as Qwen3-MoE's loader does
        ("fp8-block", "down_proj.weight_scale_inv", "w2_weight_scale_inv"),
        ("awq", "qzeros", "w13_qzeros, w2_qzeros"),
        ("bf16", "up_proj.weight", "the up rows"),
        ("bf16", "gate_proj.weight", "the gate rows"),
    ],
)
def test_tensors_that_the_model_skips_stop_the_load(engine, name, skipped, missing):
    stored = checkpoint(name)
    with pytest.raises(InvalidInputError, match=f"loaded nothing into {missing} of {BLOCK}experts"):
        engine.Layer(stored).load({key: t for key, t in stored.tensors.items() if not key.endswith(skipped)})


@only_sglang
def test_a_model_may_write_around_the_loaders(engine):
    stored = checkpoint("bf16")
    layer = engine.Layer(stored)
    layer.load_state_dict(engine.Layer(stored).load(stored.tensors).state_dict())
    assert_close(layer.load({})(*batch()), reference(stored.values, *batch()))


@only_sglang
@pytest.mark.parametrize("projection", ["up_proj", "down_proj"])
def test_a_refused_update_can_be_mended_by_a_partial_one(engine, projection, monkeypatch):
    monkeypatch.setattr(parameters, "BYTES_AT_ONCE", 1)  # The update then stops with one expert repacked.
    stored, key = checkpoint("awq"), f"{BLOCK}experts.1.{projection}.scales"
    layer = engine.Layer(stored).load(stored.tensors)
    with pytest.raises(InvalidInputError, match="finite"):
        layer.reload({key: stored.tensors[key] * torch.nan}, "session")
    with pytest.raises(UnsupportedError, match="finished loading"):
        layer(*batch())
    layer.reload({key: stored.tensors[key]}, "session")
    assert_close(layer(*batch()), reference(stored.values, *batch()))


@pytest.mark.skipif(ENGINE != "vllm", reason="SGLang traces its model anew at every start")
def test_graphs_that_vllm_compiled_for_its_own_kernels_are_not_reused(engine):
    """They pad the hidden states for those kernels, and vLLM loads them from its cache with no guards."""
    from vllm.compilation.caching import aot_compile_hash_factors

    stored = checkpoint("bf16")
    layer = engine.Layer(stored)
    layer.routed.layer_name = "a layer that no other test has loaded"
    before = aot_compile_hash_factors(engine.get_current_vllm_config())
    layer.load(stored.tensors)
    assert aot_compile_hash_factors(engine.get_current_vllm_config()) != before
