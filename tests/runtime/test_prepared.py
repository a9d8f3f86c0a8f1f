"""Weights are live or owned, never stale."""

import gc
import os
import signal
import threading
import weakref
from dataclasses import replace

import pytest
import torch

from moe_dispatch import ExpertWeights, MoELayer, QuantizedTensor
from moe_dispatch.backend import derived
from moe_dispatch.base.log import warn_once
from moe_dispatch.ops import conversion, sizes
from moe_dispatch.quant.schemes import SCHEMES
from moe_dispatch.runtime import dispatch
from moe_dispatch.testing.cases import make_case, same_bits
from moe_dispatch.testing.suite.checks import accepted, check
from moe_dispatch_backends.reference import TorchBackend
from tests.support.backends import DEVICE

on_the_cpu = pytest.mark.skipif(DEVICE.type != "cpu", reason="it watches the torch version")


def fused_step(tensor):
    tensor.grad = torch.ones_like(tensor)
    torch.optim.AdamW([tensor], lr=0.05, fused=True).step()


WRITES = {
    "counted": lambda tensor: tensor.mul_(2),
    "through data": lambda tensor: tensor.data.mul_(2),
    "new data": lambda tensor: setattr(tensor, "data", 2 * tensor),
    "fused optimizer": fused_step,
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("how", ["plain", "prepared", "pair", "compiled"])
def test_quant_follows_every_kind_of_write(write, how):
    case = make_case(quant="fp8")
    floats = case.weights
    held = {"prepared": floats.prepare("torch"), "pair": (floats.w13, floats.w2)}.get(how, floats)
    run = case.but(weights=held).run
    run = torch.compile(run, fullgraph=True, backend="aot_eager") if how == "compiled" else run
    before = run("torch")
    write(floats.w2)
    assert same_bits(run("torch"), case.but(weights=floats.quantize("fp8")).run("torch"))
    assert not same_bits(run("torch"), before)


def test_quant_follows_writes_in_inference_mode(backend):
    with torch.inference_mode():
        case = make_case(quant="fp8")
        first = check(case, backend)
        case.weights.w2.mul_(2)
        assert same_bits(case.run(backend), 2 * first)


@pytest.mark.parametrize("quant", SCHEMES)
def test_converting_in_the_call_gives_the_bits_of_quantize(quant):
    expert_map = torch.tensor([3, -1, 0, 1, 4, 2], device=DEVICE)
    case = make_case(3, experts=5, intermediate=192, shared=1, bias=True, quant=quant, expert_map=expert_map)
    case = case.routed([[0, 1], [5, 7], [-1, 0]])
    assert same_bits(case.run("torch"), case.but(weights=case.weights.quantize(quant)).run("torch"))


@on_the_cpu
def test_only_the_experts_in_use_are_converted_and_one_line_says_so(monkeypatch, caplog):
    converted, stock = [], conversion.quantize_into
    monkeypatch.setattr(conversion, "quantize_into", lambda *given: converted.extend(given[2]) or stock(*given))
    warn_once.cache_clear()
    case = make_case(2, experts=8, shared=1, quant="fp8").routed([[5, -1], [2, 5]])
    case.run("torch"), case.run("torch")
    assert set(converted) == {2, 5, 8} and len(caplog.messages) == 1 and ".quantize(" in caplog.messages[0]


@pytest.mark.parametrize("quant", [None, "fp8"])
def test_nothing_holds_the_weights_or_their_conversion(backend, quant, monkeypatch):
    made, stock = [], conversion.empty_quantized
    monkeypatch.setattr(conversion, "empty_quantized", lambda *given: made.append(stock(*given)) or made[-1])
    case = make_case(quant=quant, intermediate=192, bias=True)
    accepted(case, backend)
    case.run(backend)
    converted = [weakref.ref(made.pop().data.untyped_storage()) for _ in range(len(made))]
    moved, freed = (weakref.ref(t.untyped_storage()) for t in (case.weights.w2, case.weights.w13))
    if DEVICE.type == "cpu":
        gc.collect()  # the interpreter's frames
    gc.disable()
    try:
        case.weights.w2.data = case.weights.w2.clone()  # as `Module.to` does
        assert moved() is None and all(storage() is None for storage in converted)
        del case
        assert freed() is None
    finally:
        gc.enable()


def test_scales_whose_blocks_span_gate_and_up_are_read_live(backend):
    case = make_case(intermediate=192)
    format = SCHEMES["fp8"].weights
    w13, w2 = (QuantizedTensor(*format.encode(matrices), format) for matrices in (case.weights.w13, case.weights.w2))
    case.weights = ExpertWeights(w13, w2)
    before = check(case, backend)
    w13.scales.data.mul_(0.5)
    assert not same_bits(check(case, backend), before)


@on_the_cpu
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_runs_though_another_thread_was_converting(monkeypatch):
    case, inside, done = make_case(quant="fp8", hidden=16, intermediate=16), threading.Event(), threading.Event()
    stock = conversion.quantize_into

    def stuck(*given):
        if threading.current_thread() is other:
            inside.set(), done.wait()
        stock(*given)

    monkeypatch.setattr(conversion, "quantize_into", stuck)
    (other := threading.Thread(target=case.run, args=["torch"])).start()
    inside.wait()
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(60), torch.set_num_threads(1)
            os._exit(not case.run("torch").any())
        finally:
            os._exit(1)
    done.set(), other.join()
    assert os.waitpid(child, 0)[1] == 0


class Plugin(TorchBackend):
    """Its `prepare` passes w2 through `take`."""

    name, priority = "plugin", 9

    def __init__(self, take=lambda w2: w2, **declared):
        self.take, self.asked = take, 0
        self.capabilities = replace(self.capabilities, **{"prepares_views": False} | declared)

    def prepare(self, weights):
        self.asked += 1
        return weights.with_matrices([*weights.matrices()[:-1], self.take(weights.w2)])


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("take", [torch.clone, lambda w2: derived(w2, "copy", w2.clone)], ids=["clone", "derived"])
def test_a_plugin_that_copies_is_asked_in_every_call(install, take, prepared):
    install(Plugin(take))
    case = make_case()
    case.weights = case.weights.prepare() if prepared else case.weights
    first = case.run()
    case.weights.w2.data.mul_(2)
    assert same_bits(case.run(), 2 * first)


def test_a_plugin_that_takes_views_is_asked_once_even_of_plain_pairs(install):
    install(plugin := Plugin(prepares_views=True))
    case = make_case()
    first = case.run()
    case.weights.w2.data.mul_(2)
    assert same_bits(case.but(weights=(case.weights.w13[:], case.weights.w2[:])).run(), 2 * first) and plugin.asked == 1
    case.weights.w2.data = 2 * case.weights.w2
    assert same_bits(case.run(), 4 * first) and plugin.asked == 2


@pytest.fixture
def unaligned(install):
    """A layer whose rows of scales take 8 and 3 bytes, and a backend that likes them at multiples of 16."""
    install(Plugin(prepares_views=True, scale_alignment=16), TorchBackend())
    case = make_case(intermediate=96, bias=True)
    return case.but(weights=case.weights.quantize("mxfp4"))


def overwrite(weights):
    weights.w2.data.data.copy_(weights.w2.data.roll(1, 0))
    weights.w2.scales.data.view(torch.uint8).add_(1)
    weights.bias2.data.mul_(2)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_weights_that_own_their_memory_get_padded_scales_in_place(unaligned, mode):
    with mode():
        source = unaligned.weights.dequantize().quantize("mxfp4")
    layer, old = MoELayer(source), weakref.ref(source.w2.scales.untyped_storage())
    wanted, prepared = unaligned.but(weights=source).run(), unaligned.but(weights=source.prepare())
    assert prepared.weights.w2.scales.stride(1) == 16 and same_bits(prepared.run(), wanted) and old() is None
    assert all(a is b for a, b in zip(prepared.weights.tensors(), source.tensors(), strict=True))
    with mode():
        overwrite(source)
    assert same_bits(prepared.run(), layer(unaligned.hidden, unaligned.topk)) and not same_bits(prepared.run(), wanted)


@pytest.mark.parametrize("captured", [False, True])
def test_data_is_padded_where_that_costs_little_and_only_a_graph_keeps_the_old(captured, install, monkeypatch):
    install(Plugin(prepares_views=True, data_alignment=64, features=("graph_capture", "strided_weights")))
    case = make_case(hidden=1984, intermediate=192, experts=2)  # rows of 992 and 96 bytes
    case = case.but(weights=case.weights.quantize("mxfp4"))
    with monkeypatch.context() as patch:
        patch.setattr(dispatch, "is_capturing", lambda device: captured)
        wanted, old = case.run(), weakref.ref(case.weights.w13.data.untyped_storage())
    assert case.weights.map_tensors(lambda _, tensor: tensor).prepare().w13.data is case.weights.w13.data  # not owned
    prepared = case.but(weights=case.weights.prepare())
    assert [matrices.data.stride(1) for matrices in prepared.weights.matrices()] == [1024, 96]
    assert same_bits(prepared.run(), wanted) and (old() is not None) == captured
    assert MoELayer(prepared.weights).state_dict()["w13"].is_contiguous()
    del case
    assert old() is None


@pytest.mark.parametrize(
    ("quant", "hidden", "row_bytes"),
    [("nvfp4", 2688, 1408), ("mxfp4", 2688, 1344), ("mxfp4", 2880, 1472), ("nvfp4", 1856, 960), ("nvfp4", 704, 352)],
)
def test_rows_are_padded_to_what_fits_in_a_twentieth_more(quant, hidden, row_bytes, install):
    """At 2,688 inputs, mxfp4's scales have already taken some of that."""
    features = ("strided_weights", "split_gate_up")
    install(Plugin(prepares_views=True, data_alignment=128, scale_alignment=16, features=features))
    weights = make_case(hidden=hidden, intermediate=32, experts=2).weights.quantize(quant)
    assert weights.prepare().matrices()[0].data.stride(1) == row_bytes


@pytest.mark.parametrize("quant", ["nvfp4", "mxfp4", "w4a16"])
def test_a_state_is_loaded_into_padded_rows_where_they_lie(quant, install):
    features = ("strided_weights", "split_gate_up", "zero_points")
    install(Plugin(prepares_views=True, data_alignment=128, scale_alignment=16, features=features))

    def draw():
        weights = make_case(hidden=2880, intermediate=32, experts=2).weights.quantize(quant)
        if quant != "w4a16":
            return weights
        shifted = [
            replace(m, zero_points=torch.randint_like(m.scales, 4, dtype=torch.int8)) for m in weights.matrices()
        ]
        return ExpertWeights(*shifted).take_ownership()

    layer, other = MoELayer(draw().prepare()), MoELayer(draw())
    held = list(layer.weights.tensors())
    assert not held[0].is_contiguous()
    layer.load_state_dict(other.state_dict())
    assert all(map(same_bits, held, other.weights.tensors()))
    assert [tensor.data_ptr() for tensor in layer.weights.tensors()] == [tensor.data_ptr() for tensor in held]


@pytest.mark.parametrize("alignment", [16, 48, 128, 4096])
def test_padded_rows_count_as_aligned_wherever_they_are_allocated(alignment):
    """Or `prepare` would pad them for ever."""
    like = torch.empty(0, dtype=torch.uint8)
    held = [sizes.zeros_with_aligned_rows(like, (2, 3, 10), alignment) for _ in range(32)]
    assert all(sizes.has_aligned_rows(rows, alignment) for rows in held)
    assert not any(sizes.has_aligned_rows(rows[..., 8:], alignment) for rows in held)


def test_tensors_that_the_caller_holds_are_left_alone_and_their_snapshot_is_whole(unaligned):
    owned = unaligned.weights
    views = [replace(matrices, scales=matrices.scales[:]) for matrices in owned.matrices()]
    prepared = unaligned.but(weights=ExpertWeights(*views, bias13=owned.bias13, bias2=owned.bias2).prepare())
    del views
    before, addresses = unaligned.run(), [tensor.data_ptr() for tensor in prepared.weights.tensors()]
    assert owned.w2.scales.is_contiguous() and prepared.weights.w2.scales.stride(1) == 16
    overwrite(owned)
    assert same_bits(prepared.run(), before)
    prepared.weights.refresh()
    assert same_bits(prepared.run(), unaligned.run()) and not same_bits(prepared.run(), before)
    assert addresses == [tensor.data_ptr() for tensor in prepared.weights.tensors()]
    overwrite(prepared.weights), overwrite(owned)
    assert same_bits(prepared.run(), unaligned.run())


def test_padded_scales_are_saved_plain_and_loaded_in_place(unaligned):
    other = MoELayer(make_case(intermediate=96, bias=True).weights.quantize("mxfp4"))
    layer = MoELayer(unaligned.weights.prepare())
    address = layer.w2_scales.data_ptr()
    layer.load_state_dict(other.state_dict())
    assert layer.w2_scales.data_ptr() == address and layer.state_dict()["w2_scales"].is_contiguous()
    assert same_bits(layer(unaligned.hidden, unaligned.topk), other(unaligned.hidden, unaligned.topk))


def test_a_plain_layout_is_prepared_without_a_copy(install):
    install(Plugin(prepares_views=True, scale_alignment=16))
    packed = make_case(hidden=512, intermediate=512, experts=2).weights.quantize("mxfp4")
    held = ExpertWeights(replace(packed.w13), replace(packed.w2))
    assert all(a is b for a, b in zip(held.prepare().tensors(), held.tensors(), strict=True))
