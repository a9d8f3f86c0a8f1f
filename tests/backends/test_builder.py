"""Building on demand. Most tests use a stand-in for nvcc, which records its calls and can stall or fail."""

import ctypes
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch
import triton

from moe_dispatch import BuildError, explain
from moe_dispatch.testing.cases import make_case
from moe_dispatch_backends import cutlass
from moe_dispatch_backends.cutlass import builder, toolchain
from moe_dispatch_backends.cutlass.builder import Library
from tests.backends.test_architectures import MAX_STACK_BYTES

NVCC = """#!{python}
import os, pathlib, sys, time
here = pathlib.Path(__file__).parent
if sys.argv[1] == "--version":
    sys.exit(print("Cuda compilation tools, release {release}, V0"))
with open(here / "calls", "a") as calls:
    print(*sys.argv[1:], file=calls)
out = pathlib.Path(sys.argv[sys.argv.index("-o") + 1])
out.write_text("half")
while (here / "stall").exists():
    time.sleep(0.02)
if (here / "fail").exists():
    sys.exit("w8a8_sm90.cu(3): error: no such thing")
out.write_text("whole")
"""
CUOBJDUMP = triton.knobs.nvidia.cuobjdump.path
VARIANT = ("w8a8", "sm90", "e4m3_blocks", "bf16")
NAME = "w8a8_sm90-e4m3_blocks-bf16"
BUILD = f"from moe_dispatch_backends.cutlass.builder import Library; print(Library(*{VARIANT}).build())"


def write_nvcc(home, release="13.0"):
    (home / "bin").mkdir(parents=True)
    (home / "bin" / "nvcc").write_text(NVCC.format(python=sys.executable, release=release))
    (home / "bin" / "nvcc").chmod(0o755)
    return home / "bin"


def calls(tools):
    return (tools / "calls").read_text().splitlines() if (tools / "calls").exists() else []


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def library(architecture="sm90", **changes):
    return replace(Library(*VARIANT), architecture=architecture, **changes)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_DISPATCH_CACHE_DIR", str(folder := tmp_path / "the $(cache), é"))
    return folder


@pytest.fixture
def tools(tmp_path, monkeypatch, cache):
    """The folder of a stand-in nvcc, which CUDA_HOME names."""
    if not toolchain.find_headers():
        pytest.skip("needs the nvidia-cutlass package")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda home"))
    return write_nvcc(tmp_path / "cuda home")


def test_a_build_says_so_and_is_done_once(tools, caplog):
    assert not library().is_built()
    with caplog.at_level(logging.WARNING, "moe_dispatch"):
        path = library().build()
        assert library().is_built() and library().build() == path
    assert caplog.messages == [f"building {NAME} with nvcc, which takes about 15 s and is done once"]
    assert path.read_text() == "whole" and len(calls(tools)) == 1
    assert "arch=compute_90a,code=sm_90a" in calls(tools)[0] and "/" not in calls(tools)[0].replace("csrc/", "")


@pytest.mark.parametrize("changed", ["source", "header", "flags", "compiler", "cutlass", "architecture", "dtype"])
def test_what_the_cache_is_keyed_by(tools, changed, tmp_path, monkeypatch):
    sources = shutil.copytree(builder.SOURCES, tmp_path / "csrc")
    monkeypatch.setattr(builder, "SOURCES", sources)
    first = library().build()
    if changed in ("source", "header"):
        file = sources / ("w8a8_sm90.cu" if changed == "source" else "sm90/arguments.cuh")
        file.write_text(f"{file.read_text()}// changed")
    elif changed == "flags":
        monkeypatch.setattr(builder, "FLAGS", (*builder.FLAGS, "-lineinfo"))
    elif changed == "compiler":
        monkeypatch.setenv("CUDA_HOME", str(write_nvcc(tmp_path / "newer", "13.1").parent))
    elif changed == "cutlass":
        (tmp_path / "cutlass").mkdir(), (tmp_path / "cutlass" / "version.h").write_text("#define CUTLASS_PATCH 9")
        monkeypatch.setattr(toolchain, "find_headers", lambda: tmp_path)
    second = library("sm100" if changed == "architecture" else "sm90", dtype="fp16" if changed == "dtype" else "bf16")
    assert not second.is_built() and second.build() != first and first.exists()


def test_a_filled_cache_needs_no_tools(tools, monkeypatch):
    path = library().build()
    monkeypatch.setattr(toolchain, "find_compilers", list)
    monkeypatch.setattr(toolchain, "find_headers", lambda: None)
    assert library().is_built() and library().build() == path
    with pytest.raises(BuildError, match=r"headers and nvcc 12.8 or later: pip install .moe-dispatch\[cutlass\]"):
        library("sm100").build()


def test_a_wheel_may_carry_the_builds(tools, cache, tmp_path, monkeypatch):
    name = library().build().relative_to(cache)
    monkeypatch.setattr(builder, "PREBUILT", cache.rename(tmp_path / "prebuilt"))
    monkeypatch.setenv("CUDA_HOME", str(write_nvcc(tmp_path / "newer", "13.1").parent))
    assert library().build() == builder.PREBUILT / name and not library(dtype="fp16").is_built()


def test_a_call_builds_only_its_own_format(tools):
    weights = make_case(dtype=torch.float16).weights.quantize("w8a16")
    problem = explain(weights, tokens=1, k=1, device="sm90").problem
    backend = cutlass.CutlassW8a16()
    backend.libraries = [replace(library, _path=None) for library in backend.libraries]
    backend.variant_for(problem).compile(problem.target)
    assert len(calls(tools)) == 1 and "-DMOE_FORMAT=int8_rows -DMOE_DTYPE=fp16" in calls(tools)[0]
    assert backend.variant_for(problem).is_compiled(problem.target) and not backend.is_compiled(problem.target)


def test_where_nvcc_comes_from(tools, tmp_path, monkeypatch):
    on_path, from_pip = write_nvcc(tmp_path / "path"), write_nvcc(tmp_path / "site/nvidia/cu13")
    (record := tmp_path / "site/nvidia_cuda_nvcc-13.0.dist-info").mkdir()
    (record / "RECORD").write_text("nvidia/cu13/bin/nvcc,,\n")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("PATH", str(on_path))
    assert toolchain.find_compilers()[:3] == [folder / "nvcc" for folder in (tools, on_path, from_pip)]


def test_an_old_compiler_gives_way_to_a_newer_one_or_is_named(tools, tmp_path, monkeypatch):
    compilers = [write_nvcc(tmp_path / "old", "12.6") / "nvcc", tools / "nvcc"]
    monkeypatch.setattr(toolchain, "find_compilers", lambda: compilers)
    assert [toolchain.find(architecture).nvcc for architecture in ("sm90", "sm100")] == compilers
    compilers.pop()
    assert f"needs nvcc 12.8 or later ({compilers[0]} is 12.6)" in toolchain.find("sm100")


def test_a_failed_build_raises_with_the_log_and_keeps_nothing(tools):
    (tools / "fail").touch()
    with pytest.raises(BuildError, match=rf"exited with 1 while building {NAME}\n.*error: no such thing"):
        library().build()
    assert not library().is_built()


@pytest.mark.parametrize("is_there", [False, True])
def test_a_failed_build_names_a_missing_host_compiler(tools, is_there, monkeypatch):
    (tools / "fail").touch(), (tools / "g++").touch(0o755 if is_there else 0o644)
    monkeypatch.setenv("PATH", str(tools))
    with pytest.raises(BuildError) as raised:
        library().build()
    assert ("needs g++" in str(raised.value).splitlines()[0]) != is_there


def test_a_cache_that_cannot_be_written_is_named(tools, cache):
    cache.write_text("a file")
    with pytest.raises(BuildError, match="MOE_DISPATCH_CACHE_DIR can move"):
        library().build()


def test_a_damaged_library_is_named(tools):
    with pytest.raises(BuildError, match=r"\.so does not load; delete it"):
        library().load()


def test_processes_that_start_together_build_once(tools):
    (tools / "stall").touch()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, "-c", BUILD], **pipes) for _ in range(3)]
    assert all(f"building {NAME}" in process.stderr.readline() for process in processes)
    (tools / "stall").unlink()
    assert {process.communicate()[0].strip() for process in processes} == {str(library().build())}
    assert len(calls(tools)) == 1


def test_a_killed_build_leaves_nothing_that_loads(tools, cache, tmp_path):
    (tools / "stall").touch()
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    process = subprocess.Popen([sys.executable, "-c", BUILD], start_new_session=True, env=environment)
    wait_for(lambda: calls(tools))
    os.killpg(process.pid, signal.SIGKILL), process.wait()
    assert not library().is_built() and not list(cache.rglob("*.so"))
    (tools / "stall").unlink()
    assert library().build().read_text() == "whole"


needs_tools = pytest.mark.skipif(isinstance(toolchain.find("sm100"), str), reason="needs nvcc and CUTLASS's headers")
LIBRARIES = [replace(of, _path=None) for backend in cutlass.moe_dispatch_backends() for of in backend.libraries]


def check_built(library, exports):
    native = ctypes.CDLL(str(library.build()))
    assert [export for export in exports if hasattr(native, export)] == exports
    usage = subprocess.check_output([CUOBJDUMP, "-res-usage", library.build()], text=True)
    assert max(map(int, re.findall(r"STACK:(\d+)", usage))) <= MAX_STACK_BYTES, f"{library} spills:\n{usage}"
    return usage


def test_every_source_is_built():
    assert {file.name for file in builder.SOURCES.glob("*.cu")} == {library._file() for library in LIBRARIES}


@needs_tools
def test_the_command_compiles_for_blackwell_without_a_gpu(cache, pytestconfig):
    if not pytestconfig.getoption("--every-format"):
        pytest.skip("takes nvcc 150 s; pass --every-format")
    command = [sys.executable, "-m", "moe_dispatch", "build", "--arch", "sm100", "--backend", "cutlass_fp8"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 0 and "cutlass_fp8" in done.stdout, done.stderr
    assert library("sm100").is_built() and f"building {library('sm100')} with nvcc" in done.stderr
    check_built(library("sm100"), ["check", "gate_up", "down"])


@needs_tools
@pytest.mark.parametrize("declared", [of for of in LIBRARIES if of.architecture == "sm90"], ids=str)
def test_each_format_compiles_for_hopper_without_a_spill(declared, cache, caplog, pytestconfig):
    in_fp16 = declared.format in ("int4", "int8_groups", "e4m3_rows")
    if (declared.dtype == "fp16") != in_fp16 and not pytestconfig.getoption("--every-format"):
        pytest.skip("each format takes one dtype, unless --every-format is given")
    usage = check_built(declared, ["check", "scratch_bytes", "run"])
    assert "will be slow" not in caplog.text
    # nvcc compiles the host's code apart, where a template argument can come out as another type.
    symbols = subprocess.check_output(["nm", declared.build()], text=True)
    launched = re.findall(r" t _ZN3moeL?(\d+(?:gemv_down|gemv_gate_up|grouped_gemm)I\w+)", symbols)
    assert launched and set(launched) <= set(re.findall(r"Function _ZN3moe(\w+):", usage))
