"""`MoELayer` and its saved state."""

import copy
import json
import weakref
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import moe_dispatch
from moe_dispatch import Activation, ExpertWeights, InvalidInputError, MoELayer, Router, UnsupportedError
from moe_dispatch.quant.schemes import SCHEMES
from moe_dispatch.testing.cases import make_case, normal, same_bits
from tests.support.backends import DEVICE
from tests.support.models import first_block, tiny_model

E, H = 4, 128


@pytest.fixture(autouse=True)
def on_the_reference(monkeypatch):
    monkeypatch.setenv("MOE_DISPATCH_BACKEND", "torch")


@pytest.fixture
def hidden():
    return normal(2, 3, H).bfloat16()


def make_router(experts=E):
    rule = {"k": 2, "scoring": "sigmoid", "softcap": 2.0, "groups": 2, "top_groups": 1, "routed_scaling_factor": 2.5}
    return Router(weight=normal(experts, H) / 8, logit_bias=normal(experts), bias=normal(experts), **rule)


def make_weights(quant=None, **options):
    case = make_case(hidden=H, intermediate=64, **options)
    if quant is None:
        return case.weights
    return case.weights.quantize(quant, calibration=(case.hidden, case.topk) if SCHEMES[quant].static else None)


def make_layer(quant=None, **options):
    return MoELayer(make_weights(quant, **options), make_router())


def with_zero_points():
    weights = make_weights("w4a16")
    zeros = (torch.randint_like(m.scales, -2, 3, dtype=torch.int8) for m in (weights.w13, weights.w2))
    return ExpertWeights(*(replace(m, zero_points=z) for m, z in zip((weights.w13, weights.w2), zeros, strict=True)))


def of_views():
    weights, scale = make_weights(), torch.ones((), device=DEVICE)
    return ExpertWeights(weights.w13.chunk(2, 1), weights.w2.mT.contiguous().mT, input_scales=(scale, scale))


KINDS = {
    **{quant or "float": lambda quant=quant: make_weights(quant, bias=True, shared=1) for quant in (None, *SCHEMES)},
    "gpt-oss": lambda: make_weights("fp8", interleaved=True, activation=Activation(alpha=1.7, limit=1, up_offset=1)),
    "ungated": lambda: make_weights(activation="relu2"),
    "zero points": with_zero_points,
    "views": of_views,
    "shard": lambda: make_weights("mxfp4").shard(1, 2),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_state_round_trips(kind, hidden, tmp_path):
    weights, router = KINDS[kind](), make_router()
    layer, wanted = MoELayer(weights, router), moe_dispatch.run(hidden, weights, router(hidden))
    assert same_bits(layer(hidden), wanted) and weights.router is None
    torch.save(layer.state_dict(), tmp_path / "layer.pt")
    save_file(layer.state_dict(), tmp_path / "layer.safetensors")
    for state in (torch.load(tmp_path / "layer.pt", weights_only=True), load_file(tmp_path / "layer.safetensors")):
        assert same_bits(MoELayer.from_state_dict(state).to(DEVICE)(hidden), wanted)
        alike, unlike = KINDS[kind](), KINDS[kind]().dequantize()
        for other in (MoELayer(alike, make_router()), MoELayer(unlike.quantize("int8"), make_router())):
            other.load_state_dict(state)
            assert same_bits(other(hidden), wanted)
    assert same_bits(copy.deepcopy(layer)(hidden), wanted)


def test_version_1_opens():
    """Written out by hand, as it is stored. Never change this test: add one for a new version."""
    description = """{"version": 1, "tensors": ["w13", "w13_scales", "w2", "w2_scales", "bias2", "router_weight"],
        "dtype": "float32", "format": {"element": "int4", "block": [1, 32], "scale": "float"}, "quant": "w4a16",
        "activation": {"name": "relu2", "gated": false, "alpha": 1.0, "limit": null, "clamp_after": false,
            "up_offset": 0.0, "gate_cap": null, "up_cap": null},
        "interleaved": false, "shared": 0,
        "router": {"k": 1, "scoring": "softmax", "renormalize": true, "softcap": null, "groups": null,
            "top_groups": null, "routed_scaling_factor": 2.0}}"""
    state = {
        "description": torch.tensor(list(description.encode()), dtype=torch.uint8),
        "w13": torch.tensor([[[0x9A], [0x87]]], dtype=torch.uint8),  # [[2, 1], [-1, 0]]
        "w13_scales": torch.tensor([[[0.5], [1.0]]]),
        "w2": torch.tensor([[[0xF9], [0x86]]], dtype=torch.uint8),  # [[1, 7], [-2, 0]]
        "w2_scales": torch.tensor([[[1.0], [3.0]]]),
        "bias2": torch.tensor([[0.5, 0.0]]),
        "router_weight": torch.ones(1, 2),
    }
    layer = MoELayer.from_state_dict(state)
    assert layer(torch.tensor([1.0, 2.0])).tolist() == [9.0, -48.0]
    assert json.loads(bytes(layer.state_dict()["description"].tolist())) == json.loads(description)


def test_a_backends_own_layout_is_held_once_and_undone_to_leave(monkeypatch, install):
    flashinfer = pytest.importorskip("tests.backends.test_flashinfer")
    monkeypatch.delenv("MOE_DISPATCH_BACKEND")
    flashinfer.as_blackwell(monkeypatch, install)
    case = flashinfer.packed_case("nvfp4", hidden=160)
    plain, layer = MoELayer(case.weights), MoELayer(case.weights.prepare())
    wanted, state = plain(case.hidden, case.topk, backend="flashinfer_fp4"), plain.state_dict()
    assert layer.half().bfloat16().weights.w2.layout and layer.gate.data_ptr() == layer.up.data_ptr()
    for saved in (layer.state_dict(), copy.deepcopy(layer).state_dict()):
        assert list(saved) == list(state) and all(same_bits(saved[name][None], state[name][None]) for name in state)
    restored = weakref.ref(layer.state_dict()["w2"].untyped_storage())
    assert restored() is None
    layer.load_state_dict(state)
    assert layer.weights.w2.layout and same_bits(layer(case.hidden, case.topk), wanted)
    assert layer.to("meta").weights.w2.layout is None


def test_a_loaded_layer_is_the_models(tmp_path):
    model, hidden = tiny_model("deepseek_v3"), normal(1, 5, 64)
    model.save_pretrained(tmp_path)
    layer = MoELayer(moe_dispatch.load(tmp_path, 0, shared=True)).to(DEVICE)
    wanted = first_block(model)(hidden).detach()
    assert (layer(hidden) - wanted).abs().max() <= 2.0**-16 * wanted.abs().max()


@pytest.mark.parametrize("quant", ["fp8", "nvfp4", "mxfp4", "w4a8"])
def test_a_cast_leaves_packed_data_scales_and_the_router_alone(quant, hidden):
    layer = make_layer(quant)
    before, wanted = dict(layer.named_buffers()), layer(hidden)
    for cast in (layer.half, layer.float, lambda: layer.type(torch.float16), lambda: layer.to(DEVICE, torch.float16)):
        cast()
        assert all(same_bits(getattr(layer, name)[None], tensor[None]) for name, tensor in before.items())
    assert layer.weights.dtype == torch.float16 and same_bits(layer(hidden), wanted)


def test_float_weights_follow_casts_and_moves_and_are_let_go(hidden):
    layer = make_layer(bias=True)
    wanted = moe_dispatch.run(hidden.float(), layer.weights.dequantize(torch.float32), layer.weights.router(hidden))
    layer(hidden)
    storage = weakref.ref(layer.w2.untyped_storage())
    assert layer.float().bias2.dtype == torch.float32 and storage() is None
    with pytest.raises(InvalidInputError, match="float64"):
        layer.double()
    assert same_bits(layer(hidden.float()), wanted)
    state = layer.state_dict()
    assert all(tensor.is_meta for tensor in layer.to("meta").buffers())
    with pytest.raises(InvalidInputError, match="assign=True"):
        layer.load_state_dict(state)
    layer.load_state_dict(state, assign=True)
    assert same_bits(layer(hidden.float()), wanted)


def test_a_like_state_is_loaded_in_place_and_another_takes_the_layers_dtype(hidden):
    layer, source = make_layer("fp8"), make_layer("fp8")
    addresses = [tensor.data_ptr() for tensor in layer.buffers()]
    layer(hidden)
    torch.nn.Sequential(layer).load_state_dict(torch.nn.Sequential(source).state_dict())
    assert addresses == [tensor.data_ptr() for tensor in layer.buffers()] and same_bits(layer(hidden), source(hidden))
    source = make_layer(dtype=torch.float32)
    layer.load_state_dict(source.state_dict())
    assert layer.w2.dtype == torch.bfloat16 and layer.router_weight.data_ptr() != source.router_weight.data_ptr()


def test_buffers_that_are_replaced_are_followed(hidden):
    layer = make_layer()
    wanted = layer(hidden)
    assert same_bits(torch.func.functional_call(layer, {"w2": 2 * layer.w2}, hidden), 2 * wanted)
    assert same_bits(layer(hidden), wanted)
    layer.w2 = -layer.w2
    assert same_bits(layer(hidden), -wanted)


def test_compiles_whole(hidden):
    layer = make_layer("fp8")
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert same_bits(compiled(hidden), layer(hidden))
    layer.load_state_dict(make_layer("w4a16").state_dict())
    assert same_bits(compiled(hidden), layer(hidden))


def test_a_callable_activation_stays_with_its_layer(hidden):
    layer, other = (make_layer(activation=torch.nn.PReLU(init=slope, device=DEVICE)) for slope in (0.1, 0.9))
    with pytest.raises(UnsupportedError, match="callable"):
        MoELayer.from_state_dict(layer.state_dict())
    other.load_state_dict(layer.state_dict())
    assert same_bits(other(hidden), layer(hidden))


def test_what_a_subclass_adds_is_cast_saved_and_loaded(hidden):
    layer, other = make_layer("fp8"), make_layer()
    for each in (layer, other):
        each.gain, each.offset = torch.nn.Parameter(normal(H)), torch.nn.Buffer(normal(H))
        each.bfloat16()
    other.load_state_dict(copy.deepcopy(layer).state_dict())
    assert other.gain.dtype == other.offset.dtype == torch.bfloat16 and same_bits(other(hidden), layer(hidden))
    assert torch.equal(other.gain, layer.gain) and torch.equal(other.offset, layer.offset)


def test_without_a_router_it_takes_topk_and_the_options_of_run():
    case = make_case(weight_on_input=True)
    layer = MoELayer((case.weights.w13, case.weights.w2))
    assert same_bits(layer(case.hidden, case.topk, weight_on_input=True), case.run())
    with pytest.raises(InvalidInputError, match="no router"):
        layer(case.hidden)


@pytest.mark.parametrize(
    ("router", "message"),
    [
        (lambda: torch.nn.Linear(H, E), "must be a moe_dispatch.Router"),
        (lambda: make_router(6), r"\[E, H\] = \[4, 128\]"),
        (lambda: replace(make_router(), k=3), "k must be"),
        (lambda: replace(make_router(), weight=None), "weight must be a tensor"),
        (lambda: replace(make_router(), logit_bias=normal(1)), "logit_bias must be"),
        (lambda: make_router().to("meta"), "one device"),
    ],
)
def test_a_wrong_router_is_refused(router, message):
    with pytest.raises(InvalidInputError, match=message):
        MoELayer(make_weights(), router())


def described(state, **changes):
    text = json.dumps(json.loads(bytes(state["description"].tolist())) | changes)
    return state | {"description": torch.tensor(list(text.encode()), dtype=torch.uint8)}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: described(state, version=3), "version 3.*upgrade"),
        (lambda state: described(state, format={"bits": 8}), "damaged"),
        (lambda state: described(state, quant="int8"), "quant is 'int8'"),
        (lambda state: state | {"description": state["description"][:-5]}, "JSON"),
        (lambda state: {name: state[name] for name in state if name != "description"}, "'description'"),
        (lambda state: {name: state[name] for name in state if name != "bias2"}, "lacks bias2"),
        (lambda state: state | {"w2": state["w2"].bfloat16()}, "data must be"),
        (lambda state: MoELayer(make_weights("fp8", experts=6), make_router(6)).state_dict(), "E=6"),
        (lambda state: MoELayer(make_weights("fp8")).state_dict(), "without a router"),
    ],
)
def test_a_wrong_state_is_refused_whole(damage, message, hidden):
    layer, state = make_layer("fp8", bias=True), damage(make_layer("fp8", bias=True).state_dict())
    before = layer(hidden)
    with pytest.raises(moe_dispatch.MoEDispatchError, match=message):
        layer.load_state_dict(state, strict=False)
    assert same_bits(layer(hidden), before)


def test_missing_and_unexpected_keys_are_reported():
    layer = make_layer()
    assert layer.load_state_dict({}, strict=False).missing_keys == list(layer.state_dict())
    assert layer.load_state_dict(layer.state_dict() | {"w3": normal(1)}, strict=False).unexpected_keys == ["w3"]


def test_a_prepared_layer_takes_a_state_whose_tensors_it_renames(monkeypatch, hidden):
    monkeypatch.delenv("MOE_DISPATCH_BACKEND")
    source = make_layer("w4a16").cpu()
    layer = MoELayer(make_weights("w4a16").to("cpu").prepare(), make_router().to("cpu"))
    layer.load_state_dict(source.state_dict())
    assert "w13" in source.state_dict() and "gate" in layer.state_dict()
    assert same_bits(layer(hidden.cpu()), source(hidden.cpu(), backend="torch_int4"))


@pytest.mark.parametrize("part", ["router", "w2", "bias2"])
def test_a_state_replaces_what_was_assigned_to_the_weights(part, hidden):
    layer, other = make_layer(), make_layer(bias=part == "bias2")
    setattr(layer.weights, part, getattr(make_layer(bias=True).weights, part))
    layer.load_state_dict(other.state_dict())
    assert same_bits(layer(hidden), other(hidden))


def test_assignments_to_the_weights_and_to_a_buffer_both_count(hidden):
    layer, other = make_layer(), make_layer()
    wanted = MoELayer((layer.w13, other.w2), other.weights.router)(hidden)
    layer.weights.router = other.weights.router
    layer.w2 = other.w2
    assert same_bits(layer(hidden), wanted)


@pytest.mark.parametrize("interim", [None, torch.zeros(E, H, device=DEVICE)], ids=["removed", "replaced"])
def test_the_last_assignment_counts(interim, hidden):
    layer = make_layer(bias=True)
    wanted, bias = layer(hidden), layer.bias2
    layer.weights.bias2 = interim
    layer.bias2 = bias
    assert same_bits(layer(hidden), wanted)


def test_packed_matrices_can_be_assigned(hidden):
    layer, other = make_layer("w4a16"), make_weights("w4a16")
    layer.w13, layer.w2 = tuple(side.weight for side in other.projections()[:2]), other.w2
    assert torch.allclose(layer(hidden), MoELayer(other, layer.router)(hidden), rtol=2**-7, atol=1e-5)


def test_an_assigned_parameter_is_a_parameter(hidden):
    layer, other = make_layer(), make_layer()
    for name, tensor in other.named_buffers():
        setattr(layer, name, torch.nn.Parameter(tensor))
    assert same_bits(layer(hidden), other(hidden)) and not list(layer.buffers())


@pytest.mark.parametrize(
    ("quant", "copy_of"),
    [
        (None, lambda weights: weights.quantize("fp8")),
        ("fp8", lambda weights: weights.dequantize()),
        (None, lambda weights: weights.shard(0, 2)),
        ("fp8_tensor", lambda weights: weights.shard(0, 2, by="intermediate")),
    ],
    ids=["quantize", "dequantize", "by experts", "along I"],
)
def test_loading_into_a_copy_leaves_its_source_alone(quant, copy_of, hidden):
    source = make_layer(quant, bias=True)
    wanted = source(hidden)
    MoELayer(copy_of(source.weights)).load_state_dict(
        MoELayer(copy_of(make_layer(quant, bias=True).weights)).state_dict()
    )
    assert same_bits(source(hidden), wanted)


def test_autocast_does_not_change_the_routing():
    router, hidden = make_router(), normal(64, H)
    with torch.autocast(DEVICE.type):
        got = router(hidden)
    assert all(map(torch.equal, got, router(hidden)))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("activation", lambda: Activation(limit=0.1)),
        ("activation", lambda: "gelu"),
        ("activation", torch.nn.Mish),
        ("interleaved", lambda: True),
        ("weight_on_input", lambda: True),
        ("bias2", lambda: normal(E, H)),
    ],
)
@pytest.mark.parametrize("first", ["silu", torch.nn.ReLU()], ids=["named", "module"])
def test_an_assigned_setting_takes_effect(name, value, first, hidden):
    layer, value = make_layer(activation=first), value()
    before, router = layer(hidden), layer.weights.router
    wanted = MoELayer(ExpertWeights(layer.w13, layer.w2, **{"activation": first} | {name: value}), router)
    setattr(layer, name, value)
    assert same_bits(layer(hidden), wanted(hidden)) and not same_bits(layer(hidden), before)
    assert list(layer.state_dict()) == list(wanted.state_dict())


def test_a_wrong_setting_is_refused_and_a_subclasss_own_modules_are_not_settings(hidden):
    layer = make_layer()
    wanted = layer(hidden)
    for name, value in (("activation", "swish"), ("activation", None), ("router", make_router(6))):
        with pytest.raises(InvalidInputError):
            setattr(layer, name, value)
    layer.shared = layer.router = torch.nn.Linear(H, H)
    assert same_bits(layer(hidden), wanted) and "shared.weight" in layer.state_dict()


def test_an_assigned_quant_takes_effect_or_is_refused(hidden):
    layer = make_layer("fp8")
    before, wanted = layer(hidden), layer(hidden, quant="fp8_w8a16")
    layer.quant = "fp8_w8a16"
    assert same_bits(layer(hidden), wanted) and not same_bits(wanted, before)
    for wrong in ("int8", "fp9", 8):
        with pytest.raises(InvalidInputError, match="quant"):
            layer.quant = wrong
    assert same_bits(MoELayer.from_state_dict(layer.state_dict())(hidden), wanted)
    with pytest.raises(InvalidInputError, match=r"floats.*\.quantize\("):
        make_layer().quant = "fp8"


def test_a_router_can_be_taken_away_but_not_replaced_by_a_function(hidden):
    layer = make_layer()
    with pytest.raises(InvalidInputError, match=r"must be a moe_dispatch\.Router"):
        layer.router = lambda hidden: None
    layer.router = None
    with pytest.raises(InvalidInputError, match="no router"):
        layer(hidden)
    assert not [name for name in (*layer.state_dict(), *dict(layer.named_buffers())) if "router" in name]


@pytest.mark.parametrize("name", ["bias", "logit_bias"])
def test_a_router_takes_a_bias_that_it_lacked(name, hidden):
    weights, router = make_weights(), make_router()
    layer = MoELayer(weights, replace(router, **{name: None}))
    setattr(layer, f"router_{name}", getattr(router, name))
    assert same_bits(layer(hidden), MoELayer(weights, router)(hidden)) and f"router_{name}" in layer.state_dict()


def test_an_assigned_setting_can_be_read_back(hidden):
    layer, router = make_layer(), make_router()
    layer.router, layer.activation = router, "gelu"
    assert layer.router is router and layer.activation == Activation("gelu") and not hasattr(layer, "gain")
    assert layer.to("meta").router.weight.is_meta


def test_a_subclass_can_drop_its_own_module_of_a_settings_name(hidden):
    layer = make_layer()
    wanted = layer(hidden)
    layer.router = torch.nn.Linear(H, H)
    layer.router = None
    assert same_bits(layer(hidden), wanted) and not list(layer.parameters())


def test_a_layer_from_a_state_owns_its_tensors(hidden, tmp_path):
    source, other, path = make_layer("fp8", bias=True), make_layer("fp8", bias=True), tmp_path / "layer.safetensors"
    wanted = source(hidden)
    MoELayer.from_state_dict(source.state_dict()).load_state_dict(other.state_dict())
    assert same_bits(source(hidden), wanted)
    save_file(source.state_dict(), path)
    mapped = MoELayer.from_state_dict(load_file(path))
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert same_bits(mapped.to(DEVICE)(hidden), wanted)


def test_the_layer_stays_whole_while_it_is_saved_loaded_and_moved(hidden):
    class Busy(MoELayer):
        def get_extra_state(self):
            return self(hidden)

        def set_extra_state(self, state):
            assert same_bits(self(hidden), state)

    layer = Busy(make_weights("fp8"), make_router())
    state = layer.state_dict()
    assert same_bits(state["_extra_state"], layer(hidden))
    layer.load_state_dict(state)


def test_weights_that_left_out_shared_experts_unasked_are_refused_in_every_form():
    weights = make_weights()
    weights.shared_undecided = True
    for form in (weights, weights.quantize("fp8").prepare(), weights.shard(0, 2), weights.to("meta")):
        with pytest.raises(InvalidInputError, match=r"shared=True .* shared=False"):
            MoELayer(copy.deepcopy(form))


def test_weight_on_input_is_carried_and_saved_as_version_2():
    case = make_case()
    weights = ExpertWeights(case.weights.w13, case.weights.w2, weight_on_input=True).quantize("int8").shard(0, 1)
    state, plain = MoELayer(weights).state_dict(), case.but(quant="int8")
    layer = MoELayer.from_state_dict(state)
    assert json.loads(bytes(state["description"].tolist()))["version"] == 2
    assert same_bits(layer(case.hidden, case.topk), plain.run(weight_on_input=True))
    assert same_bits(layer(case.hidden, case.topk, weight_on_input=False), plain.run())


@pytest.mark.parametrize("trained", ["w2", "bias2", "router", "activation"])
def test_trainable_tensors_never_lose_their_gradients_silently(trained, hidden):
    slope = torch.nn.PReLU(device=DEVICE).requires_grad_(trained == "activation")
    weights, router = make_weights(bias=True, activation=slope), make_router()
    if trained != "activation":
        (router.weight if trained == "router" else getattr(weights, trained)).requires_grad_()
    layer = MoELayer(weights, router).float()
    layer(hidden.float()).sum().backward()
    assert [tensor.grad.any() for tensor in (*layer.parameters(), *layer.buffers()) if tensor.requires_grad] == [True]
