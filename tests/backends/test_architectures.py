"""The kernels compile, and fit, on cards that we can't run on."""

import json
import os
import subprocess
import sys

import pytest

from moe_dispatch.backend import Target
from moe_dispatch.quant.schemes import SCHEMES
from moe_dispatch.runtime.selection import obstacles
from moe_dispatch_backends import triton as backend
from moe_dispatch_backends.triton.hardware import SHARED_MEMORY

KERNELS = """sort_and_quantize grouped_gate_up grouped_down combine gemv_gate_up gemv_down route
problem_sizes permute_rows transpose_scales list_experts convert"""
MAX_STACK_BYTES = 32  # A few indices may wait on the stack until the main loop is over.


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


@pytest.mark.parametrize(("architecture", "old", "new"), [("sm107", 7, 8), ("sm110", 6, 7)])
def test_a_triton_that_cannot_compile_for_the_card_is_declined(architecture, old, new, monkeypatch):
    for minor, reasons in ((old, [f"needs Triton 3.{new} or later on {architecture}"]), (new, [])):
        monkeypatch.setattr(backend, "triton_version", lambda minor=minor: (3, minor, 0))
        assert obstacles(backend.TritonBackend(), Target(architecture=architecture)) == reasons


@pytest.mark.parametrize("architecture", ["sm80", "sm89", "sm90"])
def test_the_formula_does_not_spill(architecture, pytestconfig):
    stacks = compiled(pytestconfig, architecture, "formula")
    assert {name.split()[0] for name in stacks} == {"None", *SCHEMES}
    assert {name: size for name, size in stacks.items() if size > MAX_STACK_BYTES} == {}


@pytest.mark.parametrize("architecture", ["sm80", "sm89", "sm90", "sm100", "sm120"])
def test_compiles_and_fits(architecture, pytestconfig):
    kernels = compiled(pytestconfig, architecture)
    assert {kernel["name"] for kernel in kernels} - {"quantize_rows", "quantize_activated"} == set(KERNELS.split())
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_MEMORY[architecture]
    assert [kernel for kernel in kernels if kernel["may_overwrite_operand"]] == []
    without_tensor_cores = [k for k in kernels if k["name"].startswith("grouped") and not k["tensor_cores"]]
    # fp32 must not use TF32. Without an fp8 type, fp32 tokens times fp8 weights is an fp32 product too.
    assert len(without_tensor_cores) == (4 if architecture == "sm80" else 2)
