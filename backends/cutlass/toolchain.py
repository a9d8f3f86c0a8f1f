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
GET_TOOLS = "pip install 'moe-dispatch[cutlass]'"


@dataclass(frozen=True)
class Toolchain:
    nvcc: Path
    headers: Path
    versions: str  # of both, as they report them


def find(architecture: str) -> Toolchain | str:
    """Returns the tools, or what is missing and how to get it."""
    headers, oldest = find_headers(), OLDEST_NVCC[architecture]
    releases = {nvcc: _release(nvcc) for nvcc in find_compilers()}
    nvcc = next((nvcc for nvcc, release in releases.items() if release >= oldest), None)
    if nvcc and headers:
        return Toolchain(nvcc, headers, _banner(nvcc) + (headers / "cutlass" / "version.h").read_text("utf-8"))
    lacking = [] if headers else ["CUTLASS's headers"]
    if not nvcc:
        found = "".join(f" ({path} is {_shown(release) or 'not answering'})" for path, release in releases.items())
        lacking.append(f"nvcc {_shown(oldest)} or later{found}")
    return f"needs {' and '.join(lacking)}: {GET_TOOLS}"


def find_compilers() -> list[Path]:
    """Returns the nvcc of CUDA_HOME, PATH and NVIDIA's pip package, in that order."""
    home, packages = os.environ.get("CUDA_HOME"), importlib.metadata.distributions(name="nvidia-cuda-nvcc")
    found = [home and shutil.which("nvcc", path=Path(home, "bin")), shutil.which("nvcc")]
    found += (str(file.locate()) for package in packages for file in package.files or () if file.name == "nvcc")
    return [Path(path).absolute() for path in found if path]


def find_headers() -> Path | None:
    package = importlib.util.find_spec("cutlass_library")
    folder = Path(package.origin).parent / "source" / "include" if package and package.origin else None
    return folder if folder and folder.is_dir() else None


def _release(nvcc: Path) -> tuple[int, ...]:
    found = re.search(r"release (\d+)\.(\d+)", _banner(nvcc))
    return tuple(map(int, found.groups())) if found else ()


def _shown(release: tuple[int, ...]) -> str:
    return ".".join(map(str, release))


@functools.cache
def _banner(nvcc: Path) -> str:
    try:
        return subprocess.run([nvcc, "--version"], capture_output=True, text=True, errors="replace", timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
