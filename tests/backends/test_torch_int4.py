"""`torch_int4` takes prepared weights on a CPU, and gives them back unchanged."""

import os
import subprocess
import sys

import pytest
import torch

from moe_dispatch import ExpertWeights, explain, route
from moe_dispatch.testing import compare


def packed(group_size=32, **options):
    w13, w2, bias13 = (torch.randn(4, *shape, device="cpu").bfloat16() for shape in ((512, 512), (512, 256), (512,)))
    return ExpertWeights(w13 / 16, w2, bias13=bias13, **options).quantize("w4a16", group_size=group_size)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("group_size", [32, 64, 128, 256])
def test_prepared_weights_run_on_it_and_are_restored(group_size, interleaved):
    plain = packed(group_size, interleaved=interleaved)
    weights = plain.prepare()
    assert [explain(each, tokens=1, k=2).backend for each in (plain, weights)] == ["torch", "torch_int4"]
    assert weights.nbytes == plain.nbytes
    assert all(map(torch.equal, weights.dequantize().matrices(), plain.dequantize().matrices()))
    hidden, topk = torch.randn(9, 512, device="cpu"), route(torch.randn(9, 4, device="cpu"), 2)
    for dtype, backend in ((torch.bfloat16, "torch_int4"), (torch.float32, "torch")):
        comparison = compare(hidden.to(dtype), weights, topk)
        assert comparison.matches and comparison.backend == backend


def test_the_layout_without_vector_instructions_is_restored_too():
    code = f"from {__name__} import *; test_prepared_weights_run_on_it_and_are_restored(64, False)"
    assert (
        subprocess.run([sys.executable, "-c", code], env=os.environ | {"ATEN_CPU_CAPABILITY": "default"}).returncode
        == 0
    )
