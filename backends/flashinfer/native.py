"""Finds and builds flashinfer's native modules, and states their limits."""

import os
import re
import shutil
from pathlib import Path

from moe_dispatch import BuildError

MAX_EXPERTS, MAX_SLOTS = 2048, 32  # the largest routing kernel's
GET_PACKAGE = "pip install 'moe-dispatch[flashinfer]'"

_built: set[str] = set()  # asked on every call, so a yes is remembered


def is_built(architecture: str) -> bool:
    """Looks at files alone: flashinfer's own way to ask first downloads headers."""
    if architecture not in _built and not _package_fault():
        from flashinfer.jit import env

        layer = "fused_moe_trtllm_sm107" if architecture == "sm107" else "fused_moe_trtllm_sm100"
        names = (layer, f"fp4_quantization_{architecture.removeprefix('sm')}", "mxfp8_quantization_sm100")
        libraries = {name: env.FLASHINFER_JIT_DIR / name / env.jit_library_name(name) for name in names}
        if all(env.get_aot_artifacts(name) or library.exists() for name, library in libraries.items()):
            _built.add(architecture)
    return architecture in _built


def missing_tools() -> str | None:
    if fault := _package_fault():
        return fault
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if not (Path(home, "bin/nvcc").exists() if home else shutil.which("nvcc") or Path("/usr/local/cuda").exists()):
        return "needs nvcc (set CUDA_HOME, or put it on PATH), or flashinfer's prebuilt flashinfer-jit-cache package"
    return None


def build(architecture: str) -> None:
    if is_built(architecture):
        return
    if missing := missing_tools():
        raise BuildError(f"flashinfer_fp4 {missing}")
    from flashinfer.fused_moe import core
    from flashinfer.quantization import fp4_quantization, fp8_quantization

    try:
        core.gen_trtllm_gen_fused_moe_sm100_module(enable_rubin=architecture == "sm107").build_and_load()
        getattr(fp4_quantization, f"gen_fp4_quantization_{architecture}_module")().build_and_load()
        fp8_quantization.gen_mxfp8_quantization_sm100_module().build_and_load()
    except Exception as error:  # downloads, ninja and the loader each raise their own kinds
        raise BuildError(
            f"flashinfer could not build its modules for {architecture}; it needs to download headers, and either "
            f"that GPU or FLASHINFER_CUDA_ARCH_LIST\n{type(error).__name__}: {error}"
        ) from error
    _built.add(architecture)


def _package_fault() -> str | None:
    try:
        import flashinfer
    except Exception as error:
        return f"needs a flashinfer that imports ({type(error).__name__}: {error}): {GET_PACKAGE}"
    # Nothing in flashinfer checks the weights' layout, so a release with another would be silently wrong.
    patch = re.match(r"0\.7\.(\d+)", flashinfer.__version__)
    if not patch or int(patch[1]) < 6:
        return f"needs flashinfer 0.7.6 or a later 0.7, not {flashinfer.__version__}: {GET_PACKAGE}"
    return None
