"""`ExpertWeights`: converting, copying and changing them."""

import copy
import io
import weakref

import pytest
import torch

import moe_dispatch
from moe_dispatch import Activation, ExpertWeights, Format
from moe_dispatch.testing.cases import make_case, same_bits, uneven
from moe_dispatch.testing.suite.checks import check, each_quant
from tests.support.backends import DEVICE


def test_each_block_uses_its_whole_range_and_rounds_to_nearest():
    matrix, format = uneven(200, 300, block=(128, 128)), Format("e4m3", (128, 128))
    data, scales = format.encode(matrix)
    assert scales.shape == (2, 3)
    torch.testing.assert_close(scales[1, 2], matrix[128:, 256:].abs().max() / 448)
    half_a_step = torch.maximum(matrix.abs() * 2.0**-4, scales.max() * 2.0**-10)
    assert ((format.decode(data, scales) - matrix).abs() <= half_a_step).all()


@pytest.mark.parametrize("layout", [{}, {"intermediate": 192}, {"interleaved": True}], ids=str)
def test_dequantize_gives_the_layout_that_came(layout):
    floats = make_case(bias=True, **layout).weights
    packed = floats.quantize("fp8")
    back = packed.dequantize(torch.float32)
    assert packed.quantize("fp8") is packed and packed.nbytes < 0.52 * floats.nbytes
    assert packed.dequantize().dtype == floats.dtype and same_bits(back.bias2, floats.bias2)
    for got, wanted in ((back.w13, floats.w13), (back.w2, floats.w2)):
        assert ((got - wanted).norm(dim=-1) <= 2.0**-4 * wanted.float().norm(dim=-1)).all()


def test_views_of_one_storage_are_told_apart():
    case = make_case(experts=8, quant="fp8")
    for part in (slice(4), slice(4, 8), slice(0, 8, 2)):
        check(case.but(weights=ExpertWeights(case.weights.w13[part], case.weights.w2[part]), ids=case.ids % 4), "torch")


@each_quant
def test_changed_weights_are_seen(backend, quant):
    case = make_case(quant=quant)
    first = check(case, backend)
    case.weights.w2.mul_(2)
    assert same_bits(case.run(backend), 2 * first)
    case.weights.w2.data = 2 * case.weights.w2
    assert same_bits(case.run(backend), 4 * first)
    case.weights.w2 = 2 * case.weights.w2
    assert same_bits(case.run(backend), 8 * first)


def test_a_changed_activation_is_seen(backend):
    case = make_case()
    first = check(case, backend)
    case.weights.activation = Activation("gelu")
    assert not same_bits(check(case, backend), first)


def test_a_quantized_copy_does_not_hold_the_floats():
    case = make_case()
    source = weakref.ref(case.weights.w2.untyped_storage())
    case.weights = case.weights.quantize("fp8").prepare()
    assert source() is None
    check(case, "torch")


def test_copies_and_pickles_after_a_run(backend):
    case, file = make_case(quant="fp8", bias=True), io.BytesIO()
    wanted = check(case, backend)
    torch.save(case.weights, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for weights in (loaded, copy.deepcopy(case.weights), case.weights.quantize("fp8").to("cpu").to(DEVICE)):
        assert same_bits(case.but(weights=weights).run(backend), wanted)


def test_what_is_known_of_weights_follows_every_attribute():
    """A new object on the same tensors shares what is known only if it gives them the same meaning."""
    case = make_case(hidden=256, intermediate=128, bias=True)
    w13, w2, bias = case.weights.w13, case.weights.w2, case.weights.bias2
    for options in (
        {},
        {"bias13": bias},
        {"bias2": bias},
        {"shared": 1},
        {"interleaved": True},
        {"activation": "gelu"},
    ):
        check(case.but(weights=ExpertWeights(w13, w2, **options), ids=case.ids % 3), "torch")

    packed = case.weights.quantize("int8")
    assert case.but(weights=packed).explain("torch").activation_format is not None
    assert case.but(weights=packed.quantize("w8a16")).explain("torch").activation_format is None

    check(case, "torch")
    bias.transpose_(0, 1)
    with pytest.raises(moe_dispatch.InvalidInputError, match="bias2 must be"):
        case.run("torch")
