"""What a server needs of a backend on the GPU: graphs, streams, threads, bounded scratch and no waiting."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch
import triton

import moe_dispatch
from moe_dispatch import UnsupportedError, registry
from moe_dispatch_backends.common import sizes
from tests.support.cases import (
    accepted,
    each_quant,
    every_quant,
    make_case,
    make_topk,
    normal,
    same_bits,
    tiny_and_sorted,
)
from tests.support.oracle import assert_within, check, expected

pytestmark = pytest.mark.gpu


@pytest.fixture
def capturable(backend):
    if "graph_capture" not in registry.installed().backends[backend].capabilities.features:
        assert not backend.startswith("triton")
        pytest.skip("declines graph capture")
    return backend


def capture(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call()
    return graph, out


@every_quant
@tiny_and_sorted
def test_graphs(capturable, tokens, quant):
    case, logits = make_case(tokens, quant=quant), normal(tokens, 4)

    def step():
        return case.routed(*reversed(moe_dispatch.route(logits, 2))).run(capturable)

    accepted(case, capturable)
    step()
    for _ in range(2):
        graph, out = capture(step)
        scores, ids = make_topk(4096, 4, 2)
        check(case.but(hidden=normal(4096, 256).bfloat16(), scores=scores, ids=ids), capturable)
        case.hidden.normal_(), logits.normal_()
        graph.replay()
        assert same_bits(out, check(case.routed(*reversed(moe_dispatch.route(logits, 2))), capturable))
        del graph, out


@each_quant
def test_capture_of_a_first_call(capturable, quant):
    case = make_case(hidden=96, intermediate=96)  # a shape that nothing has compiled for
    if quant:
        case.weights = case.weights.quantize(quant)
    accepted(case, capturable)
    if not capturable.startswith("triton"):
        case.weights = case.weights.prepare(capturable)
    graph, out = capture(lambda: case.run(capturable))
    graph.replay()
    assert same_bits(out, check(case, capturable))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_capture_refuses_what_it_cannot_record(all_backends, monkeypatch):
    case = make_case(quant="fp8")
    with pytest.raises(UnsupportedError, match=r"warm up.*prepare"):
        capture(lambda: case.run("triton"))
    with pytest.raises(UnsupportedError, match="torch: does not support CUDA graph capture"):
        capture(lambda: case.run("torch"))
    with pytest.raises(UnsupportedError, match="before CUDA graph capture"):
        capture(case.weights.prepare)
    case.run("triton")
    monkeypatch.setenv("MOE_DISPATCH_CHECK", "1")
    with pytest.raises(UnsupportedError, match="MOE_DISPATCH_CHECK"):
        capture(lambda: case.run("triton"))


@each_quant
def test_prepare_leaves_nothing_to_compile(capturable, quant, monkeypatch):
    case = make_case(3000, hidden=384, experts=16, k=16, quant=quant)
    accepted(case, capturable)
    weights = (case.weights.quantize(quant) if quant else case.weights).prepare(capturable)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **found: compiled.append(found["fn"].name))
    for tokens, k in product((1, 2, 7, 16, 100, 777, 3000), (1, 4, 16)):
        batch = {"hidden": case.hidden[:tokens], "scores": case.scores[:tokens, :k], "ids": case.ids[:tokens, :k]}
        check(case.but(weights=weights, **batch), capturable)
    assert not compiled


@every_quant
@tiny_and_sorted
def test_streams(backend, tokens, quant):
    case = make_case(tokens, quant=quant)
    wanted, values = check(case, backend), case.hidden.clone()
    case.hidden.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        case.hidden.copy_(values)
        out = case.run(backend)
        side.synchronize()
        assert same_bits(out, wanted)


def test_a_conversion_on_one_stream_is_awaited_by_another():
    case = make_case(quant="fp8")
    wanted = check(case, "triton")
    case.weights.refresh()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        case.run("triton")
    with torch.cuda.stream(torch.cuda.Stream()):
        assert same_bits(case.run("triton"), wanted)


@each_quant
@pytest.mark.parametrize("tokens", [1, 300])
def test_no_host_synchronization(capturable, tokens, quant):
    case, logits, bias = make_case(tokens, quant=quant, shared=1), normal(tokens, 4), normal(4)
    expert_map = torch.arange(4, device=logits.device)
    decision = accepted(case, capturable)
    torch.cuda.set_sync_debug_mode("error")
    try:
        case = case.routed(*reversed(moe_dispatch.route(logits, 2, bias=bias, groups=2, top_groups=1)))
        out = case.run(capturable, expert_map=expert_map)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_within(out, *expected(case, decision))


@each_quant
def test_threads(backend, quant):
    first = make_case(quant=quant)
    accepted(first, backend)
    cases = [make_case(tokens, quant=quant).but(weights=first.weights) for tokens in (1, 3, 40, 200)]
    torch.cuda.synchronize()
    together = threading.Barrier(len(cases))

    def work(case):
        together.wait()
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            results = [case.run(backend) for _ in range(20)]
            stream.synchronize()
        return results

    with ThreadPoolExecutor(len(cases)) as pool:
        results = list(pool.map(work, cases))
    for case, outs in zip(cases, results, strict=True):
        wanted = check(case, backend)
        assert all(same_bits(out, wanted) for out in outs)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_quant
def test_the_tensors_device_is_used(backend, quant):
    case = make_case(quant=quant)
    assert same_bits(check(case, backend), case.to("cuda:1").run(backend).to("cuda:0"))
    assert torch.cuda.current_device() == 0


@each_quant
def test_scratch_stops_growing(capturable, quant, monkeypatch):
    monkeypatch.setattr(sizes, "SCRATCH_BYTES", 16 << 20)
    case = make_case(100_000, quant=quant)
    out = check(case, capturable)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    case.run(capturable, out=out)
    assert torch.cuda.max_memory_allocated() - before <= sizes.SCRATCH_BYTES
