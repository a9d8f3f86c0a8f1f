"""What each `quant` converts to, which stored weights it matches, and calibration."""

from dataclasses import replace

import pytest
import torch

from moe_dispatch import ExpertWeights, Format, InvalidInputError, explain
from moe_dispatch.quant.elements import ELEMENTS
from moe_dispatch.quant.schemes import SCHEMES
from moe_dispatch.testing.cases import make_case, normal, same_bits
from moe_dispatch.testing.suite.checks import check
from tests.support.backends import DEVICE

# Bits a weight, and the relative error that outside libraries reach on normal values.
COSTS = {
    "fp8": (8, 0.027),
    "fp8_channel": (8, 0.027),
    "fp8_tensor": (8, 0.027),
    "fp8_w8a16": (8, 0.027),
    "int8": (8, 0.0075),
    "w8a16": (8, 0.0075),
    "w4a8": (4 + 16 / 128, 0.12),
    "w4a16": (4 + 16 / 32, 0.1),
    "nvfp4": (4 + 8 / 16, 0.097),
    "mxfp4": (4 + 8 / 32, 0.12),
    "w12a16": (12 + 8 / 512, 2.0**-9),  # These floats are fp32, so this is bf16's rounding.
}


@pytest.mark.parametrize("quant", SCHEMES)
def test_size_and_error(quant):
    floats = ExpertWeights(normal(2, 1024, 512), normal(2, 512, 512))
    floats.w13[:, 512:] *= 2.0**-20  # so gate and up can't share a scale
    packed, (bits, error) = floats.quantize(quant), COSTS[quant]
    assert packed.nbytes / floats.nbytes * 32 == pytest.approx(bits, rel=0.01)
    back = packed.dequantize()
    for got, wanted in zip((*back.w13.chunk(2, 1), back.w2), (*floats.w13.chunk(2, 1), floats.w2), strict=True):
        assert (got - wanted).norm() < error * wanted.norm()


@pytest.mark.parametrize("quant", SCHEMES)
def test_zeros_stay_zero(quant):
    case = make_case(quant=quant)
    case.weights.w13[0], case.weights.w2[1, :, :32], case.weights.w2[2, 5] = 0, 0, 0
    back = case.weights.quantize(quant).prepare("torch").dequantize()
    assert back.w13.isfinite().all() and back.w2.isfinite().all()
    assert not (back.w13[0].any() or back.w2[1, :, :32].any() or back.w2[2, 5].any())


@pytest.mark.gpu
@pytest.mark.parametrize("quant", SCHEMES)
def test_every_device_converts_to_the_same_bits(quant):
    floats = make_case(experts=32).weights
    here, there = floats.quantize(quant).to("cpu"), floats.to("cpu").quantize(quant)
    assert all(map(same_bits, here.tensors(), there.tensors()))


def test_e2m1_rounds_to_the_nearest_and_ties_to_even():
    values = torch.tensor([0.25, 0.26, 0.75, 1.25, 1.75, 2.5, 2.51, 3.5, 5.0, 5.01, 99.0, -1.3])
    wanted = [0, 0.5, 1, 1, 2, 2, 3, 4, 4, 6, 6, -1.5]
    assert ELEMENTS["e2m1"].decode(ELEMENTS["e2m1"].encode(values)).tolist() == wanted
    assert ELEMENTS["e2m1"].encode(torch.tensor([0.5, -6.0])).tolist() == [0xF1]
    assert ELEMENTS["int4"].encode(torch.tensor([-8.0, 1.0])).tolist() == [0x90]


def test_w12a16_keeps_every_bf16_within_14_binades_of_its_rows_largest():
    every = torch.arange(1 << 16).to(torch.uint16).view(torch.bfloat16).float()
    largest = torch.tensor(
        [[255 / 128], [1.0], [129 / 128], [2.0**-100], [2.0**-120], [torch.finfo(torch.bfloat16).max]]
    )
    rows = every.where(every.abs() <= largest, 0)
    back, is_large = SCHEMES["w12a16"].weights.round(rows), rows.abs() >= largest * 2.0**-14
    assert torch.equal(back[is_large], rows[is_large]) and torch.equal(back.signbit(), rows.signbit())
    assert ((back - rows).abs() <= largest * 2.0**-22).all() and not torch.equal(back, rows)


def test_a_format_names_the_kind_of_its_scales_once():
    assert str(SCHEMES["w12a16"].weights) == "e4m7 with an e8m0 scale per row"
    assert str(Format("e2m1", (None, None), "e4m3")) == "e2m1 with one e4m3 scale"


def test_e4m7_is_a_rows_signs_and_mantissas_and_then_its_exponents():
    values = torch.tensor([1.0, -510.0, 2.0**-13, 3 * 2.0**-14, 999.0, 1 + 3 / 256])  # two ties, and one too large
    assert ELEMENTS["e4m7"].encode(values).tolist() == [0x00, 0xFF, 0x01, 0x02, 0x7F, 0x02, 0xF7, 0x00, 0x7F]


def test_powers_of_two_are_rounded_up_so_that_nothing_saturates():
    _, scales = Format("e2m1", (1, 2), "e8m0").encode(torch.tensor([[5.9, 0, 6.1, 0, 0.7, 0, torch.nan, 0]]))
    assert scales.view(torch.uint8).tolist() == [[127, 128, 124, 255]]


@pytest.mark.parametrize(
    ("stored", "matching"),
    [
        ("fp8", {"fp8", "fp8_w8a16"}),
        ("fp8_channel", {"fp8", "fp8_channel", "fp8_w8a16"}),
        ("fp8_tensor", {"fp8", "fp8_tensor", "fp8_w8a16"}),
        ("int8", {"int8", "w8a16"}),
        ("w4a16", {"w4a8", "w4a16"}),
        ("nvfp4", {"nvfp4", "fp4"}),
        ("mxfp4", {"mxfp4", "fp4"}),
    ],
)
def test_which_names_match_stored_weights(stored, matching):
    weights = make_case().weights.quantize(stored)
    for quant in (*SCHEMES, "fp4"):
        if quant in matching:
            assert weights.quantize(quant).w2 is weights.w2
        else:
            with pytest.raises(InvalidInputError, match="pass None to run them as stored"):
                weights.quantize(quant)


def activations(weights, device="sm90", **options):
    return explain(weights, tokens=64, k=1, backend="torch", device=device, **options).activation_format


def test_activations_are_quantized_only_where_that_was_asked():
    floats = make_case().weights
    assert floats.quantize("fp4").format == SCHEMES["nvfp4"].weights
    for quant in ("int8", "w4a8"):
        named = floats.quantize(quant)
        assert activations(named) == activations(named.to("meta")) == SCHEMES[quant].activations
        assert activations(ExpertWeights(named.w13, named.w2)) is None
    assert activations(floats, quant="mxfp4") is None
    assert activations(floats, "sm100", quant="mxfp4") == Format("e4m3", (1, 32), "e8m0")


def test_zero_points_rule_out_w4a8():
    weights = make_case().weights.quantize("w4a16")
    weights.w2 = replace(weights.w2, zero_points=weights.w2.scales.to(torch.int8))
    with pytest.raises(InvalidInputError, match="with zero points"):
        weights.quantize("w4a8")


@pytest.mark.parametrize(("quant", "reach"), [("fp8_tensor", 448), ("w4a8", 448), ("nvfp4", 448 * 6)])
def test_calibration_fits_the_largest_activations(quant, reach):
    case = make_case(9, experts=1, k=1, dtype=torch.float32, interleaved=True)
    first = case.hidden @ case.weights.w13[0].T
    largest = [case.hidden.abs().max(), (torch.nn.functional.silu(first[:, ::2]) * first[:, 1::2]).abs().max()]
    weights = case.weights.quantize(quant, calibration=(case.hidden, (case.scores, case.ids)))
    torch.testing.assert_close(list(weights.input_scales), [value / reach for value in largest])
    assert activations(weights) == SCHEMES[quant].static and case.weights.input_scales is None


def test_static_scales_do_not_outlive_their_format():
    case = make_case()
    calibrated = case.weights.quantize("nvfp4", calibration=(case.hidden, (case.scores, case.ids)))
    assert activations(calibrated.dequantize().quantize("w4a8")) == SCHEMES["w4a8"].activations


def test_a_sample_that_says_nothing_is_refused():
    case = make_case()
    for sample, words in (
        (case.hidden, "a pair"),
        ((case.hidden, (case.scores, case.ids - 9)), "at least one token"),
        ((case.hidden * 0, (case.scores, case.ids)), "not all 0"),
        ((case.hidden / 0, (case.scores, case.ids)), "finite"),
    ):
        with pytest.raises(InvalidInputError, match=f"calibration must .*{words}"):
            case.weights.quantize("nvfp4", calibration=sample)


@pytest.mark.parametrize(
    ("quant", "change", "words"),
    [
        ("nvfp4", lambda m: {"global_scales": None}, "global_scales must be a tensor"),
        ("nvfp4", lambda m: {"global_scales": m.global_scales[:1]}, r"global_scales must be \[experts\] = \[4\]"),
        ("nvfp4", lambda m: {"scales": m.scales.float()}, "scales must be float8_e4m3fn"),
        ("mxfp4", lambda m: {"scales": m.scales.view(torch.uint8)}, "scales must be float8_e8m0fnu"),
        ("mxfp4", lambda m: {"global_scales": normal(4)}, "global_scales must be None"),
        ("mxfp4", lambda m: {"format": Format("e2m1", (1, 32))}, "take scale='e4m3' or 'e8m0'"),
        ("int8", lambda m: {"zero_points": m.scales.to(torch.int8)}, "only int4"),
        ("w4a16", lambda m: {"zero_points": m.scales}, "zero_points must be int8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_parts_are_named(quant, change, words):
    stored = make_case().weights.quantize(quant).w2
    with pytest.raises(InvalidInputError, match=words):
        replace(stored, **change(stored))


def test_an_odd_width_cannot_be_packed():
    case = make_case(intermediate=45, quant="mxfp4")
    for call in (case.run, lambda: case.explain(None), lambda: case.weights.quantize("w4a8")):
        with pytest.raises(InvalidInputError, match="multiples of 2, got 45"):
            call()


@pytest.mark.parametrize("quant", ["nvfp4", "mxfp4", "w4a16"])
def test_every_part_reaches_a_compiled_call(quant):
    torch.compiler.reset()
    case = make_case()
    case.weights = case.weights.quantize(quant)
    case.weights.expert_map = torch.tensor([2, -1, 0, 3], device=DEVICE)
    if quant == "w4a16":
        case.weights.w2 = replace(
            case.weights.w2, zero_points=torch.ones_like(case.weights.w2.scales, dtype=torch.int8)
        )
    wanted = case.run("torch", expert_map=case.weights.expert_map)
    assert same_bits(torch.compile(lambda: case.run("torch"), fullgraph=True, backend="aot_eager")(), wanted)


@pytest.mark.parametrize("quant", ["fp8_tensor", "fp8_channel", "w4a8", "nvfp4"])
@pytest.mark.parametrize("which", [0, 1], ids=["w13", "w2"])
def test_an_experts_result_depends_on_no_others_input_scale(backend, quant, which):
    case = make_case(40, k=1).routed([[1]] * 40)
    case.weights = case.weights.quantize(quant, calibration=(case.hidden, case.topk))
    scales = list(case.weights.input_scales)
    scales[which] = scales[which].repeat(4)
    case.weights.input_scales = tuple(scales)
    wanted = check(case, backend)
    scales[which][0] *= 1e5
    assert same_bits(case.run(backend), wanted)
    assert same_bits(case.but(weights=case.weights.shard(0, 2)).run("torch"), case.run("torch"))


def test_weight_only_fp8_leaves_activations_alone(backend):
    case = make_case(40)
    case.weights = case.weights.quantize("fp8").quantize("fp8_w8a16")
    check(case, backend)
    assert case.explain(backend).activation_format is None
