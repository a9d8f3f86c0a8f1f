"""The kernels compile, and fit, on cards that we can't run on."""

import json
import os
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch

from moe_dispatch import ops
from moe_dispatch.backend import RoutingRule, Target
from moe_dispatch.ops import compiler, conversion, conversion_kernels, launch
from moe_dispatch.ops.launch import Launch
from moe_dispatch.quant.schemes import SCHEMES
from moe_dispatch.runtime.selection import find_router, obstacles
from moe_dispatch.testing.cases import make_case
from moe_dispatch.testing.suite.checks import check
from moe_dispatch_backends.reference import TorchBackend
from moe_dispatch_backends.triton import TritonBackend
from moe_dispatch_backends.triton.hardware import SHARED_MEMORY
from tests.support import older_builds
from tests.support.backends import OLDER_BUILDS

KERNELS = """sort_and_quantize grouped_gate_up grouped_down combine gemv_gate_up gemv_down route
problem_sizes permute_rows transpose_scales list_experts convert"""
MAX_STACK_BYTES = 32  # A few indices may wait on the stack until the main loop is over.
MAX_EPILOGUE_BYTES = 96  # Going back through the activation, some sums wait there for their turn.


def compiled(pytestconfig, *arguments):
    result = subprocess.run(
        [sys.executable, "-m", "tests.support.compile_ahead", *arguments],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"},  # Line info only takes time.
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize(("architecture", "needed"), [("sm107", 8), ("sm110", 7)])
@pytest.mark.parametrize("too_old", [True, False])
def test_a_triton_that_cannot_compile_for_the_card_is_not_asked_to(architecture, needed, too_old, install, monkeypatch):
    target, case = Target(architecture=architecture), make_case(quant="fp8")
    install(triton := TritonBackend(), TorchBackend())
    monkeypatch.setattr(compiler, "triton_version", lambda: (3, needed - too_old, 0))
    assert obstacles(triton, target) == [f"needs Triton 3.{needed} or later on {architecture}"] * too_old
    assert find_router(RoutingRule(target=target, k=2), 8) is (None if too_old else triton)

    for module in (ops, conversion):
        monkeypatch.setattr(module, "target_of", lambda device: target)
    monkeypatch.setattr(Launch, "start", start := Mock())
    monkeypatch.setattr(conversion_kernels, "convert", convert := Mock())
    ops.align(case.ids, 4), case.run("torch")
    assert start.called == convert.called == (not too_old)


@pytest.mark.parametrize("architecture", ["sm80", "sm89", "sm90"])
def test_the_formula_does_not_spill(architecture, pytestconfig):
    kernels = compiled(pytestconfig, architecture, "formula")
    quants = {name.split()[0] for name in kernels}
    assert quants >= ({"fp8", "fp8_channel", "nvfp4"} if architecture == "sm89" else {"None", *SCHEMES})
    for name, kernel in kernels.items():
        assert kernel["stack"] <= MAX_STACK_BYTES and kernel["shared"] <= SHARED_MEMORY[architecture], name
        assert kernel["tensor_cores"] or kernel["name"].startswith("gemv"), name
        assert not kernel["may_overwrite_operand"], name


@pytest.mark.parametrize("architecture", ["sm80", "sm90", "sm100", "sm120"])
def test_compiles_and_fits(architecture, pytestconfig):
    """sm120 stands for sm89 too, which has the same tensor core instructions and shared memory."""
    kernels = compiled(pytestconfig, architecture)
    assert {kernel["name"] for kernel in kernels} - {"quantize_rows", "quantize_activated"} == set(KERNELS.split())
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_MEMORY[architecture]
    assert [kernel for kernel in kernels if kernel["may_overwrite_operand"]] == []
    without_tensor_cores = [k for k in kernels if k["name"].startswith("grouped") and not k["tensor_cores"]]
    # fp32 must not use TF32. Without an fp8 type, fp32 tokens times fp8 weights is an fp32 product too.
    assert len(without_tensor_cores) == (4 if architecture == "sm80" else 2)


@pytest.mark.parametrize("architecture", ["sm89", "sm90"])
def test_the_backward_pass_compiles_and_fits(architecture, pytestconfig):
    kernels = compiled(pytestconfig, architecture, "training")
    assert {kernel["name"] for kernel in kernels} == {"grouped_back_down", "grouped_back", "grouped_outer"}
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_MEMORY[architecture] and kernel["stack"] <= MAX_EPILOGUE_BYTES, kernel
        assert kernel["tensor_cores"] and not kernel["may_overwrite_operand"], kernel


def test_a_low_rank_term_fits_and_keeps_the_widest_swizzle(pytestconfig):
    """With a narrower one after the main loop's, ptxas 12.8 makes wgmma's descriptors from unset registers."""
    kernels = compiled(pytestconfig, "sm90", "lora")
    assert [kernel["name"] for kernel in kernels] == [*["grouped_down"] * 4, "grouped_back_down", "grouped_back"]
    assert [kernel["last_swizzles"] for kernel in kernels] == [[128, 128]] * len(kernels)
    assert min(min(kernel["wgmma_widths"]) for kernel in kernels) > 8  # Those have another stride, to the same effect.
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_MEMORY["sm90"]


def test_older_builds_are_assembled_for_the_card_at_hand(pytestconfig):
    assert compiled(pytestconfig, "sm90", "older") == {
        name: [{"ptx": name, "cubin": "sm_90", "instructions": ["mma.sync"]}] * 2 for name in ("sm80", "sm89")
    }


@pytest.mark.gpu
@pytest.mark.parametrize("backend", OLDER_BUILDS)
def test_an_older_build_is_what_runs(backend, all_backends, monkeypatch):
    monkeypatch.setattr(older_builds, "STARTED", started := [])
    monkeypatch.setattr(launch, "_is_watched", lambda: True)  # Binaries that are known would start unchecked.
    for tokens in (1, 37):
        check(make_case(tokens, dtype=torch.float16), backend)
    names = "gemv_gate_up gemv_down sort_and_quantize grouped_gate_up grouped_down combine"
    assert started == [(backend.removeprefix("triton-"), name) for name in names.split()]
