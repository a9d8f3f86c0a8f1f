"""`moe_dispatch.ops`: the kernels and their torch twins, against plain Python."""

import pytest
import torch

from moe_dispatch import InvalidInputError, ops
from moe_dispatch.ops import with_torch
from moe_dispatch.testing.cases import make_case, normal, same_bits, uneven
from moe_dispatch.testing.oracle import expected
from moe_dispatch.testing.suite.checks import assert_within
from tests.support.backends import DEVICE

ROUTINGS = {
    "plain": (37, 2, 4, 0, None),
    "one expert": (5, 1, 1, 0, None),
    "shared": (9, 3, 5, 2, None),
    "held elsewhere": (40, 3, 3, 1, [-1, 2, -1, 0, 1, -1, 7]),
    "nothing here": (6, 2, 2, 0, [-1, -1, -1]),
    "more experts than a block": (5, 4, 515, 0, None),
    "more slots than a block": (1100, 4, 3, 0, None),
}


@pytest.fixture(params=[True, False], ids=["kernels", "torch"])
def either(request, monkeypatch):
    monkeypatch.setattr(ops, "_has_kernels", lambda *_: request.param)


@pytest.fixture(params=ROUTINGS.values(), ids=ROUTINGS)
def routing(request):
    """An alignment, and the slots that each expert should have. Ids repeat, and go one past each end."""
    tokens, k, experts, shared, expert_map = request.param
    local = dict(enumerate(expert_map or range(experts)))
    ids = torch.randint(-1, len(local) + 1, (tokens, k))
    ids[0, 0] = len(local) - 1
    slots_of = [[] for _ in range(experts + shared)]
    for token, chosen in enumerate(ids.tolist()):
        routed = [local.get(name, -1) if local.get(name, -1) < experts else -1 for name in chosen]
        for place, expert in enumerate([*routed, *range(experts, experts + shared)]):
            if expert >= 0:
                slots_of[expert].append(token * (k + shared) + place)
    expert_map = expert_map and torch.tensor(expert_map, device=DEVICE)
    return lambda: (ops.align(ids.to(DEVICE), experts, shared=shared, expert_map=expert_map), slots_of)


def test_each_step(either, routing):
    alignment, slots_of = routing()
    (tokens, per_token), counts = alignment.row_of_slot.shape, [len(slots) for slots in slots_of]
    order, count = [slot for slots in slots_of for slot in slots], tokens * per_token
    row_of = {slot: row for row, slot in enumerate(order)}
    assert alignment.offsets.tolist() == [0, *torch.tensor(counts).cumsum(0).tolist()]
    assert alignment.slot_of_row.tolist() == order + [-1] * (count - len(order))
    assert alignment.row_of_slot.flatten().tolist() == [row_of.get(slot, -1) for slot in range(count)]
    assert ops.problem_sizes(alignment, 7, 9).tolist() == [[rows, 7, 9] for rows in counts]
    assert ops.problem_sizes(alignment, 1, 16, swap=True).tolist() == [[1, rows, 16] for rows in counts]

    scales = normal(count, 3 if tokens > 30 else 70)
    wanted = [part.T.flatten() for part in scales[: len(order)].split(counts)]
    assert torch.equal(ops.transpose_scales(scales, alignment)[: len(order) * scales.shape[1]], torch.cat(wanted))
    if tokens > 100:  # the rest take a program for each row, which is slow in the interpreter
        return

    of_tokens, of_slots = normal(tokens, 2100).to(torch.float8_e4m3fn), normal(count, 10)[:, ::2]
    assert same_bits(ops.expand(of_tokens, alignment)[: len(order)], of_tokens[[s // per_token for s in order]])
    rows = ops.permute(of_slots, alignment)
    assert torch.equal(rows[: len(order)], of_slots[order])

    rows[len(order) :] = torch.nan
    weights, live = normal(tokens, per_token - alignment.shared), (alignment.row_of_slot >= 0)[..., None]
    factors = torch.cat([2.5 * weights, weights.new_ones(tokens, alignment.shared)], 1)
    weighted = (of_slots.view(tokens, per_token, 5) * factors[..., None]) * live
    weights[~live[:, : weights.shape[1], 0]] = torch.nan
    for combine, result in ((True, weighted.sum(1)), (False, weighted)):
        got = ops.finalize(rows, alignment, weights, routed_scaling_factor=2.5, combine=combine)
        torch.testing.assert_close(got, result)
    torch.testing.assert_close(ops.finalize(rows, alignment, None), (of_slots.view(tokens, -1, 5) * live).sum(1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("width", "group"), [(300, 128), (300, None), (9000, None)])
def test_quantize(either, width, group, dtype):
    rows = uneven(5, width, block=(1, 128)).to(dtype)
    rows[3] = 0
    data, scales = ops.quantize(rows, group=group)
    for index, part in enumerate(rows.float().split(group or width, 1)):
        torch.testing.assert_close(scales[:, index], part.abs().amax(1) / 448, atol=2.0**-126, rtol=2.0**-22)
        decoded = data.float().split(group or width, 1)[index] * scales[:, index, None]
        # Half a step: 2**-4 of a normal value, and 2**-10 of the scale below those.
        assert ((decoded - part).abs() <= torch.maximum(part.abs() / 16, scales[:, index, None] / 1024)).all()
    assert all(map(same_bits, (data, scales), with_torch.quantize(rows, group is None)))


def test_a_layer_made_of_the_steps():
    case = make_case(20, dtype=torch.float32, shared=1)
    alignment = ops.align(case.ids, 4, shared=1)
    counts = ops.problem_sizes(alignment, 256, 256)[:, 0].tolist()
    rows = []
    for x, w13, w2 in zip(
        ops.expand(case.hidden, alignment).split(counts), case.weights.w13, case.weights.w2, strict=True
    ):
        gate, up = (x @ w13.T).chunk(2, 1)
        rows.append((torch.nn.functional.silu(gate) * up) @ w2.T)
    assert_within(ops.finalize(torch.cat(rows), alignment, case.scores), *expected(case, case.explain("torch")))


def test_no_tokens():
    alignment, rows = ops.align(torch.empty(0, 2, dtype=torch.int32, device=DEVICE), 3, shared=1), normal(0, 200)
    assert alignment.offsets.tolist() == [0] * 5 and ops.expand(rows, alignment).shape == (0, 200)
    data, scales = ops.quantize(rows)
    assert data.shape == (0, 200) and ops.transpose_scales(scales, alignment).shape == (0,)
    assert ops.finalize(rows, alignment, normal(0, 2)).shape == (0, 200)


@pytest.mark.gpu
def test_the_steps_can_be_captured():
    ids, hidden = torch.randint(4, (50, 2), device=DEVICE), normal(50, 256)

    def steps():
        alignment = ops.align(ids, 4)
        rows = ops.expand(hidden, alignment)
        return ops.transpose_scales(ops.quantize(rows)[1], alignment), ops.finalize(rows, alignment, None)

    steps()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = steps()
    ids.random_(4), hidden.normal_(), graph.replay()
    assert all(map(same_bits, results, steps()))


def huge(*shape, dtype=torch.int32):
    return torch.zeros((), dtype=dtype, device=DEVICE).expand(shape)


WRONG = {
    "topk_ids must be int32 or int64": lambda a: ops.align(normal(4, 2), 4),
    r"topk_ids must be .* shape \[8\]": lambda a: ops.align(huge(8), 4),
    "topk_ids must be a tensor": lambda a: ops.align([[0, 1]], 4),
    "experts must be an integer of at least 1": lambda a: ops.align(huge(4, 2), 0),
    "add up to at most 65536": lambda a: ops.align(huge(4, 2), 1 << 16, shared=1),
    "expert_map must be": lambda a: ops.align(huge(4, 2), 4, expert_map=normal(4)),
    "expert_map is on meta": lambda a: ops.align(huge(4, 2), 4, expert_map=huge(4).to("meta")),
    "topk_ids has 2147483648 slots": lambda a: ops.align(huge(1 << 28, 7), 8, shared=1),
    "rows has 2147483648 groups": lambda a: ops.quantize(huge(1 << 26, 4096, dtype=torch.float32)),
    "scales has 2147483648 values": lambda a: ops.transpose_scales(huge(8, 1 << 28, dtype=torch.float32), a),
    "outputs has 2147483648 columns": lambda a: ops.problem_sizes(a, 1 << 31, 4),
    "group must be 128 or None": lambda a: ops.quantize(normal(4, 64), group=64),
    "alignment must be what ops.align returned": lambda a: ops.expand(normal(4, 8), a.offsets),
    "token_rows must have 4 rows": lambda a: ops.expand(normal(8, 8), a),
    "slot_rows must have 8 rows": lambda a: ops.permute(normal(4, 8), a),
    "scales must be float32, got float16": lambda a: ops.transpose_scales(normal(8, 2).half(), a),
    "rows is on meta": lambda a: ops.finalize(normal(8, 8).to("meta"), a, None),
    r"topk_weights must be \[T, K\] = \[4, 2\]": lambda a: ops.finalize(normal(8, 8), a, normal(4, 3)),
    "routed_scaling_factor must be": lambda a: ops.finalize(normal(8, 8), a, None, routed_scaling_factor=torch.nan),
}


@pytest.mark.parametrize("message", WRONG)
def test_wrong_input(message):
    with pytest.raises(InvalidInputError, match=message):
        WRONG[message](ops.align(huge(4, 2), 4))
