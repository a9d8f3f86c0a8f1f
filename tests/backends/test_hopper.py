"""Every path through the sm90 CUTLASS kernels, with scales that differ by row, block and group."""

from dataclasses import replace
from itertools import product

import pytest
import torch

from moe_dispatch import Activation, ExpertWeights, Format
from moe_dispatch.quant.schemes import SCHEMES
from moe_dispatch.runtime import registry
from moe_dispatch.testing.cases import DEVICE, same_bits
from moe_dispatch.testing.oracle import expected
from moe_dispatch.testing.suite.checks import assert_within, check_gradients, declared_by
from moe_dispatch.testing.suite.test_hard_cases import FilledAllocations
from moe_dispatch_backends.cutlass import schedule
from tests.support.backends import UNDER_TEST
from tests.support.hopper_cases import (
    ACTIVATIONS,
    KINDS,
    SCALE_LAYOUTS,
    check_uncounted_writes,
    each_decoder,
    each_kind_of_scale,
    every_kind,
    kinds,
    layer,
    with_scale_dtypes,
    with_scale_layout,
    with_small_tensors,
)

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif("cutlass_w4a8" not in UNDER_TEST, reason="needs an sm90 card, and CUTLASS or a filled cache"),
]

# Both sides of each change of shape, alone and after full tiles; 2,200 rows are more than kGroupM tiles.
ROWS = (1, 16, 17, 32, 0, 33, 64, 65, 96, 97, 128, 129, 145, 161, 200, 256, 257, 300, 2200)
TALL_ROWS = (1, 32, 33, 64, 65, 128, 129, 0, 192, 193, 256, 257, 320, 321, 449, 513, 2100)
MANY_EXPERTS = 80  # so that 32 slots are a tiny batch
EVERY_OPTION = {
    "activation": Activation(alpha=1.702, limit=0.7, up_offset=1.0),
    "bias": True,
    "interleaved": True,
    "shared": 1,
    "weight_on_input": True,
    "routed_scaling_factor": 2.5,
}
each_form = pytest.mark.parametrize(
    "options", [{}, {"activation": ACTIVATIONS["relu2"]}, EVERY_OPTION], ids=["plain", "ungated", "all"]
)


def run(case, kind, **options):
    """On memory that is all NaN: what an earlier call left there could hide a missing store."""
    with FilledAllocations(0xFF):
        return case.run(kind.backend, **options)


def first_tokens(case, tokens):
    return case.but(hidden=case.hidden[:tokens], scores=case.scores[:tokens], ids=case.ids[:tokens])


def check_all(kind, whole, parts):
    """Compares cases that each compute the first rows of `whole`, whose reference is computed once for them all."""
    references = {}
    for part in parts:
        decision = part.explain(kind.backend)
        assert decision.backend == kind.backend, decision
        if decision.activation_format not in references:
            references[decision.activation_format] = expected(whole, decision, DEVICE)
        try:
            assert_within(run(part, kind), *(x[: len(part.ids)] for x in references[decision.activation_format]))
        except AssertionError as error:
            raise AssertionError(f"{error}\n{decision.problem}\n{' '.join(decision.notes)}") from None


def check(kind, case, *shorter):
    """Compares the case, and batches of its first tokens."""
    check_all(kind, case, [case, *(first_tokens(case, tokens) for tokens in shorter)])


def kernels_of(kind):
    return registry.installed().backends[kind.backend].kernels


def schedule_of(kind, case):
    return schedule.of(case.explain(kind.backend).problem, kernels_of(kind))


def with_rows(kind, rows, hidden, intermediate, **options):
    ids = torch.arange(len(rows)).repeat_interleave(torch.tensor(rows))[torch.randperm(sum(rows)), None]
    case = layer(kind, len(ids), *fitted(kind, hidden, intermediate), experts=len(rows), k=1, **options)
    case.hidden *= 0.5 ** (torch.arange(len(ids), device=DEVICE) % 5)[:, None]
    return case.routed(ids.int(), torch.rand_like(case.scores) + 0.25)


def fitted(kind, *sizes):
    """The next sizes that the backend takes."""
    return [size + -size % declared_by(kind.backend).size_multiple for size in sizes]


def at_every_tile_height(kind, case):
    """The same call as each schedule cuts it up. Experts held elsewhere lower the average that it goes by."""
    experts, found = case.explain(kind.backend).problem.experts, {}
    for doublings in range(10):
        places = torch.arange(experts << doublings, device=DEVICE)
        diluted = case.but(options=case.options | {"expert_map": places.where(places < experts, -1)})
        found.setdefault(schedule_of(kind, diluted), diluted)
    if case.weights.w2.shape[2] <= kernels_of(kind).max_short_width:
        assert {cut.block_m for cut in found} >= {block_m for _, block_m in kernels_of(kind).short_tiles}
    return list(found.values())


@every_kind
@pytest.mark.parametrize(("hidden", "intermediate"), [(768, 384), (392, 136), (72, 776)])
def test_every_tile(kind, hidden, intermediate):
    if (kind, hidden) == (KINDS["fp8_channel_fp16"], 768):
        torch.manual_seed(1)  # The usual seed draws one of the rare rows that the oracle misjudges.
    case = with_rows(kind, ROWS, hidden, intermediate)
    check_all(kind, case, at_every_tile_height(kind, case))


@kinds("bf16", "int4_g64", "nvfp4", "w8a16", "mxfp8")
@each_form
def test_every_tile_keeps_what_backward_needs(kind, options):
    case = with_rows(kind, ROWS[:-1], 136, 392, **options)
    for cut in at_every_tile_height(kind, case):
        with FilledAllocations(0xFF):
            check_gradients(cut, kind.backend, ["hidden", "scores"])


@each_decoder
def test_every_tile_with_every_option(kind):
    case = with_rows(kind, ROWS, 392, 136, **EVERY_OPTION)
    check_all(kind, case, at_every_tile_height(kind, case))


@each_decoder
@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_every_activation(kind, activation):
    case = with_rows(kind, (1, 20, 70, 130), 136, 264, activation=activation, bias=True)
    check_all(kind, case, [*at_every_tile_height(kind, case), first_tokens(case, 1)])


@each_decoder
@pytest.mark.parametrize("intermediate", [8, 136, 512, 1856])
def test_ungated_experts(kind, intermediate):
    """The last tile ends in its first half, in its second, or with it."""
    case = with_rows(kind, ROWS, 264, intermediate, activation=Activation("relu2"), bias=True, shared=1)
    check_all(kind, case, [*at_every_tile_height(kind, case), first_tokens(case, 1), first_tokens(case, 5)])


@every_kind
def test_a_batch_that_fills_the_card(kind):
    check(kind, layer(kind, 8192, 2048, 768, experts=32, k=4))


@kinds("bf16", "fp8", "fp8_channel", "w4a8", "mxfp4", "w12a16")
def test_a_consumer_may_run_whole_tiles_ahead(kind):
    """Each block takes many tiles of one step."""
    check(kind, layer(kind, 8192, 64, 1024, experts=32, k=4))


@kinds("bf16", "fp16")
@pytest.mark.parametrize(("activation", "intermediate"), [("silu", 136), ("relu2", 264)])
def test_blocks_in_pairs(kind, activation, intermediate, force_splits):
    """Both projections have two N blocks, and the experts have odd and even counts of M blocks."""
    case = with_rows(kind, [*range(1, 900, 23), 2200, 2400], 264, intermediate, activation=Activation(activation))
    check(kind, case)
    in_pairs = run(case, kind)
    force_splits(2)  # A launch then has one N block of down, so its blocks work alone.
    assert same_bits(run(case, kind), in_pairs)


@kinds("bf16")
@pytest.mark.parametrize(("activation", "intermediate"), [("silu", 136), ("relu2", 264)])
def test_blocks_in_pairs_keep_what_backward_needs(kind, activation, intermediate):
    case = with_rows(kind, ROWS[:-1], 264, intermediate, activation=Activation(activation))
    with FilledAllocations(0xFF):
        check_gradients(case, kind.backend, ["hidden", "scores"])


@kinds("bf16")
def test_blocks_in_pairs_with_tiles_of_one_step_or_none(kind, force_splits):
    force_splits(2)  # The second launch has only two N blocks of down.
    check(kind, case := layer(kind, 8192, 1024, 64, experts=8, k=4))
    assert not run(case.but(ids=torch.full_like(case.ids, -1)), kind).any()


@kinds("w12a16", "w12a16_fp16")
@each_form
@pytest.mark.parametrize(("hidden", "intermediate"), [(608, 32), (160, 96), (288, 160), (768, 256)])
def test_tall_tiles(kind, hidden, intermediate, options, force_splits):
    """A projection's last tile ends in its first half, in its second, or with it."""
    case = with_rows(kind, TALL_ROWS, hidden, intermediate, **options)
    assert schedule_of(kind, case).block_m == schedule.TALL_BLOCK_M
    check(kind, case)
    whole = run(case, kind)
    assert all(same_bits(run(cut, kind), whole) for cut in at_every_tile_height(kind, case))
    with FilledAllocations(0xFF):
        check_gradients(case, kind.backend, ["hidden", "scores"])
    force_splits(2)
    assert same_bits(run(case, kind), whole)


@kinds("bf16", "fp8", "w4a8", "mxfp4", "w12a16")
def test_every_count_of_rows(kind):
    case = with_rows(kind, range(1, 301), 192, 192)
    check_all(kind, case, at_every_tile_height(kind, case))


@each_decoder
def test_the_shape_of_its_tile_does_not_change_a_row(kind):
    case = with_rows(kind, [128], 384, 256)
    check(kind, case)
    whole = run(case, kind)
    parts = [*at_every_tile_height(kind, case), *(first_tokens(case, rows) for rows in (2, 17, 33, 65, 97))]
    for part in parts:
        if not (cut := schedule_of(kind, part)).gemv:
            assert same_bits(run(part, kind), whole[: len(part.ids)]), (len(part.ids), cut)


@every_kind
@pytest.mark.parametrize("k", [1, 8, 40])
def test_tiny_batches(kind, k):
    """Of 1 to 32 slots, the first that has more, and one token of many slots."""
    tokens = 32 // k + 1
    check(kind, layer(kind, tokens, *fitted(kind, 392, 136), experts=MANY_EXPERTS, k=k), *range(1, tokens))


@each_decoder
@pytest.mark.parametrize("combine", [True, False])
def test_tiny_batches_with_every_option(kind, combine):
    places = (torch.randperm(MANY_EXPERTS + 20, device=DEVICE) - 20).clamp(min=-1)
    options = EVERY_OPTION | {"expert_map": places, "combine": combine}
    case = layer(kind, 9, *fitted(kind, 392, 136), experts=MANY_EXPERTS, k=3, **options)
    case.ids[1], case.ids[2, 1], case.ids[3, 0] = -1, case.ids[2, 0], len(places)
    check(kind, case.but(ids=case.ids.long()), *range(1, 9))


@every_kind
@pytest.mark.parametrize(
    ("hidden", "intermediate"), [(8, 8), (2880, 192), (192, 2880), (2880, 2880), (7168, 256), (256, 7168), (8320, 64)]
)
def test_sizes(kind, hidden, intermediate):
    case = layer(kind, 150, *fitted(kind, hidden, intermediate), experts=2, bias=True)
    case.ids[30:, 1] = -1
    check(kind, case, 1, 9)


@kinds("mxfp4", "nvfp4", "int4_g32", "awq_bf16")
@pytest.mark.parametrize("form", [{}, {"interleaved": True}, {"activation": Activation("relu2")}], ids=str)
def test_padded_rows(kind, form):
    case = layer(kind, 150, 2880, 1856, experts=3, **form)
    case = case.but(weights=case.weights.prepare(kind.backend))
    assert {matrices.data.stride(1) for matrices in case.weights.matrices()} == {1472, 960}
    check(kind, case, 1, 9)


def test_rows_padded_to_whole_lines():
    case = layer(kind := KINDS["nvfp4"], 150, 2688, 1856, experts=3, activation=Activation("relu2"))
    case = case.but(weights=case.weights.prepare(kind.backend))
    assert [matrices.data.stride(1) for matrices in case.weights.matrices()] == [1408, 960]
    check(kind, case, 1, 9)


@kinds("bf16", "fp8", "w4a8", "nvfp4")
def test_the_most_experts(kind):
    """Most have no rows, and the last has several blocks of them."""
    experts = declared_by(kind.backend).most_experts
    case = layer(kind, 200, 128, 128, experts=experts, k=2)
    case.ids[:, 1] = experts - 1
    check(kind, case, 20)


@pytest.mark.parametrize(
    ("name", "group"),
    [
        *product(["w4a8"], (128, 256, 1024, None)),
        *product(["awq", "int8_g128", "mxfp8"], (32, 64, 256, 1024, None)),
        ("int8_g128", 128),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_groups_in_every_type_of_scale(name, group, dtype):
    """The long rows span several windows of scales."""
    element = (KINDS[name].format or SCHEMES[name].weights).element
    kind = KINDS[name]._replace(format=Format(element, (1, group)), scale_dtype=dtype)
    check(kind, layer(kind, 200, 9248, 1056), 1, 40)


@pytest.mark.parametrize("lacking", range(3))
def test_a_projection_may_lack_zero_points(lacking):
    case = layer(kind := KINDS["awq"], 40, 448, 320, experts=3)
    matrices = [projection.weight for projection in case.weights.projections()]
    matrices[lacking] = replace(matrices[lacking], zero_points=None)
    check(kind, case.but(weights=ExpertWeights(tuple(matrices[:2]), matrices[2])), 1)


@each_kind_of_scale
@pytest.mark.parametrize("layout", SCALE_LAYOUTS)
def test_scales_at_other_strides(kind, layout):
    """Rows of 448 and 320 inputs end inside a word of scales, unless those are int4's of 32 or nvfp4's."""
    check(kind, with_scale_layout(layer(kind, 40, 448, 320, experts=3), layout), 1)


@kinds("fp8", "fp8_channel", "w8a16", "mxfp8", "w4a8", "int4_g32", "awq")
@pytest.mark.parametrize(
    "dtypes",
    [(torch.float16, torch.float16, torch.float32), (torch.float32, torch.bfloat16, torch.float16)],
    ids=["gate like up", "gate unlike up"],
)
@pytest.mark.parametrize("aligned", [True, False])
def test_scales_of_other_types(kind, dtypes, aligned):
    check(kind, with_scale_dtypes(layer(kind, 40, 448, 320, experts=3), dtypes, aligned), 1)


@kinds("w4a8", "awq", "mxfp4")
def test_scales_are_gathered_for_every_expert_in_use(kind):
    """The batches have fewer slots than experts, few enough to scan, and more. Unused scratch is NaN."""
    places = (torch.randperm(60, device=DEVICE) - 20).clamp(min=-1)
    case = layer(kind, 700, 448, 320, experts=40, k=2, shared=1, expert_map=places)
    case.ids[:] = torch.randint(-1, 30, case.ids.shape)
    case.ids[681, 1] = places.argmax()
    check(kind, case, 1, 13, 14, 682, 683)


@each_decoder
@pytest.mark.parametrize("tokens", [1, 200])
@pytest.mark.parametrize(
    ("dtype", "aligned"), [(torch.bfloat16, True), (torch.float16, False), (torch.float32, True)], ids=str
)
def test_calls_and_graphs_follow_uncounted_writes(kind, tokens, dtype, aligned):
    case, tensors = with_small_tensors(kind, tokens, dtype, aligned)
    case.run(kind.backend)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = case.run(kind.backend)
    check_uncounted_writes(case, tensors, kind.backend, replay=lambda: graph.replay() or out)


@kinds("w4a8", "int4_g32", "awq", "nvfp4", "mxfp4")
@pytest.mark.parametrize("tokens", [1, 40])
def test_prepared_scales_are_read_in_place(kind, tokens):
    def peak_of(case):
        case.run(kind.backend)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return case.run(kind.backend), torch.cuda.max_memory_allocated() - before

    case = layer(kind, tokens, 448, 320, experts=16)
    gathered, with_copies = peak_of(case)
    in_place, without = peak_of(case.but(weights=case.weights.prepare(kind.backend)))
    assert same_bits(gathered, in_place)
    assert with_copies - without >= sum(projection.weight.scales.nbytes for projection in case.weights.projections())


@kinds("bf16", "fp16")
@pytest.mark.parametrize("tokens", [1, 200])
def test_a_soft_cap_keeps_small_values_exact(kind, tokens):
    case = layer(kind, tokens, 256, 128)
    activation = Activation(gate_cap=1e6, up_cap=1e6)
    check(kind, case.but(weights=ExpertWeights(case.weights.w13, case.weights.w2, activation=activation)))


@pytest.fixture
def force_splits(monkeypatch):
    def split(splits):
        monkeypatch.setattr(schedule, "_n_splits", lambda problem, kernels: splits)
        schedule.of.cache_clear()

    yield split
    schedule.of.cache_clear()


@each_decoder
@pytest.mark.parametrize(("hidden", "combine"), [(192, True), (264, False), (768, True), (2880, True)])
def test_splits(kind, hidden, combine, force_splits):
    case = layer(kind, 300, *fitted(kind, hidden, 136), shared=1, bias=True, combine=combine)
    case.ids[::7, 0] = -1
    assert schedule_of(kind, case).n_splits == 1
    whole = run(case, kind)
    for splits in (2, 5):
        force_splits(splits)
        assert schedule_of(kind, case).n_splits == splits
        check(kind, case)
        in_place = case.but(hidden=case.hidden.clone())
        assert same_bits(run(in_place, kind, out=in_place.hidden if combine else None), whole)


@each_decoder
@pytest.mark.parametrize("tokens", [1, 8, 1500])
def test_equal_calls_give_equal_bits(kind, tokens):
    """The long batch has many more tiles than there are SMs."""
    case = layer(kind, tokens, 1024, 512, experts=MANY_EXPERTS, k=4)
    check(kind, case)
    first = run(case, kind)
    assert all(same_bits(run(case, kind), first) for _ in range(10))
    in_a_row = [case.run(kind.backend) for _ in range(40)]  # so that one call's launches overlap the next one's
    assert all(same_bits(out, first) for out in in_a_row)


@each_decoder
def test_preparing_copies_no_weights(kind):
    """Its rows of scales are aligned as they are."""
    weights = layer(kind, 1, 2048, 2048, experts=8).weights
    before = torch.cuda.memory_allocated()
    prepared = weights.prepare(kind.backend)
    assert [tensor.data_ptr() for tensor in prepared.tensors()] == [tensor.data_ptr() for tensor in weights.tensors()]
    assert torch.cuda.memory_allocated() - before <= 0.05 * weights.nbytes
