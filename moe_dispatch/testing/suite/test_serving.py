"""Tests what a server needs of a backend on the GPU: graphs, streams, threads, bounded scratch and no waiting."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch

from moe_dispatch.testing.cases import DEVICE, normal, same_bits
from moe_dispatch.testing.oracle import expected
from moe_dispatch.testing.suite.checks import (
    accepted,
    assert_within,
    case_for,
    check,
    declared_by,
    each_quant,
    every_quant,
    must_accept,
    routed_by,
    tiny_and_sorted,
)

pytestmark = pytest.mark.gpu


@pytest.fixture
def capturable(backend):
    if "graph_capture" not in declared_by(backend).features:
        assert backend == "torch" or not must_accept(backend)
        pytest.skip("does not support CUDA graph capture")
    return backend


def capture(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call()
    return graph, out


@every_quant
@tiny_and_sorted
def test_graphs(capturable, tokens, quant):
    case, logits = case_for(capturable, tokens, quant=quant), normal(tokens, 4)

    def step():
        return routed_by(case, logits).run(capturable)

    accepted(case, capturable)
    step()
    for _ in range(2):
        graph, out = capture(step)
        check(case_for(capturable, 4096, quant=quant).but(weights=case.weights), capturable)
        case.hidden.normal_(), logits.normal_()
        graph.replay()
        assert same_bits(out, check(routed_by(case, logits), capturable))
        del graph, out


@each_quant
def test_capture_of_a_first_call(capturable, quant):
    case = case_for(capturable, hidden=96, intermediate=96, quant=quant).packed()  # No other test has this shape.
    accepted(case, capturable)
    if not must_accept(capturable):
        case.weights = case.weights.prepare(capturable)
    graph, out = capture(lambda: case.run(capturable))
    graph.replay()
    assert same_bits(out, check(case, capturable))


@each_quant
@pytest.mark.parametrize("is_shard", [False, True])
def test_prepare_leaves_nothing_to_compile(capturable, is_shard, quant, monkeypatch):
    case = case_for(capturable, 3000, hidden=384, experts=32, k=16, quant=quant).packed()
    case.weights = case.weights.shard(0, 4) if is_shard else case.weights
    accepted(case, capturable)
    case.weights = case.weights.prepare(capturable)
    late, runtime = [], pytest.importorskip("triton").knobs.runtime
    monkeypatch.setattr(runtime, "jit_cache_hook", lambda **found: late.append(found["fn"].name))
    monkeypatch.setattr(runtime, "kernel_load_start_hook", lambda module, function, name, *_: late.append(name))
    for tokens, k in product((*range(1, 34), 100, 777, 3000), (1, 4, 16)):
        batch = case.but(hidden=case.hidden[:tokens], scores=case.scores[:tokens, :k], ids=case.ids[:tokens, :k])
        check(batch, capturable) if tokens in (1, 7, 777) else batch.run(capturable)
    assert not late


@every_quant
def test_a_batch_that_fills_the_card(backend, quant):
    """Some races show only while several blocks contend for each SM."""
    case = case_for(backend, 4096, hidden=1024, intermediate=1024, experts=8, k=4, quant=quant)
    decision, out = accepted(case, backend), case.run(backend)
    assert_within(out, *expected(case, decision, DEVICE))
    assert all(same_bits(case.run(backend), out) for _ in range(5))


@every_quant
@tiny_and_sorted
def test_streams(backend, tokens, quant):
    case = case_for(backend, tokens, quant=quant)
    wanted, values = check(case, backend), case.hidden.clone()
    case.hidden.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        case.hidden.copy_(values)
        out = case.run(backend)
        side.synchronize()
        assert same_bits(out, wanted)


@each_quant
@pytest.mark.parametrize("tokens", [1, 300])
def test_no_host_synchronization(capturable, tokens, quant):
    extras = {"shared": 1, "expert_map": torch.arange(4, device=DEVICE)}
    case, logits, bias = case_for(capturable, tokens, quant=quant, extras=extras), normal(tokens, 4), normal(4)
    decision = accepted(case, capturable)
    torch.cuda.set_sync_debug_mode("error")
    try:
        case = routed_by(case, logits, bias=bias, groups=2, top_groups=1)
        out = case.run(capturable)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_within(out, *expected(case, decision))


@each_quant
def test_threads(backend, quant):
    first = case_for(backend, quant=quant)
    accepted(first, backend)
    cases = [case_for(backend, tokens, quant=quant).but(weights=first.weights) for tokens in (1, 3, 40, 200)]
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
    case = case_for(backend, quant=quant)
    assert same_bits(check(case, backend), case.to("cuda:1").run(backend).to("cuda:0"))
    assert torch.cuda.current_device() == 0
