"""Finds nvcc and CUTLASS's headers."""

import functools
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

OLDEST_NVCC = {"sm90": (12, 5), "sm100": (12, 8)}
GET_HEADERS = "CUTLASS's headers: pip install 'moe-dispatch[cutlass]'"
GET_NVCC = "set CUDA_HOME, put it on PATH, or pip install 'cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]'"


@dataclass(frozen=True)
class Toolchain:
    nvcc: Path
    headers: Path
    versions: str  # of both, as they report them


def find(architecture: str) -> Toolchain | str:
    """The tools, or what is missing and how to get it."""
    nvcc, headers = find_nvcc(), find_headers()
    banner = _banner(nvcc) if nvcc else ""
    release = re.search(r"release (\d+)\.(\d+)", banner)
    lacking = [] if headers else [GET_HEADERS]
    if not release or (int(release[1]), int(release[2])) < OLDEST_NVCC[architecture]:
        found = f" ({nvcc} is {release[0] if release else 'not answering to --version'})" if nvcc else ""
        lacking.append(f"nvcc {'.'.join(map(str, OLDEST_NVCC[architecture]))} or later{found}: {GET_NVCC}")
    if lacking or not nvcc or not headers:
        return f"needs {'; and '.join(lacking)}"
    return Toolchain(nvcc, headers, banner + (headers / "cutlass" / "version.h").read_text("utf-8"))


def find_nvcc() -> Path | None:
    home = os.environ.get("CUDA_HOME")
    for found in (home and shutil.which("nvcc", path=Path(home, "bin")), shutil.which("nvcc")):
        if found:
            return Path(found).absolute()
    packages = importlib.metadata.distributions(name="nvidia-cuda-nvcc")
    return next((Path(file.locate()) for found in packages for file in found.files or () if file.name == "nvcc"), None)


def find_headers() -> Path | None:
    package = importlib.util.find_spec("cutlass_library")
    folder = Path(package.origin).parent / "source" / "include" if package and package.origin else None
    return folder if folder and folder.is_dir() else None


@functools.cache
def _banner(nvcc: Path) -> str:
    try:
        return subprocess.run([nvcc, "--version"], capture_output=True, text=True, errors="replace", timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
