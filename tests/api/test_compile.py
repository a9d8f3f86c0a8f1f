"""torch.compile."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from moe_dispatch import MoELayer, route, run
from moe_dispatch.testing.cases import make_case, normal, same_bits
from moe_dispatch.testing.suite.checks import ACTIVATIONS
from tests.support.backends import DEVICE

COMPILER = "inductor" if DEVICE.type == "cuda" else "aot_eager"  # on the CPU, inductor needs a C++ compiler


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("form", ["floats", "converted", "stored", "pair"])
def test_one_graph_serves_every_token_count(form):
    floats = make_case(intermediate=192).weights
    weights = {"stored": floats.quantize("fp8"), "pair": (floats.w13, floats.w2)}.get(form, floats)

    def step(hidden, logits):
        return run(hidden, weights, route(logits, 2), None if form == "floats" else "fp8") * 2

    counter = CompileCounterWithBackend(COMPILER)
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=counter)
    counts = []
    for tokens in (5, 2, 33, 300):
        batch = (normal(tokens, 256).bfloat16(), normal(tokens, 4))
        assert same_bits(compiled(*batch), step(*batch))
        counts.append(counter.frame_count)
    assert len(set(counts)) == 1


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("combine", [True, False])
def test_every_option_reaches_the_op(combine, dynamic):
    case = make_case(
        activation=ACTIVATIONS["gpt-oss"],
        bias=True,
        shared=1,
        interleaved=True,
        routed_scaling_factor=2.5,
        expert_map=torch.tensor([3, -1, 0, 1], device=DEVICE),
        weight_on_input=True,
        combine=combine,
    )
    backends = ["triton", "torch"]
    wanted = case.run(backends)
    out = torch.zeros_like(wanted)
    torch.compile(lambda: case.run(backends, out=out), fullgraph=True, dynamic=dynamic, backend=COMPILER)()
    assert same_bits(out, wanted)


@pytest.mark.parametrize("static", [False, True])
def test_w4a8_reaches_the_op(static):
    case = make_case()
    case.weights.input_scales = (normal().abs() / 400, normal().abs() / 400) if static else None
    case.weights = case.weights.quantize("w4a8").prepare()
    wanted = case.run("torch")  # others may leave a small batch's activations unquantized
    assert same_bits(torch.compile(case.run, fullgraph=True, backend=COMPILER)("torch"), wanted)
    assert not same_bits(wanted, case.but(quant="w4a16").run("torch"))


def test_routing_options_reach_the_op():
    logits, bias = normal(5, 16), normal(16)

    def step(logits):
        return route(
            logits, 3, scoring="sigmoid", bias=bias, softcap=3, groups=4, top_groups=2, routed_scaling_factor=2
        )

    assert all(
        map(same_bits, torch.compile(step, fullgraph=True, dynamic=True, backend=COMPILER)(logits), step(logits))
    )


def test_weights_computed_in_the_graph_are_converted_afresh():
    case = make_case()

    def step(factor):
        return run(case.hidden, (case.weights.w13, case.weights.w2 * factor), (case.scores, case.ids), "fp8")

    compiled, one = torch.compile(step, fullgraph=True, backend=COMPILER), torch.ones((), device=DEVICE)
    assert same_bits(2 * compiled(one), compiled(2 * one))


@pytest.mark.gpu
def test_the_compilers_cuda_graphs():
    case = make_case()
    case.weights = case.weights.quantize("fp8").prepare()
    compiled = torch.compile(
        lambda hidden: run(hidden, case.weights, (case.scores, case.ids)), fullgraph=True, mode="reduce-overhead"
    )
    for _ in range(4):  # it warms up, records, then replays
        assert same_bits(compiled(case.hidden.normal_()), case.run())


def test_a_callable_activation_breaks_the_graph_and_runs():
    case = make_case(activation=torch.tanh)
    assert same_bits(torch.compile(lambda: case.run(), backend=COMPILER)(), case.run())


def test_a_layer_of_parameters_is_exported():
    case = make_case()
    layer = MoELayer(case.weights.map_tensors(lambda _, tensor: torch.nn.Parameter(tensor)))
    batch = case.hidden, (case.scores, case.ids)
    assert same_bits(torch.export.export(layer, batch).module()(*batch), layer(*batch))
