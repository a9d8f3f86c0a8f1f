"""`flashinfer_fp4` through flashinfer's real Python layer and autotuner, over stand-ins for its native modules."""

import gc
import logging
import re
import weakref
from dataclasses import replace

import pytest
import torch

import moe_dispatch
from moe_dispatch import Activation, ExpertWeights, InvalidInputError, UnsupportedError
from moe_dispatch.backend import Target, Tuning
from moe_dispatch.base import devices
from moe_dispatch.ops.launch import sample_call
from moe_dispatch.runtime import dispatch, prepare
from moe_dispatch.testing.cases import make_case, same_bits, uneven
from moe_dispatch.testing.oracle import expected
from moe_dispatch.testing.suite.checks import assert_within
from moe_dispatch_backends.flashinfer import FlashinferFp4, layout, native
from moe_dispatch_backends.reference import TorchBackend
from tests.support.backends import DEVICE
from tests.support.shards import shards_of

if DEVICE.type != "cpu":
    pytest.skip("the stand-ins take the GPU's place", allow_module_level=True)
flashinfer = pytest.importorskip("flashinfer", reason="./dev installs it")

from moe_dispatch_backends.flashinfer import layer, tactics  # noqa: E402
from tests.support.flashinfer_kernels import DEFAULT_TACTIC, TACTICS, Kernels  # noqa: E402

pytestmark = pytest.mark.xdist_group("flashinfer")
NAME = "flashinfer_fp4"
GPT_OSS = Activation(alpha=1.702, limit=1.0, up_offset=1.0)  # a limit that these inputs reach
each_format = pytest.mark.parametrize("quant", ["nvfp4", "mxfp4"])


class Plain(TorchBackend):
    """Reads data and scales as they lie, as a kernel would."""

    name, priority = "plain", 1

    def prepare(self, weights):
        return weights.with_matrices([replace(matrices, layout=None) for matrices in weights.matrices()])


def as_blackwell(monkeypatch, install):
    """The CPU as an sm100 whose modules are built."""
    for module in (devices, dispatch, prepare):
        monkeypatch.setattr(module, "target_of", lambda device: Target(architecture="sm100"))
    monkeypatch.setattr(native, "_built", {"sm100"})
    install(FlashinferFp4(), Plain(), TorchBackend())
    stand_in = Kernels()
    stand_in.install(monkeypatch)
    return stand_in


@pytest.fixture(autouse=True)
def kernels(monkeypatch, install):
    return as_blackwell(monkeypatch, install)


def packed_case(quant, tokens=4, *, hidden=512, intermediate=128, **options):
    """Neighbouring rows and groups differ 8-fold, up is 4 times gate, and each expert has a size of its own."""
    case = make_case(tokens, hidden=hidden, intermediate=intermediate, **options)
    floats = case.weights
    for matrices in (floats.w13, floats.w2):
        sizes = 1 + torch.arange(len(matrices))[:, None, None] % 4 / 3
        matrices.copy_(uneven(*matrices.shape, block=(1, 1, 32)) * sizes * matrices.shape[2] ** -0.5)
    floats.w13[:, floats.halves()[1]] *= 4
    sample = (case.hidden, (case.scores, case.ids % (len(floats.w2) - floats.shared)))
    weights = floats.quantize(quant, calibration=sample if quant == "nvfp4" else None)
    if weights.input_scales:
        # flashinfer gets a reciprocal. These survive the way there and back, so ties round as in the reference.
        weights.input_scales = tuple(1 / (1 / scale) for scale in weights.input_scales)
    return case.but(weights=weights)


def check(case, backend=NAME, like=None):
    decision = case.explain(backend)
    assert decision.backend == NAME, decision
    got = case.run(backend)
    assert_within(got, *expected(like or case, decision))
    return got


@each_format
@pytest.mark.parametrize(
    "options",
    [
        {"tokens": 1, "k": 1},
        {"tokens": 128, "experts": 3, "k": 3, "intermediate": 256},
        {"hidden": 160, "intermediate": 192},
        {"hidden": 384, "intermediate": 32, "interleaved": True},
        {"shared": 2, "routed_scaling_factor": 2.5},
    ],
    ids=str,
)
def test_matches_the_reference(quant, options):
    check(packed_case(quant, **options))


@pytest.mark.parametrize("activation", [GPT_OSS, Activation(limit=1.0), Activation()], ids=["gpt-oss", "limit", "silu"])
def test_mxfp4_takes_biases_and_clamps(activation):
    check(packed_case("mxfp4", hidden=320, intermediate=320, activation=activation, bias=True, interleaved=True))


def test_gpt_oss_sizes_are_padded_as_flashinfer_pads_them(kernels):
    case = make_case(1, hidden=32, intermediate=32, experts=1, k=1)
    w13, w2 = (
        moe_dispatch.QuantizedTensor(
            torch.randint(256, (1, rows, 1440), dtype=torch.uint8),
            torch.randint(118, 123, (1, rows, 90), dtype=torch.uint8).view(torch.float8_e8m0fnu),
            moe_dispatch.Format("e2m1", (1, 32), "e8m0"),
        )
        for rows in (5760, 2880)
    )
    weights = ExpertWeights(w13, w2, activation=GPT_OSS, interleaved=True)
    check(case.but(hidden=torch.randn(1, 2880).bfloat16(), weights=weights))
    theirs = flashinfer.fused_moe.core.pad_trtllm_moe_weights(w13.data, w13.scales, w2.data, w2.scales, 2880, 2880)
    ours = kernels.launches[-1]
    assert ours.gemm1_weights.shape == theirs.gemm1_weights.shape == (1, 2 * 2944, 3072 // 2)
    assert ours.gemm2_weights.shape == theirs.gemm2_weights.shape == (1, 2944, 2944 // 2)


def test_float_weights_are_converted_and_strided_ones_read():
    check(make_case(quant="mxfp4"))
    case = packed_case("mxfp4")
    w13, w2 = (replace(m, data=m.data.mT.contiguous().mT) for m in (case.weights.w13, case.weights.w2))
    assert same_bits(case.but(weights=ExpertWeights(w13, w2)).run(NAME), case.run(NAME))


@each_format
def test_skipped_slots_add_nothing_and_a_nan_stays_in_its_row(quant):
    case = packed_case(quant).routed([[0, -1], [-1, -1], [4, 65536], [2**32 + 1, 3]])
    clean = check(case)
    assert not clean[1:3].any()
    case.scores[0, 1] = case.hidden[1] = case.hidden[3, 5] = torch.nan
    assert same_bits(case.run(NAME)[:3], clean[:3])


@pytest.mark.parametrize("tokens", [1, 32])
def test_repeated_ids_each_count(tokens):
    case = packed_case("nvfp4", tokens, k=4)
    check(case.routed([[1, 2, 1, 1]] * tokens, [[0.25, 0.5, 0.75, 2.0]] * tokens))


@each_format
def test_an_expert_map_may_hold_fewer_than_k_experts_and_name_one_twice(quant):
    case = packed_case(quant, experts=2, shared=1, expert_map=torch.tensor([-1, 1, -1, 0, 1, 2]))
    check(case.routed([[1, 4, 3, 0], [0, 2, 5, 6], [3, 2, 1, 5], [4, 0, 2, -1]], torch.rand(4, 4)))


def test_no_tokens_launch_nothing(kernels):
    case = packed_case("nvfp4")
    assert case.but(hidden=case.hidden[:0], scores=case.scores[:0], ids=case.ids[:0]).run(NAME).shape == (0, 512)
    assert not kernels.launches


@pytest.mark.parametrize(("bound", "value"), [("MAX_TOKENS", 4), ("MAX_VALUES", 4 * 2 * 512)])
def test_long_batches_go_in_chunks_even_in_place(kernels, monkeypatch, bound, value):
    case = packed_case("nvfp4", 10)
    wanted = expected(case, case.explain(NAME))
    monkeypatch.setattr(layer, bound, value)
    assert_within(case.run(NAME, out=case.hidden), *wanted)
    assert [len(launch.output) for launch in kernels.launches] == [4, 4, 2]


@each_format
def test_odd_addresses_and_strides_give_the_same_bits_and_inputs_stay(quant):
    case = packed_case(quant, 1)
    inputs = [case.hidden, case.scores, case.ids, *(torch.atleast_1d(t) for t in case.weights.tensors())]
    before, wanted = [tensor.clone() for tensor in inputs], case.run(NAME)
    shifted = torch.cat([case.hidden[0, :1], case.hidden[0]])[1:].view(1, -1)
    assert same_bits(case.but(hidden=shifted).run(NAME, out=shifted), wanted)
    assert same_bits(case.but(hidden=case.hidden.view(-1, 1).T).run(NAME), wanted)
    assert all(map(same_bits, inputs, before))


def test_equal_calls_give_equal_bits_on_dirty_memory(monkeypatch):
    case = packed_case("nvfp4", 32, hidden=160, intermediate=96)
    wanted, new_empty = case.run(NAME), torch.Tensor.new_empty

    def dirty(*arguments, **options):
        tensor = new_empty(*arguments, **options)
        tensor.view(torch.uint8).fill_(0xFF)
        return tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", dirty)
    assert same_bits(case.run(NAME), wanted)


@each_format
def test_a_call_never_reads_a_tensor_on_the_host(quant, kernels, monkeypatch):
    """Meta tensors have no values to read."""
    case = packed_case(quant, hidden=160, shared=1, routed_scaling_factor=2.0, expert_map=torch.arange(4))
    problem, case = case.explain(NAME).problem, case.to("meta")
    monkeypatch.setattr(flashinfer.quantization.fp8_quantization, "_check_mxfp8_cuda_capability", lambda device: None)
    kernels.fp4_quantize = kernels.mxfp8_quantize = lambda *arguments: None
    kernels.trtllm_fp4_block_scale_moe = lambda *arguments: kernels.launches.append(arguments)
    tensors = {"hidden": case.hidden, "topk_weights": case.scores, "topk_ids": case.ids, "out": case.hidden}
    call = moe_dispatch.backend.Call(problem=problem, weight_on_input=False, combine=True, **tensors, **case.options)
    layer.FlashinferLayer(case.weights).run(call)
    assert len(kernels.launches) == 1


def sending(change):
    """Passes the backend's arguments through `change` on their way to flashinfer."""

    def mutate(monkeypatch):
        real = layer.trtllm_fp4_block_scale_routed_moe
        monkeypatch.setattr(layer, "trtllm_fp4_block_scale_routed_moe", lambda **given: real(**given | change(given)))

    return mutate


def changing(name, change):
    return sending(lambda given: {name: change(given[name])})


def unshuffled(data):
    return data.unflatten(1, (-1, 4, 8)).transpose(2, 3).flatten(1, 3)


def untiled(scales):
    return scales.view(len(scales), -1, scales.shape[2] // 4, 32, 4, 4).transpose(2, 4).reshape(scales.shape)


def swapping(first, second):
    return sending(lambda given: {first: given[second], second: given[first]})


FAULTS = {
    "gate before up": lambda monkeypatch: monkeypatch.setattr(layout, "HALVES", ("gate", "up")),
    "w13 not shuffled": changing("gemm1_weights", unshuffled),
    "w2 not shuffled": changing("gemm2_weights", unshuffled),
    "w13's scales not tiled": changing("gemm1_weights_scale", untiled),
    "w2's scales not tiled": changing("gemm2_weights_scale", untiled),
    "token scales transposed": changing("hidden_states_scale", lambda scales: scales.T.reshape(scales.shape)),
}
NVFP4_FAULTS = {
    "scalars swapped": swapping("output1_scale_scalar", "output1_scale_gate_scalar"),
    **{f"{name} a quarter too large": changing(name, lambda each: each * 1.25) for name in layer.SCALARS},
    **{f"{name} of another expert": changing(name, lambda each: each.roll(1)) for name in layer.SCALARS},
}
MXFP4_FAULTS = {
    **{f"{name} not shuffled": changing(name, unshuffled) for name in ("gemm1_bias", "gemm2_bias")},
    **{f"no {name}": changing(name, lambda each: None) for name in ("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit")},
}


@pytest.mark.parametrize(
    ("quant", "fault"),
    [*(("nvfp4", name) for name in FAULTS | NVFP4_FAULTS), *(("mxfp4", name) for name in FAULTS | MXFP4_FAULTS)],
)
def test_a_wrong_order_or_scalar_is_caught(monkeypatch, quant, fault):
    options = {"activation": GPT_OSS, "bias": True} if quant == "mxfp4" else {}
    case = packed_case(quant, intermediate=256, **options)
    check(case)
    (FAULTS | NVFP4_FAULTS | MXFP4_FAULTS)[fault](monkeypatch)
    with pytest.raises(AssertionError, match="too far from the reference"):
        check(case)


@each_format
@pytest.mark.parametrize("change", [torch.flatten, lambda scales: scales.T.contiguous()], ids=["flat", "tokens last"])
def test_a_wrong_scale_shape_is_caught(monkeypatch, quant, change):
    changing("hidden_states_scale", change)(monkeypatch)
    with pytest.raises(UnsupportedError, match=r"flashinfer failed on T=4 .*(\[(64|128)\], not|hidden_states_scale)"):
        check(packed_case(quant))


@pytest.mark.parametrize(("quant", "group"), [("nvfp4", 16), ("mxfp4", 32)])
def test_later_calls_get_the_tuned_tactic(kernels, monkeypatch, tmp_path, quant, group):
    small, file = packed_case(quant), str(tmp_path / "tactics.json")
    small = small.but(weights=small.weights.prepare())
    large = make_case(300, hidden=512).but(weights=small.weights)
    large.run()
    assert kernels.launches[-1].config_index == DEFAULT_TACTIC and not kernels.timed
    with monkeypatch.context() as quick:  # the tuner launches each bucket once, up to 8,192 tokens
        quick.setattr("tests.support.flashinfer_kernels.compute", lambda given, format: given.output)
        with flashinfer.autotune(cache=file):
            small.run(NAME)
    assert len(set(kernels.timed)) == 21
    kernels.timed.clear()
    for case, tactic in zip((small, large), TACTICS, strict=True):
        check(case, None)
        launch = kernels.launches[-1]
        assert list(launch.config_index) == tactic and not kernels.timed
        assert launch.hidden_states_scale.shape == (len(case.hidden), 512 // group)

    flashinfer.autotuner.AutoTuner.get().clear_cache()  # as in a new process, and for another layer of these sizes
    with flashinfer.autotune(cache=file):
        packed_case(quant).run(NAME)
    large.run()
    assert list(kernels.launches[-1].config_index) == TACTICS[1] and not kernels.timed

    changing("hidden_states_scale", torch.flatten)(monkeypatch)
    with pytest.raises(UnsupportedError):
        large.run()
    assert kernels.launches[-1].config_index == DEFAULT_TACTIC


def test_tune_saves_the_tactics_and_a_new_process_finds_them(kernels, monkeypatch, tmp_path):
    monkeypatch.setenv("MOE_DISPATCH_CONFIG_DIR", str(tmp_path))
    case, checked = packed_case("mxfp4"), []
    problem = case.explain(NAME).problem
    call = replace(sample_call(problem), hidden=case.hidden, topk_weights=case.scores, topk_ids=case.ids)
    call = replace(call, out=torch.empty_like(case.hidden))
    tuning = Tuning(folder=tmp_path, calls=[call], fastest=lambda part, call, candidates: checked.append(call))
    with monkeypatch.context() as quick:
        quick.setattr("tests.support.flashinfer_kernels.compute", lambda given, format: given.output)
        (path,) = FlashinferFp4().tune(case.weights, tuning)
    assert path.is_relative_to(tmp_path) and checked == [call]

    flashinfer.autotuner.AutoTuner.get().clear_cache()
    tactics.load.cache_clear(), kernels.timed.clear()
    check(case)
    assert list(kernels.launches[-1].config_index) == TACTICS[0] and not kernels.timed


@each_format
def test_prepared_weights_hold_one_copy(kernels, quant):
    case = packed_case(quant)
    wanted, size = check(case), case.weights.nbytes
    plain = [weakref.ref(t.untyped_storage()) for m in case.weights.matrices() for t in (m.data, m.scales)]
    case = case.but(weights=case.weights.prepare())
    gc.collect()
    assert not any(storage() for storage in plain) and case.weights.nbytes == size
    kernels.launches.clear()
    assert same_bits(case.run(), wanted)
    (launch,) = kernels.launches
    assert launch.gemm1_weights.data_ptr() == case.weights.w13[0].data.data_ptr()
    assert launch.gemm2_weights.data_ptr() == case.weights.w2.data.data_ptr()
    assert case.weights.prepare().to("cpu").w2.data is case.weights.w2.data


@each_format
@pytest.mark.parametrize("interleaved", [False, True])
def test_everything_else_undoes_the_layout(quant, interleaved):
    case = packed_case(quant, hidden=160, intermediate=192, interleaved=interleaved, bias=quant == "mxfp4")
    prepared = case.but(weights=case.weights.prepare())
    assert prepared.weights.w2.layout and prepared.weights.w2.shape == case.weights.w2.shape
    ours, wanted = prepared.weights.dequantize(), case.weights.dequantize()
    assert same_bits(ours.w13, wanted.w13) and same_bits(ours.w2, wanted.w2)
    for plain in (prepared.weights.to("meta"), prepared.weights.prepare("plain")):
        assert plain.w2.layout is None and plain.nbytes == case.weights.nbytes
    for backend in ("torch", "plain"):
        assert same_bits(prepared.run(backend), case.run(backend))
    assert same_bits(prepared.run(combine=False), case.run("plain", combine=False))


@each_format
def test_saving_undoes_the_layout(quant, tmp_path):
    weights = packed_case(quant, hidden=160).weights
    torch.save(weights.prepare(), tmp_path / "layer.pt")
    loaded = torch.load(tmp_path / "layer.pt", weights_only=False)
    for got, wanted in zip(loaded.projections(), weights.projections(), strict=True):
        assert got.weight.layout is None
        assert same_bits(got.weight.data, wanted.weight.data) and same_bits(got.weight.scales, wanted.weight.scales)


@each_format
@pytest.mark.parametrize("by", ["experts", "intermediate"])
def test_sharding_undoes_the_layout(quant, by):
    case = packed_case(quant, hidden=160, intermediate=192, interleaved=True, bias=quant == "mxfp4")
    prepared = case.weights.prepare()
    shards = shards_of(prepared, 2, by)
    for shard, wanted in zip(shards, shards_of(case.weights, 2, by), strict=True):
        assert shard.w2.layout is None and shard.nbytes == wanted.nbytes
        check(
            case.but(weights=shard.prepare()), like=case.but(weights=wanted, options={"expert_map": wanted.expert_map})
        )


def test_rearranged_matrices_cannot_be_mixed():
    plain, other = packed_case("nvfp4").weights, packed_case("nvfp4").weights.prepare()
    (gate, up), w2 = (prepared := plain.prepare()).w13, prepared.w2
    for w13, down in (((up, gate), w2), ((gate, other.w13[1]), w2), ((gate, up), plain.w2), (plain.w13, w2)):
        with pytest.raises(InvalidInputError, match="must be passed together"):
            ExpertWeights(w13, down)


def test_compiled_calls_rearrange_nothing_again(monkeypatch):
    case = packed_case("nvfp4", hidden=160)
    wanted, weights = case.run(NAME), case.weights.prepare()
    monkeypatch.setattr(layout, "arrange", None)
    compiled = torch.compile(lambda *batch: moe_dispatch.run(*batch, backend=NAME), fullgraph=True, backend="aot_eager")
    assert same_bits(compiled(case.hidden, weights, (case.scores, case.ids)), wanted)


def change(tensor):
    """A write that torch does not count."""
    tensor.data.copy_(tensor.roll(1, 0) if tensor.dim() else tensor * 0.7)


def layer_with_every_tensor(quant):
    return packed_case(quant, **({"bias": True, "activation": GPT_OSS} if quant == "mxfp4" else {}))


@each_format
@pytest.mark.parametrize("prepared", [False, True])
def test_a_write_to_any_tensor_is_seen(quant, prepared):
    case = layer_with_every_tensor(quant)
    case.weights = case.weights.prepare() if prepared else case.weights
    before = check(case)
    for tensor in case.weights.tensors():
        change(tensor)
        after = check(case)
        assert not same_bits(after, before)
        before = after


def test_unprepared_weights_are_not_chosen_for_and_get_no_copy(kernels):
    case = packed_case("nvfp4")
    assert case.explain(None).backend == "plain" and ".prepare()" in case.explain(None).rejected[NAME]
    check(case)
    copy = weakref.ref(kernels.launches.pop().gemm1_weights.untyped_storage())
    gc.collect()
    assert copy() is None


@each_format
@pytest.mark.parametrize("refreshed", ["source", "result"])
def test_prepared_weights_are_a_whole_snapshot_that_refresh_refills_in_place(quant, refreshed):
    source = layer_with_every_tensor(quant)
    result = source.but(weights=source.weights.prepare())
    before, addresses = result.run(), [tensor.data_ptr() for tensor in result.weights.tensors()]
    for tensor in source.weights.tensors():
        change(tensor)
    assert same_bits(result.run(), before)
    {"source": source, "result": result}[refreshed].weights.refresh()
    assert same_bits(result.run(), source.run(NAME)) and not same_bits(result.run(), before)
    assert addresses == [tensor.data_ptr() for tensor in result.weights.tensors()]


@pytest.mark.parametrize("second", ["torch", NAME])
@pytest.mark.parametrize("refreshed", ["source", "first", "result"])
def test_refresh_reaches_a_snapshot_of_a_snapshot(second, refreshed):
    source = layer_with_every_tensor("nvfp4")
    first = source.weights.prepare()
    result = source.but(weights=first.prepare("torch").prepare(second))
    before = result.run(second)
    for tensor in source.weights.tensors():
        change(tensor)
    if refreshed == "result":
        del first  # as `weights = weights.prepare()` does
        result.weights.refresh()
    else:
        (first if refreshed == "first" else source.weights).refresh()
    assert same_bits(result.run(second), source.run(second)) and not same_bits(result.run(second), before)


def test_refresh_says_so_if_a_part_of_the_source_is_gone():
    source = packed_case("mxfp4").weights
    prepared, data = source.prepare(), source.w2.data
    del source
    with pytest.raises(UnsupportedError, match="w2_scales too, but it was freed"):
        prepared.refresh()
    del data
    assert prepared.refresh() is prepared


def test_nvfp4_takes_a_scale_for_each_experts_intermediate_but_not_for_its_input():
    case = packed_case("nvfp4")
    scale13, scale2 = case.weights.input_scales
    case.weights.input_scales = (scale13, scale2 * torch.tensor([2.0**16, 1, 2, 1]))
    check(case)
    case.weights.input_scales = (scale13 * torch.tensor([2.0**16, 1, 2, 1]), scale2)
    with pytest.raises(UnsupportedError, match="one scale for all experts") as raised:
        case.run(NAME)
    advice = re.search(r"weights\.input_scales = .*input_scales\)", str(raised.value))
    exec(advice[0], {"weights": case.weights})
    assert case.explain(NAME).backend == NAME


def test_prepared_weights_can_be_captured(monkeypatch):
    case = layer_with_every_tensor("mxfp4")
    prepared = case.but(weights=case.weights.prepare())
    monkeypatch.setattr(dispatch, "is_capturing", lambda device: True)
    check(prepared, None, like=case)


@each_format
@pytest.mark.parametrize(
    "fault", [FAULTS["w2's scales not tiled"], changing("top_k", lambda k: 99)], ids=["wrong", "raises"]
)
def test_kernels_that_fail_the_check_are_not_chosen(monkeypatch, caplog, quant, fault):
    case = packed_case(quant, intermediate=256)
    fault(monkeypatch)
    with caplog.at_level(logging.WARNING, "moe_dispatch"):
        prepared = case.but(weights=case.weights.prepare())
    assert prepared.weights.w2.layout is None and same_bits(prepared.run(), case.run("plain"))
    assert f"not using {NAME}: it failed its check against the reference on sm100" in caplog.text


def test_an_unforced_run_does_not_build_but_prepare_does(kernels, monkeypatch, tmp_path):
    monkeypatch.setattr(native, "_built", set())
    monkeypatch.setattr(native, "missing_tools", lambda: None)
    monkeypatch.setattr(flashinfer.jit.env, "FLASHINFER_JIT_DIR", tmp_path)
    case = packed_case("mxfp4")
    case.run()
    assert not kernels.launches and "is not built" in case.explain(None).rejected[NAME]
    check(case.but(weights=case.weights.prepare()), None, like=case)
