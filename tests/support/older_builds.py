"""Has Triton write the PTX that an older card would get, and assemble it for the card at hand."""

import functools
import re
from types import SimpleNamespace

from triton.backends.nvidia.compiler import CUDABackend

from moe_dispatch.ops.launch import Launch

ARCHITECTURES = ("sm80", "sm89")
STARTED = []  # the architecture and name of each kernel that was checked and then started


def install():
    """Makes launches that are planned for one of ARCHITECTURES take its build."""
    stock_start, stock_make_ptx = Launch.start, CUDABackend.make_ptx

    def start(launch, target, *, only_compile=False):
        if target.architecture not in ARCHITECTURES:
            return stock_start(launch, target, only_compile=only_compile)
        older = SimpleNamespace(run=functools.partial(launch.kernel.run, arch=target.architecture))
        kernel = stock_start(launch._replace(kernel=older), target, only_compile=only_compile)
        if not only_compile:
            assert architecture_of(kernel) == target.architecture
            STARTED.append((target.architecture, kernel.name))
        return kernel

    def make_ptx(backend, source, metadata, options, capability):
        # The `arch` option ends at LLVM's IR. LLVM would then choose instructions for the card at hand.
        wanted = int(options.arch[2:]) if options.arch in ARCHITECTURES else capability
        return stock_make_ptx(backend, source, metadata, options, wanted)

    Launch.start, CUDABackend.make_ptx = start, make_ptx


def architecture_of(kernel):
    """Returns the PTX's target. ptxas refuses any instruction that the target lacks, such as wgmma or TMA's."""
    return "sm" + re.search(r"^\.target sm_(\d+)", kernel.asm["ptx"], re.MULTILINE)[1]
