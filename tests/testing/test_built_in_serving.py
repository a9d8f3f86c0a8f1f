"""Tests how the core serves on a GPU, and the built-in backends' scratch."""

import pytest
import torch

from moe_dispatch import UnsupportedError
from moe_dispatch.ops import sizes
from moe_dispatch.testing.cases import make_case, same_bits
from moe_dispatch.testing.suite.checks import check, each_quant
from moe_dispatch.testing.suite.test_serving import capturable, capture  # noqa: F401

pytestmark = pytest.mark.gpu


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_capture_refuses_what_it_cannot_record(all_backends, monkeypatch):
    case = make_case(quant="fp8")
    with pytest.raises(UnsupportedError, match="torch: does not support CUDA graph capture"):
        capture(lambda: case.run("torch"))
    with pytest.raises(UnsupportedError, match="before CUDA graph capture"):
        capture(case.weights.prepare)
    case.run("triton")
    monkeypatch.setenv("MOE_DISPATCH_CHECK", "1")
    with pytest.raises(UnsupportedError, match="MOE_DISPATCH_CHECK"):
        capture(lambda: case.run("triton"))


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
def test_scratch_stops_growing(capturable, quant, monkeypatch):  # noqa: F811
    monkeypatch.setattr(sizes, "SCRATCH_BYTES", 16 << 20)
    case = make_case(100_000, quant=quant)
    out = check(case, capturable)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]  # The allocator may hand out a larger block.
    case.run(capturable, out=out)
    assert 0 < torch.cuda.memory_stats()["requested_bytes.all.peak"] - before <= sizes.SCRATCH_BYTES
