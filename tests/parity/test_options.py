"""Every option of `run` and `ExpertWeights`, on every backend."""

import itertools

import pytest
import torch

import moe_dispatch
from moe_dispatch import Activation, ExpertWeights, Format, QuantizedTensor
from moe_dispatch.quantized import quantize
from moe_dispatch.schemes import SCHEMES
from tests.support.backends import DEVICE, must_accept
from tests.support.cases import (
    accepted,
    each_quant,
    every_quant,
    make_case,
    make_topk,
    map_weights,
    same_bits,
    tiny_and_sorted,
    uneven,
)
from tests.support.oracle import assert_within, check, expected

ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_tanh": "gelu_tanh",
    "relu2": "relu2",
    "ungated silu": Activation("silu", gated=False),
    "gpt-oss": Activation(alpha=1.702, limit=0.7, up_offset=1.0),
    "clamp first": Activation(limit=0.5),
    "clamp last": Activation(limit=0.5, clamp_after=True),
    "soft cap": Activation(gate_cap=0.8, up_cap=25.0),
}


@every_quant
@pytest.mark.parametrize("tokens", [1, 37])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_dtypes(backend, dtype, tokens, quant):
    check(make_case(tokens, dtype=dtype, quant=quant), backend)


@tiny_and_sorted
@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_activations(backend, activation, tokens):
    check(make_case(tokens, dtype=torch.float32, activation=activation), backend)


@pytest.mark.parametrize("quant", ["fp8", "w4a8"])
@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_activations_between_quantized_projections(backend, activation, quant):
    check(make_case(7, quant=quant, activation=activation), backend)


@every_quant
@tiny_and_sorted
@pytest.mark.parametrize("combine", [True, False])
def test_all_options_at_once(backend, combine, tokens, quant):
    case = make_case(
        tokens,
        quant=quant,
        activation=ACTIVATIONS["gpt-oss"],
        bias=True,
        shared=2,
        interleaved=True,
        routed_scaling_factor=2.5,
        expert_map=torch.tensor([3, -1, 0, 1, -1, 2], device=DEVICE),
        combine=combine,
    )
    check(case.routed([[0, 1, 5], [4, 1, 6], [2, 3, -1], [5, 2, 0]][:tokens], make_topk(tokens, 4, 3)[0]), backend)


@every_quant
@tiny_and_sorted
def test_weight_on_input(backend, tokens, quant):
    check(make_case(tokens, quant=quant, bias=True, shared=1, weight_on_input=True, routed_scaling_factor=2), backend)


@every_quant
def test_a_tiny_fp16_batch_keeps_an_intermediate_past_65504(backend, quant):
    case = make_case(1, dtype=torch.float16, quant=quant)
    case.weights.w13.mul_(256), case.weights.w2.div_(256)
    check(case, backend)


@tiny_and_sorted
def test_ungated_fp8(backend, tokens):
    check(make_case(tokens, quant="fp8", activation="relu2", intermediate=192), backend)


@tiny_and_sorted
@pytest.mark.parametrize("scores_dtype", [torch.bfloat16, torch.float64], ids=str)
def test_topk_dtypes(backend, scores_dtype, tokens):
    case = make_case(tokens)
    check(case.but(scores=case.scores.to(scores_dtype), ids=case.ids.long()), backend)


@every_quant
@tiny_and_sorted
@pytest.mark.parametrize("layout", ["pair", "transposed", "sliced"])
def test_weight_layouts(backend, layout, tokens, quant):
    case = make_case(tokens)
    stored = case.weights.quantize(quant) if quant else case.weights

    def offset_by_one(tensor):
        room = tensor.new_empty([size + (axis > 0) for axis, size in enumerate(tensor.shape)])
        return (room[:, 1:, 1:] if tensor.dim() == 3 else room).copy_(tensor)

    if layout == "pair":
        weights = ExpertWeights(case.weights.w13.chunk(2, 1), case.weights.w2)
        weights = map_weights(weights.quantize(quant) if quant else weights, torch.clone)
    else:
        weights = map_weights(
            stored,
            offset_by_one
            if layout == "sliced"
            else lambda t: t.transpose(1 % t.dim(), -1).contiguous().transpose(1 % t.dim(), -1),
        )
    moved = case.but(weights=weights, quant=quant)
    wanted = expected(moved.but(weights=stored), accepted(moved, backend))
    assert_within(moved.run(backend), *wanted)


@tiny_and_sorted
@pytest.mark.parametrize("block", [(1, 32), (64, 64), (32, 128), (1, None), (None, None), (3, 24), (16, 256)], ids=str)
def test_stored_fp8_blocks(backend, block, tokens):
    case, format = make_case(tokens), Format("e4m3", block)
    sides = (1, block[0] or 256, block[1] or 256)
    w13, w2 = uneven(4, 256, 256, block=sides) / 16, uneven(4, 256, 128, block=sides) / 11
    check(case.but(weights=ExpertWeights(quantize(w13, format), quantize(w2, format))), backend)


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8).to(DEVICE)


@tiny_and_sorted
@pytest.mark.parametrize(
    ("group", "scale_dtype", "quant"),
    [
        (32, torch.bfloat16, "w4a8"),
        (64, torch.float16, "w4a16"),
        (128, torch.float16, "w4a8"),
        (128, torch.float16, "w4a16"),
        (256, torch.float32, "w4a8"),
        (None, torch.bfloat16, "w4a8"),
        (48, torch.float32, "w4a16"),
        (5, torch.bfloat16, "w4a16"),
    ],
    ids=str,
)
def test_stored_int4_groups(backend, group, scale_dtype, quant, tokens):
    """Every nibble, -8 too, which converting never gives; and with w4a16, zero points."""

    def stored(rows, columns):
        scales = uneven(2, rows, -(-columns // (group or columns)), block=(1, 1, 1)) / 100
        zero_points = (random_bytes(*scales.shape) % 17).to(torch.int8) - 8 if quant == "w4a16" else None
        format = Format("int4", (1, group))
        return QuantizedTensor(
            random_bytes(2, rows, columns // 2), scales.to(scale_dtype), format, zero_points=zero_points
        )

    case = make_case(tokens, hidden=384, intermediate=288, experts=2, quant=quant)
    check(case.but(weights=ExpertWeights(stored(576, 384), stored(384, 288))), backend)


@tiny_and_sorted
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("quant", ["nvfp4", "mxfp4"])
def test_stored_fp4(backend, quant, dtype, tokens):
    """Every code; neighbouring scales 8-fold apart; global scales that differ by expert, up's 4 times the gate's."""
    format = SCHEMES[quant].weights

    def stored(rows, columns, factor):
        scales = uneven(4, rows, columns // format.block[1], block=(1, 1, 1)).abs().cpu() + 0.05
        if quant == "mxfp4":
            scales, whole = (scales * factor / 32).to(torch.float8_e8m0fnu), None
        else:
            scales, whole = scales.to(torch.float8_e4m3fn), (factor * torch.tensor([1, 3, 0.7, 2]) / 64).to(DEVICE)
        return QuantizedTensor(random_bytes(4, rows, columns // 2), scales.to(DEVICE), format, global_scales=whole)

    weights = ExpertWeights((stored(128, 256, 1), stored(128, 256, 4)), stored(256, 128, 1))
    check(make_case(tokens, dtype=dtype).but(weights=weights), backend)


@pytest.mark.parametrize("quant", [name for name, scheme in SCHEMES.items() if scheme.static])
@pytest.mark.parametrize(("tokens", "options"), [(1, {}), (70, {"weight_on_input": True, "shared": 1, "bias": True})])
def test_static_scales(backend, tokens, options, quant):
    case = make_case(tokens, quant=quant, **options)
    # Calibrated on smaller values, so that some saturate, which dynamic scales never do.
    calibrated = case.but(weights=case.weights.quantize(quant, calibration=(case.hidden / 4, (case.scores, case.ids))))
    static = check(calibrated, backend)
    if accepted(calibrated, backend).activation_format == SCHEMES[quant].static:
        assert (static - case.run("torch")).norm() > 0.2 * static.norm()
    else:
        assert backend.startswith("triton") and same_bits(static, case.run(backend))


@tiny_and_sorted
@pytest.mark.parametrize("interleaved", [False, True])
def test_stored_blocks_that_span_gate_and_up(backend, interleaved, tokens):
    case, format = make_case(tokens, intermediate=192), Format("e4m3", (128, 128))
    stored = [quantize(w, format) for w in (case.weights.w13, case.weights.w2)]
    check(case.but(weights=ExpertWeights(*stored, interleaved=interleaved)), backend)


def test_every_e4m3_weight_is_decoded_exactly(backend):
    codes = torch.tensor([code for code in range(256) if code & 0x7F != 0x7F] + [0, 0], dtype=torch.uint8)
    w2 = torch.zeros(1, 256, 32, dtype=torch.uint8)
    w2[0, :, 0] = codes
    w2 = w2.view(torch.float8_e4m3fn).to(DEVICE)
    format, one = Format("e4m3", (None, None)), torch.ones(1, 1, 1, device=DEVICE)
    up = QuantizedTensor(torch.eye(32, 256, device=DEVICE)[None].to(w2.dtype), one, format)
    weights = ExpertWeights(up, QuantizedTensor(w2, one, format), activation="relu2")
    if not must_accept(backend):
        pytest.skip("fp8 with one scale a tensor, and no gate")
    for tokens in (1, 2):
        topk = (torch.ones(tokens, 1, device=DEVICE), torch.zeros(tokens, 1, dtype=torch.int32, device=DEVICE))
        out = moe_dispatch.run(
            torch.ones(tokens, 256, dtype=torch.bfloat16, device=DEVICE), weights, topk, backend=backend
        )
        assert torch.equal(out[-1], w2[0, :, 0].bfloat16())


@each_quant
@tiny_and_sorted
def test_out(backend, tokens, quant):
    case = make_case(tokens, quant=quant)
    wanted = check(case, backend)
    wide = torch.zeros(tokens, 512, dtype=wanted.dtype, device=DEVICE)
    for out in (torch.empty_like(wanted), wide[:, ::2], case.hidden):
        version = out._version
        assert case.run(backend, out=out) is out
        assert same_bits(out, wanted) and out._version > version
    assert not wide[:, 1::2].any()


def test_out_that_overlaps_hidden(backend):
    case = make_case(40)
    room = torch.cat([case.hidden, case.hidden[:3]])
    assert same_bits(check(case, backend), case.but(hidden=room[:40]).run(backend, out=room[3:]))


@pytest.mark.parametrize("combine", [True, False])
@pytest.mark.parametrize("batch", [(), (2, 3)], ids=str)
def test_leading_axes(backend, batch, combine):
    flat = make_case(torch.Size(batch).numel(), combine=combine)
    shaped = flat.but(**{name: getattr(flat, name).view(*batch, -1) for name in ("hidden", "scores", "ids")})
    wanted = check(flat, backend)
    assert same_bits(shaped.run(backend), wanted.view(*batch, *wanted.shape[1:]))


@every_quant
@pytest.mark.parametrize("tokens", [1, 37])
def test_backends_agree_with_each_other(all_backends, tokens, quant):
    case = make_case(tokens, quant=quant, bias=True)
    decisions = [decision for name in all_backends if (decision := case.explain(name)).backend]
    assert len(decisions) >= 3
    for first, second in itertools.combinations(decisions, 2):
        (exact, allowed), (other_exact, _) = expected(case, first), expected(case, second)
        # Backends that quantize activations differently are apart by what their references are.
        assert_within(case.run(first.backend) - exact, case.run(second.backend) - other_exact, allowed)


@each_quant
def test_the_comparison_catches_small_faults(all_backends, quant):
    case = make_case(16, quant=quant)
    wanted, allowed = expected(case, case.explain("torch"))
    one_row_off = wanted.clone()
    one_row_off[7] *= 1.06 if quant else 1.02
    unquantized_activations = case.but(quant=None, weights=case.weights.quantize(quant or "fp8").dequantize()).run(
        "torch"
    )
    for faulty in (one_row_off, unquantized_activations):
        with pytest.raises(AssertionError, match="too far"):
            assert_within(faulty, wanted, allowed)
