"""`ExpertWeights.shard`, with the ranks' results summed in one process."""

import weakref
from dataclasses import replace

import pytest
import torch

from moe_dispatch import Format, InvalidInputError, UnsupportedError
from moe_dispatch.quant.schemes import SCHEMES
from moe_dispatch.quant.tensor import quantize
from moe_dispatch.testing.cases import make_case, normal
from tests.support.backends import DEVICE
from tests.support.shards import (
    assert_shards_hold_the_layer,
    assert_shards_sum_to_the_layer,
    assert_sum_to_the_layer,
    shards_of,
)

each_way = pytest.mark.parametrize("by", ["experts", "intermediate"])
LAYOUTS = {
    "fused": {},
    "edge blocks": {"intermediate": 328},
    "interleaved": {"intermediate": 328, "interleaved": True},
    "ungated": {"intermediate": 328, "activation": "relu2"},
}


def layer(quant=None, **options):
    sizes = {"hidden": 160, "intermediate": 384, "experts": 5, "shared": 2, "bias": True, "dtype": torch.float32}
    case = make_case(6, **sizes | options, routed_scaling_factor=2.5)
    return case.but(weights=case.weights.quantize(quant)) if quant else case


def stored_as(format, case):
    """With w13 in one tensor, even where a block spans gate and up."""
    return case.but(
        weights=case.weights.with_matrices([quantize(matrices, format) for matrices in case.weights.matrices()])
    )


def widths(weights, ranks):
    return [shard.w2.shape[2] for shard in shards_of(weights, ranks, "intermediate")]


@each_way
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("quant", [None, *SCHEMES])
def test_every_format_and_layout(quant, layout, by):
    case = layer(quant, **LAYOUTS[layout])
    assert_shards_hold_the_layer(case.weights, 3, by)
    assert_shards_sum_to_the_layer(case, 3, by)


@each_way
@pytest.mark.parametrize("interleaved", [False, True])
def test_a_pair_of_transposed_floats(interleaved, by):
    case = layer(interleaved=interleaved, weight_on_input=True)
    gate, up, down = (projection.weight.mT.contiguous().mT for projection in case.weights.projections())
    case.weights = case.weights.with_matrices([gate, up, down])
    assert_shards_sum_to_the_layer(case, 2, by)


@pytest.mark.parametrize("ranks", [1, 2, 4, 5, 8])
def test_each_expert_is_on_one_rank(ranks):
    case = layer(k=5)
    shards = shards_of(case.weights, ranks, "experts")
    held = torch.stack([shard.expert_map >= 0 for shard in shards])
    assert held.sum(1).tolist() == [len(run) for run in torch.arange(5).tensor_split(ranks)]
    assert held.sum(0).tolist() == [1] * 5
    assert [shard.shared for shard in shards] == ([2] if ranks == 1 else [0] * (ranks - 2) + [1, 1])
    assert_shards_sum_to_the_layer(case, ranks, "experts")


@each_way
@pytest.mark.parametrize("slots", [[4, -1, 0, 3, 5, 1, 2, -1], [-1] * 8, [0, 0, 4, 4, 2, 2, 1, 3]], ids=str)
def test_weights_that_have_an_expert_map(slots, by):
    case = layer()
    case.weights.expert_map = torch.tensor(slots, device=DEVICE)
    case = case.routed([[0, 1], [2, 3], [4, 5], [6, 7], [-1, 8], [0, 0]])
    assert_shards_sum_to_the_layer(case, 3, by)
    assert case.weights.expert_map.tolist() == slots


@pytest.mark.parametrize("tokens", [1, 4])
def test_a_spare_rank_adds_zeros_on_the_kernels(tokens, all_backends):
    case = make_case(tokens, experts=2, bias=True)
    assert not case.but(weights=case.weights.shard(2, 3)).run("triton").any()


def test_a_grid_of_ranks():
    case = layer("w4a16")
    grid = [shards_of(some, 2, "intermediate") for some in shards_of(case.weights, 3, "experts")]
    assert_sum_to_the_layer(case, [shard for row in grid for shard in row])


@pytest.mark.parametrize(
    ("quant", "width", "wanted"),
    [
        (None, 720, [360, 360]),
        (None, 768, [160, 160, 160, 160, 128]),
        (None, 10, [4, 3, 3]),
        ("fp8", 768, [256, 256, 128, 128]),
        ("fp8", 192, [128, 64]),
        ("fp8_channel", 768, [96] * 8),
        ("mxfp4", 2880, [736, 736, 704, 704]),
        ("nvfp4", 48, [16, 16, 16]),
    ],
    ids=str,
)
def test_where_i_is_cut(quant, width, wanted):
    weights = layer(hidden=32, intermediate=width).weights.to("meta")
    assert widths(weights.quantize(quant) if quant else weights, len(wanted)) == wanted


@each_way
@pytest.mark.parametrize("block", [(1, 32), (1, None), (None, 64), (3, 5)], ids=str)
@pytest.mark.parametrize("interleaved", [False, True])
def test_zero_points_and_unusual_blocks(interleaved, block, by):
    case = stored_as(Format("int4", block), layer(intermediate=150, interleaved=interleaved))
    shifted = [
        replace(m, zero_points=(3 * normal(*m.scales.shape)).clamp(-8, 7).to(torch.int8))
        for m in case.weights.matrices()
    ]
    assert_shards_hold_the_layer(case.weights.with_matrices(shifted), 3, by)


@each_way
@pytest.mark.parametrize("quant", [name for name, scheme in SCHEMES.items() if scheme.static])
def test_static_scales_round_as_in_the_whole_layer(quant, by):
    case = layer()
    case.weights = case.weights.quantize(quant, calibration=(case.hidden, (case.scores, case.ids)))
    assert_shards_hold_the_layer(case.weights, 2, by)
    assert_shards_sum_to_the_layer(case, 2, by)


@each_way
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("quant", [None, "fp8_tensor", "nvfp4"])
def test_a_shard_frees_the_layer(quant, ranks, by):
    weights = layer(quant).weights
    weights.input_scales = tuple(torch.ones(2, device=DEVICE))
    weights.bias2.requires_grad_()
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in weights.tensors()]
    weights = weights.shard(0, ranks, by=by)
    assert not any(storage() is not None for storage in storages)
    assert all(t.is_contiguous() and t.untyped_storage().nbytes() == t.nbytes for t in weights.tensors())


@each_way
def test_on_the_meta_device(by):
    weights = layer("nvfp4").weights
    assert repr(weights.to("meta").shard(1, 2, by=by)) == repr(weights.shard(1, 2, by=by).to("meta"))


def test_a_callable_is_sharded_only_by_experts():
    case = layer(activation=lambda first: first[:, :384].softmax(-1))
    assert_shards_sum_to_the_layer(case, 2, "experts")
    with pytest.raises(UnsupportedError, match=r'it is a callable.*by="experts"'):
        case.weights.shard(0, 2, by="intermediate")


@pytest.mark.parametrize("rank", [0, 3])
def test_every_rank_refuses_to_cut_a_block(rank):
    with pytest.raises(InvalidInputError, match="multiples of 128, so ranks must be at most 3 for I=384, got 4"):
        layer("fp8").weights.shard(rank, 4, by="intermediate")
    with pytest.raises(InvalidInputError, match=r"^ranks must be at most 3 for I=3, got 4"):
        layer(intermediate=3).weights.shard(rank, 4, by="intermediate")
    mixed = stored_as(SCHEMES["fp8"].weights, layer(intermediate=576)).weights
    with pytest.raises(InvalidInputError, match="spans gate and up"):
        mixed.shard(rank, 4, by="intermediate")
    assert_shards_hold_the_layer(mixed, 1, "intermediate")
    assert_shards_hold_the_layer(mixed, 4, "experts")


@pytest.mark.parametrize(
    ("rank", "ranks", "by", "message"),
    [
        (2, 2, "experts", "rank must be from 0 to 1 for 2 ranks, got 2"),
        (-1, 2, "experts", "rank must be an integer of at least 0, got -1"),
        ("0", 2, "experts", "rank must be an integer of at least 0, got '0'"),
        (0, 0, "experts", "ranks must be an integer of at least 1, got 0"),
        (0, 2.0, "experts", "ranks must be an integer of at least 1, got 2.0"),
        (0, 2, "I", "by must be one of experts, intermediate, got 'I'"),
    ],
)
def test_wrong_arguments(rank, ranks, by, message):
    with pytest.raises(InvalidInputError, match=message):
        layer().weights.shard(rank, ranks, by=by)
