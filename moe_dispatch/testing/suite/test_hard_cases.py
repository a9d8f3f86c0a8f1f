"""Gives every backend inputs of the kinds that have broken MoE kernels."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import moe_dispatch
from moe_dispatch.ops import sizes
from moe_dispatch.quant.schemes import SCHEMES
from moe_dispatch.runtime import registry
from moe_dispatch.testing.cases import DEVICE, Case, make_topk, same_bits
from moe_dispatch.testing.oracle import expected
from moe_dispatch.testing.suite.checks import (
    accepted,
    assert_within,
    case_for,
    check,
    declares,
    every_quant,
    map_bytes,
    tiny_and_sorted,
)

pytestmark = every_quant
BITS = {name: scheme.weights.bits for name, scheme in SCHEMES.items()}


class FilledAllocations(TorchDispatchMode):
    def __init__(self, byte):
        super().__init__()
        self.byte, self.count = byte, 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        if "empty" in str(operator):
            result.untyped_storage().fill_(self.byte)
            self.count += 1
        return result


@pytest.mark.parametrize("combine", [True, False])
def test_no_tokens(backend, quant, combine, monkeypatch):
    # On the class, since a variant of the backend may be a copy that outlives the test.
    monkeypatch.setattr(type(registry.installed().backends[backend]), "run", lambda *_: pytest.fail("launched"))
    case = case_for(backend, 0, quant=quant, combine=combine)
    accepted(case, backend)
    out = case.run(backend)
    width = case.hidden.shape[1]
    assert out.shape == ((0, width) if combine else (0, 2, width)) and out.dtype == case.hidden.dtype


@pytest.mark.parametrize(
    "ids",
    [
        [[0, -1], [-1, -1]],
        [[-1, -1]] * 4,
        [[-1, -1]],
        [[4, 65_536], [1, 4]],
        [[2, 65_536]],
        [[2**32, 1], [-2, -(2**32)]],
    ],
    ids=str,
)
def test_skipped_slots(backend, quant, ids):
    case = case_for(backend, len(ids), quant=quant, extras={"bias": True}).routed(ids)
    skipped = (case.ids < 0) | (case.ids >= 4)
    out = check(case, backend)
    assert not out[skipped.all(1)].any()
    assert same_bits(case.but(scores=case.scores.masked_fill(skipped, torch.nan)).run(backend), out)
    if declares(backend, "uncombined", quant):
        assert not case.run(backend, combine=False)[skipped].any()


@pytest.mark.parametrize("tokens", [1, 32])
def test_repeated_ids(backend, quant, tokens):
    case = case_for(backend, tokens, quant=quant)
    twice, once = case.routed([[1, 1]] * tokens, [[0.25, 0.75]] * tokens), case.routed([[1]] * tokens, [[1.0]] * tokens)
    assert_within(check(twice, backend), *expected(once, accepted(twice, backend)))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize(("tokens", "experts"), [(2, 32), (40, 4)])
def test_nan_stays_in_its_row(backend, quant, tokens, experts, poison):
    case, others = case_for(backend, tokens, experts=experts, quant=quant), torch.arange(tokens, device=DEVICE) != 1
    clean = check(case, backend)
    for name in ("hidden", "scores"):
        spoiled = getattr(case, name).clone()
        spoiled[1, -1] = poison
        out = case.but(**{name: spoiled}).run(backend)
        assert same_bits(out[others], clean[others]) and not out[1].isfinite().all()
    case.hidden[1::2], case.scores[1::2], case.ids[1::2] = poison, poison, -1  # An engine's padding holds anything.
    assert not check(case, backend)[1::2].any()


@pytest.mark.parametrize("ids", [[[0, -1]] + [[2, -1]] * 33, [[-1, 3]]], ids=["1 and 33 rows", "one token"])
def test_dirty_scratch(backend, quant, ids):
    case = case_for(backend, len(ids), hidden=160, intermediate=192, quant=quant).routed(ids)
    wanted = check(case, backend)
    for byte in (0x00, 0xFF):
        with FilledAllocations(byte) as allocations:
            out = case.run(backend)
        assert allocations.count and same_bits(out, wanted)


@tiny_and_sorted
@pytest.mark.parametrize("layout", ["column slice", "transpose", "unaligned"])
def test_strides(backend, quant, layout, tokens):
    change = {
        "column slice": lambda t: t.repeat_interleave(3, 1)[:, 1::3],
        "transpose": lambda t: t.T.contiguous().T,
        "unaligned": lambda t: torch.cat([t.flatten()[:1], t.flatten()])[1:].view_as(t),
    }[layout]
    case = case_for(backend, tokens, quant=quant)
    strided = case.but(hidden=change(case.hidden), scores=change(case.scores), ids=change(case.ids))
    assert same_bits(check(case, backend), strided.run(backend))


@pytest.mark.parametrize("rows", [(128, 130, 0, 65), (0, 0, 0, 300)], ids=str)
def test_expert_boundaries(backend, quant, rows):
    ids = torch.arange(4).repeat_interleave(torch.tensor(rows))[torch.randperm(sum(rows)), None]
    check(case_for(backend, sum(rows), k=1, quant=quant).routed(ids.int()), backend)


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize(("experts", "k"), [(3, 3), (257, 6), (896, 22)])
def test_awkward_counts(backend, quant, experts, k, tokens):
    case = case_for(backend, tokens, hidden=64, intermediate=32, experts=experts, k=k, quant=quant)
    case.ids[-1, -1] = experts - 1
    check(case, backend)


def batch_sizes_around_thresholds(case, most=1100):
    """Returns both sides of each batch size at which Triton changes its kernels or tiles, as other backends may."""

    def choice(tokens):
        decision = moe_dispatch.explain(
            case.weights, tokens=tokens, k=2, quant=case.quant, device="sm90", backend="triton"
        )
        return decision.notes, sizes.sort_block(2 * tokens)

    choices = {tokens: choice(tokens) for tokens in range(1, most)}
    return sorted({t + side for t in range(1, most - 1) if choices[t] != choices[t + 1] for side in (0, 1)})


def test_both_sides_of_every_threshold(backend, quant):
    case = case_for(backend, 1100, hidden=128, experts=8, quant=quant)
    batches = batch_sizes_around_thresholds(case)
    assert 6 <= len(batches) <= 40
    for tokens in batches:
        check(case.take(slice(tokens)), backend)


@pytest.mark.parametrize("tokens", [16, 17])
def test_both_sides_of_the_largest_tiny_batch(backend, quant, tokens):
    check(case_for(backend, tokens, hidden=64, intermediate=32, experts=128, quant=quant), backend)


@tiny_and_sorted
@pytest.mark.parametrize(
    ("hidden", "intermediate"),
    [(160, 192), (67, 45), pytest.param(2880, 2880, marks=pytest.mark.gpu), (2880, 64), (64, 2880)],
)
def test_awkward_sizes(backend, quant, hidden, intermediate, tokens):
    if BITS.get(quant, 16) % 8:  # Two values share a byte.
        hidden, intermediate = hidden + hidden % 2, intermediate + intermediate % 2
    shape = {"hidden": hidden, "intermediate": intermediate, "experts": 2}
    check(case_for(backend, tokens, **shape, quant=quant, extras={"bias": True}), backend)


@tiny_and_sorted
def test_gate_and_up_of_very_different_magnitude(backend, quant, tokens):
    case = case_for(backend, tokens, hidden=160, intermediate=192, quant=quant)
    case.weights.w13.chunk(2, 1)[1][:] *= 2.0**-20
    unquantized = case.but(quant=None).run("torch").float()
    # Five roundings in quadrature. To e4m3 each is 2**-4; had up shared the gate's blocks, a third would be lost.
    # To 4 bits it is about half a step of 1/7 of a group's largest value, which is about 3 standard deviations.
    of_weights = 3 / 14 if BITS.get(quant) == 4 else 2.0**-4
    relative = (3 * of_weights**2 + 2 * 2.0**-8) ** 0.5
    assert_within(check(case, backend), unquantized, relative * unquantized.norm(dim=-1))


@tiny_and_sorted
def test_all_zero_rows_and_blocks(backend, quant, tokens):
    case = case_for(backend, tokens, quant=quant)
    case.hidden[0, :128], case.hidden[1:2], case.weights.w13[:, :128, 128:], case.weights.w2[:, 128:] = 0, 0, 0, 0
    assert not check(case, backend)[:, 128:].any()


@pytest.mark.gpu
@pytest.mark.xdist_group("large batch")  # Together they would fill the card.
@pytest.mark.parametrize("combine", [True, False])
def test_32_bit_overflow_in_the_batch(backend, quant, combine):
    case = case_for(backend, 2, hidden=4096, experts=8, k=8, quant=quant, combine=combine)
    accepted(case, backend)
    hidden = torch.randn(65_537, case.hidden.shape[1], dtype=case.hidden.dtype, device=DEVICE)
    whole, ends = Case(hidden, case.weights, *make_topk(65_537, 8, 8), quant, case.options), [0, 1, 32_768, -2, -1]
    assert_within(whole.run(backend)[ends], *expected(whole.take(ends), accepted(whole, backend)))
    del whole, hidden
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.xdist_group("large weights")
@pytest.mark.parametrize("tokens", [1, 40])
def test_32_bit_overflow_in_the_weights(backend, quant, tokens):
    def last_of_257(tensor):
        whole = tensor.new_zeros(257, *tensor.shape[1:])
        whole[-len(tensor) :] = tensor
        return whole

    small = case_for(backend, tokens, hidden=4096, intermediate=1024, experts=2, quant=quant).packed()
    accepted(small, backend)
    large = small.but(weights=map_bytes(small.weights, last_of_257), ids=small.ids + 255)
    assert_within(large.run(backend), *expected(small, accepted(small, backend)))
    del large
    torch.cuda.empty_cache()


@tiny_and_sorted
def test_callers_tensors_are_untouched(backend, quant, tokens):
    extras = {"bias": True, "expert_map": torch.tensor([1, 0, -1, 2], device=DEVICE)}
    case = case_for(backend, tokens, quant=quant, extras=extras)
    inputs = [case.hidden, case.scores, case.ids, *case.options.values(), *case.weights.tensors()]
    before = [tensor.clone() for tensor in inputs]
    out = check(case, backend)
    assert all(map(same_bits, inputs, before)), "it changed one of its inputs"
    assert out.untyped_storage().data_ptr() not in {tensor.untyped_storage().data_ptr() for tensor in inputs}


@pytest.mark.parametrize("state", ["floats", "stored", "prepared"])
def test_writes_that_torch_does_not_count(backend, quant, state):
    """Trainers and engines update weights, scales and biases through `.data`, which no version counter sees."""
    case = case_for(backend, quant=quant, extras={"bias": True})
    accepted(case, backend)
    case = case if state == "floats" else case.packed()
    if state == "prepared":
        case.weights = case.weights.prepare(backend)
    before = case.run(backend)
    for tensor in case.weights.tensors():
        data = tensor.data.view(torch.uint8) if tensor.itemsize == 1 else tensor.data
        data.copy_(data.roll(1, 0))  # Each expert takes its neighbour's values.
    assert not same_bits(check(case, backend), before)


def test_repeatability(backend, quant):
    tokens, repeats = (512, 20) if DEVICE.type == "cuda" else (48, 1)  # Triton's interpreter is slow, and has no races.
    case = case_for(backend, tokens, experts=8, k=8, quant=quant)
    first = check(case, backend)
    for _ in range(repeats):
        assert same_bits(case.run(backend), first)
