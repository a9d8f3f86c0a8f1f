"""Compares a layer's shards with the layer."""

import torch

from moe_dispatch.testing.cases import same_bits
from moe_dispatch.testing.oracle import expected
from moe_dispatch.testing.suite.checks import assert_within


def shards_of(weights, ranks, by):
    return [weights.shard(rank, ranks, by=by) for rank in range(ranks)]


def assert_shards_hold_the_layer(weights, ranks, by):
    """Put together again, they decode to the same bits, and they run by the same name and static scales."""
    shards = shards_of(weights, ranks, by)
    for shard in shards:
        assert shard.scheme(None) == weights.scheme(None) and shard.format == weights.format
        for part, whole in zip(shard.input_scales or (), weights.input_scales or (), strict=True):
            if by == "experts" and whole.numel() > 1:
                routed = whole[: len(whole) - weights.shared][shard.expert_map >= 0]
                whole = torch.cat([routed, whole[len(whole) - shard.shared :]])
            assert part.tolist() == whole.tolist()

    decoded = (part.dequantize(torch.float32).projections() for part in (weights, *shards))
    for axis, (whole, *parts) in zip((1, 1, 2), zip(*decoded, strict=True), strict=True):
        if whole is None:
            continue
        pieces = [part.weight for part in parts]
        if by == "experts":
            pairs = list(zip(pieces, shards, strict=True))
            routed = [piece[: int(shard.expert_map.max()) + 1] for piece, shard in pairs]
            pieces, axis = routed + [piece[len(piece) - shard.shared :] for piece, shard in reversed(pairs)], 0
        assert same_bits(torch.cat(pieces, axis), whole.weight)


def assert_shards_sum_to_the_layer(case, ranks, by):
    """In fp32 on the reference, where only the order of the sums differs."""
    scheme = case.weights.scheme(None)
    per_token = scheme and scheme.activations and scheme.activations.block == (1, None)
    if by == "intermediate" and per_token and case.weights.input_scales is None:
        # Each rank would scale its part of the intermediate by itself, so compare without that rounding.
        shards = [shard.dequantize() for shard in shards_of(case.weights, ranks, by)]
        case = case.but(weights=case.weights.dequantize())
    else:
        shards = shards_of(case.weights, ranks, by)
    assert_sum_to_the_layer(case, shards)


def assert_sum_to_the_layer(case, shards):
    total = sum(case.but(weights=shard).run("torch") for shard in shards)
    case = case.but(options=case.options | {"expert_map": case.weights.expert_map})
    assert_within(total, *expected(case, case.explain("torch")))
