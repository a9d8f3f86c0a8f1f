"""Gradients. A backend that has no backward pass runs the forward one, and leaves the rest to another."""

import pytest
import torch

from moe_dispatch import ExpertWeights, UnsupportedError
from moe_dispatch.testing.cases import DEVICE, make_lora, normal, same_bits
from moe_dispatch.testing.gradients import expected_gradients, gradients, trainable
from moe_dispatch.testing.suite.checks import (
    ACTIVATIONS,
    accepted,
    assert_gradients,
    case_for,
    check,
    check_gradients,
    declared_by,
    gradient_for,
    quants,
)

EXTRAS = {"bias": True, "shared": 1, "interleaved": True, "routed_scaling_factor": 2.5}


def small(backend, tokens=5, **options):
    return case_for(backend, tokens, **{"hidden": 96, "intermediate": 64, "experts": 3} | options)


def with_lora(case, ranks=(4, 40)):
    return case.but(options=case.options | {"lora": make_lora(case.weights, ranks)})


def assert_same(some, others):
    assert [name for name, gradient in some.items() if not same_bits(gradient, others[name])] == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_gradients_in_each_dtype(backend, dtype):
    check_gradients(small(backend, dtype=dtype, extras={"bias": True}), backend)


def test_gradients_of_one_token(backend):
    check_gradients(small(backend, 1), backend)


@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_gradients_through_each_activation(backend, activation):
    check_gradients(small(backend, experts=2, k=1, activation=activation, dtype=torch.float16), backend)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(("weight_on_input", "combine"), [(False, True), (True, False)])
def test_gradients_with_all_options_at_once(backend, weight_on_input, combine, lora):
    options = {"weight_on_input": weight_on_input, "combine": combine, "activation": ACTIVATIONS["gpt-oss"]}
    case = small(backend, extras=EXTRAS | options | {"expert_map": torch.tensor([2, -1, 0], device=DEVICE)})
    check_gradients(with_lora(case) if lora else case, backend)


@quants(None, "fp8", "w4a16", "nvfp4", others=pytest.mark.in_turn)
def test_gradients_through_packed_experts(backend, quant):
    case = small(backend, 9, hidden=160, intermediate=192, experts=2, quant=quant).packed()
    check_gradients(case, backend, ["hidden", "scores"])


@pytest.mark.parametrize("quant", ["fp8_w8a16", "mxfp4"])
def test_gradients_reach_floats_that_are_converted(backend, quant):
    check_gradients(small(backend, quant=quant, extras={"bias": True}), backend)


@pytest.mark.parametrize(
    ("quant", "ranks", "activation"),
    [("w4a16", (16, 4), "silu"), ("fp8", (None, 8), "silu"), (None, (8, None), "relu2")],
)
def test_lora(backend, quant, ranks, activation):
    case = with_lora(small(backend, quant=quant, activation=activation).packed(), ranks)
    check(case, backend)
    check_gradients(case, backend)


@pytest.mark.parametrize("layout", ["pair", "transposed"])
def test_gradients_of_other_layouts(backend, layout):
    case = small(backend)
    w13, w2 = case.weights.w13, case.weights.w2
    matrices = (w13.chunk(2, 1), w2) if layout == "pair" else (w13.mT.contiguous().mT, w2.mT.contiguous().mT)
    strided = {name: getattr(case, name).mT.contiguous().mT for name in ("hidden", "scores", "ids")}
    check_gradients(case.but(weights=ExpertWeights(*matrices, activation=case.weights.activation), **strided), backend)


def test_gradients_of_skipped_slots_and_idle_experts_are_zero(backend):
    ids = [[0, -1], [-1, -1], [3, 65_536], [2, 2], [0, 2]]
    case = small(backend, extras={"bias": True}).routed(ids)
    clean = check_gradients(case, backend, d_out=(d_out := gradient_for(case)))
    assert not any(gradient[1].any() for gradient in clean.values())  # token 1, and expert 1

    case.hidden[1], case.scores[1], case.scores[0, 1], d_out[2] = (torch.nan,) * 4
    assert_same(gradients(case, backend, d_out), clean)
    assert not any(gradient.any() for gradient in gradients(case.routed([[-1, -1]] * 5), backend, d_out).values())


def test_a_zero_routing_weight_has_a_gradient(backend):
    case = small(backend, 2)
    assert check_gradients(case.routed(case.ids, [[0.0, 1.0], [0.0, 0.0]]), backend)["scores"].all()


def test_a_nan_reaches_only_its_own_tokens_and_experts_gradients(backend):
    case = small(backend, 3, k=1).routed([[0], [1], [2]])
    accepted(case, backend)
    clean = gradients(case, backend, d_out := gradient_for(case))
    case.hidden[1, 0] = torch.nan
    for name, gradient in gradients(case, backend, d_out).items():
        assert gradient[1].isnan().any() and same_bits(gradient[::2], clean[name][::2]), name


@pytest.mark.parametrize("quant", [None, "w4a16"])
def test_gradients_at_the_experts_boundaries(backend, quant):
    ids = torch.repeat_interleave(torch.tensor([128, 130, 0, 65]))[torch.randperm(323), None]
    case = small(backend, 323, intermediate=128 if quant else 64, experts=4, k=1, quant=quant).packed().routed(ids)
    check_gradients(with_lora(case, (8, 8)) if quant else case, backend)


def test_gradients_of_awkward_sizes(backend):
    check_gradients(small(backend, 7, hidden=137, intermediate=21, experts=5, k=3, extras={"bias": True}), backend)


def test_gradients_of_no_tokens(backend):
    case = small(backend, 0)
    accepted(case, backend)
    assert not any(gradient.any() for gradient in gradients(case, backend, gradient_for(case)).values())


def test_gradients_have_the_same_bits_on_dirty_memory_and_when_asked_alone(backend):
    case = small(backend, 34, k=1, extras={"bias": True}).routed([[0]] * 33 + [[2]])
    accepted(case, backend)
    first = gradients(case, backend, d_out := gradient_for(case))
    torch.use_deterministic_algorithms(True, warn_only=True)  # It fills fresh memory with NaN.
    try:
        for names in (["hidden", "bias2"], ["scores"], ["w13"], ["w2", "bias13"]):
            assert_same(gradients(case, backend, d_out, names), first)
    finally:
        torch.use_deterministic_algorithms(False)


def test_backward_can_be_repeated_but_not_differentiated(backend):
    accepted(case := small(backend), backend)
    case, leaves = trainable(case)
    out, d_out = case.run(backend), gradient_for(case)
    inputs = [tensor.clone() for tensor in (d_out, *leaves.values())]
    first = torch.autograd.grad(out, list(leaves.values()), d_out, create_graph=True)
    assert all(map(same_bits, first, torch.autograd.grad(out, list(leaves.values()), d_out)))
    assert all(map(same_bits, inputs, (d_out, *leaves.values())))
    with pytest.raises(UnsupportedError, match="double backward"):
        first[0].sum().backward()


@pytest.mark.gpu
def test_a_training_step_in_a_cuda_graph(backend):
    case = small(backend, 40)
    accepted(case, backend)
    if "graph_capture" not in declared_by(backend).features:
        pytest.skip("does not support CUDA graph capture")
    gradients(case, backend, d_out := gradient_for(case))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = gradients(case, backend, d_out)
    case.hidden.neg_(), case.ids.copy_(case.ids.roll(1, 0)), graph.replay()
    assert_same(captured, gradients(case, backend, d_out))


@pytest.mark.gpu
@pytest.mark.xdist_group("large batch")
@pytest.mark.parametrize(("hidden", "intermediate"), [(4096, 64), (64, 2048)])
def test_32_bit_overflow_in_gradients(backend, hidden, intermediate):
    if backend == "torch":
        pytest.skip("it would take most of the GPU's memory")
    few = case_for(backend, 2, hidden=hidden, intermediate=intermediate, experts=8, k=8)
    decision = accepted(few, backend)
    d_few, tokens = gradient_for(few), torch.arange(65_537, device=DEVICE) // 65_536
    d_out = d_few[tokens]
    d_out[1:-1] = 0
    found = gradients(few.take(tokens), backend, d_out)
    ends = {name: gradient[[0, -1]] if len(gradient) == len(tokens) else gradient for name, gradient in found.items()}
    assert_gradients(ends, expected_gradients(few, decision, d_few))
    torch.cuda.empty_cache()


@pytest.mark.gpu
@quants(None, "fp8", "w4a16", "nvfp4")
@pytest.mark.parametrize("tokens", [40, 1100])
def test_gradients_in_large_tiles(backend, quant, tokens):
    case = case_for(backend, tokens, hidden=640, intermediate=384, experts=6, k=3, quant=quant).packed()
    found = check_gradients(case, backend, d_out=(d_out := normal(*case.hidden.shape).to(case.hidden.dtype)))
    for _ in range(5):
        assert_same(gradients(case, backend, d_out), found)


@pytest.mark.gpu
@pytest.mark.parametrize("quant", [None, "w4a16"])
@pytest.mark.parametrize(
    ("tokens", "hidden", "intermediate", "ranks"),
    [(1100, 640, 384, (4, 40)), (1100, 640, 384, (32, 32)), (9, 640, 128, (24, 24)), (9, 16, 64, (32, 32))],
)
def test_lora_in_each_shape_of_tile(backend, quant, tokens, hidden, intermediate, ranks):
    """In narrow experts' kernels, the factors take the same fixed address of shared memory as the main operands."""
    case = case_for(backend, tokens, hidden=hidden, intermediate=intermediate, experts=6, k=3, quant=quant)
    case = with_lora(case.packed(), ranks)
    check(case, backend)
    check_gradients(case, backend)
