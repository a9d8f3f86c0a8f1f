"""`moe_dispatch.transformers.quantize_experts`."""

import copy
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DeviceMesh, DTensor

from moe_dispatch import ExpertWeights, Format, InvalidInputError, UnsupportedError
from moe_dispatch.quant.schemes import SCHEMES
from moe_dispatch.runtime import registry
from moe_dispatch.testing.cases import make_topk, normal
from moe_dispatch.transformers import quantize_experts
from tests.support.backends import DEVICE
from tests.support.models import count_calls, experts_of, logits, tiny_model

pytestmark = pytest.mark.usefixtures("no_grad", "on_the_reference")


def formats(model):
    return [getattr(experts, "quantized", None) and experts.quantized.weights.format for experts in experts_of(model)]


@pytest.mark.parametrize("quant", [*SCHEMES, "fp4"])
def test_each_quant_generates(quant, monkeypatch):
    model, scheme = tiny_model("qwen3_moe").bfloat16(), SCHEMES.get(quant, SCHEMES["nvfp4"])
    size, share = model.get_memory_footprint(), 0.7 if scheme.weights.bits <= 8 else 0.85
    assert quantize_experts(model, quant) is model and model.get_memory_footprint() < share * size
    calls = count_calls(monkeypatch, registry.installed().backends["torch"])
    model.generate(torch.tensor([[5, 6, 7]], device=DEVICE), min_new_tokens=2, max_new_tokens=2)
    kinds = [(call.problem.format, call.problem.activation_format) for call in calls]
    assert kinds == [(scheme.weights, scheme.activations)] * 4


@pytest.mark.parametrize(
    ("family", "changes"),
    [("gpt_oss", {}), ("nemotron_h", {}), ("ergo", {}), ("muse_spark_text", {}), ("mixtral", {"hidden_act": "mish"})],
    ids=str,
)
def test_matches_eager_on_the_rounded_weights(family, changes):
    model, (scores, ids) = tiny_model(family, **changes), make_topk(9, 8, 3)
    plain = experts_of(copy.deepcopy(model))[0]
    for name, tensor in plain.named_parameters(recurse=False):
        if name.endswith("proj"):
            rows = tensor.mT if plain.is_transposed else tensor
            rows.copy_(torch.stack([SCHEMES["w4a16"].weights.round(matrix) for matrix in rows]))
    hidden = normal(9, plain.down_proj.shape[2 if plain.is_transposed else 1])
    quantize_experts(model, "w4a16").set_experts_implementation("eager")  # they no longer follow it
    got, wanted = (experts(hidden, ids.long(), scores) for experts in (experts_of(model)[0], plain))
    assert (got - wanted).abs().max() <= 2.0**-16 * wanted.abs().max()


def test_each_layer_is_freed_before_the_next_is_converted(monkeypatch):
    model = tiny_model("gpt_oss", num_hidden_layers=3)
    model.set_experts_implementation("moe_dispatch")
    logits(model)
    storages = [weakref.ref(experts.gate_up_proj.untyped_storage()) for experts in experts_of(model)]
    alive, prepare = [], ExpertWeights.prepare

    def counting(weights):
        alive.append(sum(storage() is not None for storage in storages))
        return prepare(weights)

    monkeypatch.setattr(ExpertWeights, "prepare", counting)
    quantize_experts(model, "fp8")
    assert alive == [3, 2, 1] and all(storage() is None for storage in storages)


def test_tied_experts_stay_one_copy():
    model = tiny_model("mixtral")
    first, second = experts_of(model)
    second.gate_up_proj, second.down_proj = first.gate_up_proj, first.down_proj
    quantize_experts(model, "fp8")
    assert first.quantized is second.quantized


def test_what_is_refused_changes_nothing():
    model, odd = tiny_model("mixtral"), tiny_model("mixtral")
    experts_of(odd)[1].__init__(tiny_model("mixtral", intermediate_size=47).config)
    offloaded = tiny_model("mixtral")
    experts_of(offloaded)[1].to("meta")
    for given, quant, reason in [
        (model, "int3", "quant must be one of"),
        (model, None, "name of a format"),
        (odd, "w4a16", "multiples of 2"),
        (offloaded, "fp8", "layers.1.mlp.experts is on the meta device"),
    ]:
        with pytest.raises((InvalidInputError, UnsupportedError), match=reason):
            quantize_experts(given, quant)
        assert formats(given) == [None, None]
    with pytest.raises(UnsupportedError, match="no experts"):
        quantize_experts(model.lm_head, "fp8")
    with pytest.raises(InvalidInputError, match="model must be"):
        quantize_experts("mixtral", "fp8")


def test_sharded_experts_are_refused(request, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    request.addfinalizer(torch.distributed.destroy_process_group)
    model = tiny_model("mixtral").cpu()
    experts = experts_of(model)[1]
    experts.down_proj = torch.nn.Parameter(DTensor.from_local(experts.down_proj.data, DeviceMesh("cpu", [0])))
    with pytest.raises(UnsupportedError, match="down_proj is a DTensor"):
        quantize_experts(model, "fp8")
    assert formats(model) == [None, None]


def test_a_failure_half_way_leaves_a_model_that_runs_and_can_be_finished():
    model = tiny_model("mixtral")
    wanted, last = logits(quantize_experts(copy.deepcopy(model), "fp8")), experts_of(model)[1].down_proj
    value, last[0, 0, 0] = last[0, 0, 0].item(), torch.inf
    with pytest.raises(InvalidInputError, match=r"(?s)finite.*layers\.1.*1 of its 2 layers"):
        quantize_experts(model, "fp8")
    last[0, 0, 0] = value
    assert formats(model) == [SCHEMES["fp8"].weights, None] and logits(model).isfinite().all()
    assert torch.equal(logits(quantize_experts(model, "fp8")), wanted)


def test_follows_casts_moves_copies_and_compiles():
    model = quantize_experts(tiny_model("mixtral").bfloat16().float(), "fp8")
    wanted = logits(model)
    block, hidden = model.model.layers[0].mlp, normal(1, 5, 64)
    assert torch.allclose(torch.compile(block, fullgraph=True, backend="aot_eager")(hidden), block(hidden), atol=1e-5)
    assert torch.equal(logits(copy.deepcopy(model)), wanted)
    assert logits(model.bfloat16()).dtype == torch.bfloat16
    assert torch.equal(logits(model.float()), wanted)
    assert all(tensor.is_meta for tensor in model.to("meta").parameters())


def test_the_state_round_trips_and_is_not_taken_for_a_float_one(tmp_path):
    model, other = quantize_experts(tiny_model("gpt_oss"), "nvfp4"), tiny_model("gpt_oss")
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(RuntimeError, match=r"Missing.*gate_up_proj"):
        other.load_state_dict(load_file(tmp_path / "model.safetensors"))
    with pytest.raises(RuntimeError, match=r"(?s)Missing.*quantized.*Unexpected.*gate_up_proj"):
        copy.deepcopy(model).load_state_dict(other.state_dict())
    quantize_experts(other, "nvfp4").load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert torch.equal(logits(other), logits(model))


def test_a_state_of_release_0_1_loads_with_its_emptied_parameters():
    model, other = (quantize_experts(tiny_model("gpt_oss"), "w4a16") for _ in range(2))
    names = ("gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias")
    emptied = {f"model.layers.{layer}.mlp.experts.{name}": torch.empty(8, 0) for layer in (0, 1) for name in names}
    other.load_state_dict(model.state_dict() | emptied)
    assert torch.equal(logits(other), logits(model))


def test_takes_a_group_size_and_layers_to_skip():
    model = quantize_experts(tiny_model("mixtral"), "w4a16", group_size=16, skip_layers=[0])
    assert formats(model) == [None, Format("int4", (1, 16))]
    for options, reason in [
        ({"skip_layers": [2]}, "skip_layers has 2"),
        ({"skip_layers": "0"}, "skip_layers must be"),
        ({"skip_layers": [-1]}, "skip_layers must be"),
        ({"group_size": 0}, "group_size"),
    ]:
        with pytest.raises(InvalidInputError, match=reason):
            quantize_experts(model, "w4a16", **options)
    assert formats(quantize_experts(model, "w4a16", group_size=8)) == [Format("int4", (1, 8))] * 2


@pytest.mark.parametrize("family", ["mixtral", "llama4_text"])
def test_calibration_fits_the_largest_input_of_all_the_batches(family):
    model, seen = tiny_model(family), []
    batches = [torch.randint(3, 96, (2, 5)), {"input_ids": torch.randint(3, 96, (1, 9))}]
    hook = model.model.layers[1].post_attention_layernorm.register_forward_hook(lambda *call: seen.append(call[2]))
    quantize_experts(model, "fp8_tensor", calibration=iter(batches))
    hook.remove()
    scale13, scale2 = experts_of(model)[1].quantized.weights.input_scales
    assert len(seen) == 2 and torch.isclose(scale13, max(hidden.abs().max() for hidden in seen) / 448) and scale2 > 0
    assert not any(experts._forward_pre_hooks for experts in experts_of(model))


@pytest.mark.parametrize(
    ("quant", "calibration", "reason"),
    [("w4a16", torch.tensor([[5]]), "static"), ("nvfp4", "text", "token ids"), ("nvfp4", [], "never reaches")],
)
def test_bad_calibration_changes_nothing(quant, calibration, reason):
    model = tiny_model("mixtral")
    with pytest.raises(InvalidInputError, match=reason):
        quantize_experts(model, quant, calibration=calibration)
    assert formats(model) == [None, None] and not getattr(model, "is_quantized", False)
