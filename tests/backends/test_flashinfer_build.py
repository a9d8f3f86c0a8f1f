"""Finding and building flashinfer's native modules, with its real build descriptions and no compiler."""

import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from moe_dispatch import BuildError
from moe_dispatch.backend import Target
from moe_dispatch_backends.flashinfer import ARCHITECTURES, FlashinferFp4, native

flashinfer = pytest.importorskip("flashinfer", reason="./dev installs it")
pytestmark = pytest.mark.xdist_group("flashinfer")
BACKEND, SM100 = FlashinferFp4(), Target(architecture="sm100")


@pytest.fixture(autouse=True)
def libraries(monkeypatch, tmp_path):
    """The files that have been built. The cache starts empty, and building a module leaves an empty file."""
    built, jit = [], flashinfer.jit

    def build(spec):
        spec.jit_library_path.parent.mkdir(exist_ok=True)
        spec.jit_library_path.touch()
        built.append(spec.jit_library_path)

    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").touch()
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(native, "_built", set())
    monkeypatch.setattr(jit.env, "FLASHINFER_JIT_DIR", tmp_path)
    monkeypatch.setattr(jit.env, "get_aot_artifacts", lambda name: ())
    monkeypatch.setattr(jit.core.JitSpecNvcc, "build_and_load", build)
    monkeypatch.setattr(jit.core.current_compilation_context, "TARGET_CUDA_ARCHS", {(10, "0a")})
    monkeypatch.setattr(jit.fused_moe, "trtllm_gen_fused_moe_build_inputs", lambda *arguments: ([], [], []))
    monkeypatch.setattr(jit.cpp_ext, "get_cuda_version", lambda: jit.cpp_ext.Version("13.0"))
    return built


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_later_process_finds_the_build_only_if_it_is_whole(libraries, architecture):
    target = Target(architecture=architecture)
    assert not BACKEND.is_compiled(target) and BACKEND.missing_tools(target) is None
    BACKEND.compile(target)
    assert len(libraries) == 3
    native._built.clear()
    for library in libraries:
        library.unlink()
        assert not BACKEND.is_compiled(target)
        library.touch()
    assert BACKEND.is_compiled(target)


def test_prebuilt_modules_need_no_nvcc(libraries, monkeypatch, tmp_path):
    (tmp_path / "bin/nvcc").unlink()
    with pytest.raises(BuildError, match="flashinfer_fp4 needs nvcc"):
        BACKEND.compile(SM100)
    monkeypatch.setattr(flashinfer.jit.env, "get_aot_artifacts", lambda name: (name,))
    BACKEND.compile(SM100)
    assert BACKEND.is_compiled(SM100) and not libraries


def test_a_failed_download_is_a_build_error(monkeypatch):
    def offline(*arguments):
        raise AssertionError("no checksums")

    monkeypatch.setattr(flashinfer.jit.fused_moe, "trtllm_gen_fused_moe_build_inputs", offline)
    with pytest.raises(BuildError, match=r"(?s)could not build its modules for sm100.*no checksums"):
        BACKEND.compile(SM100)
    assert not BACKEND.is_compiled(SM100)


@pytest.mark.parametrize("version", ["0.7.5", "0.8.9"])
def test_another_release_is_declined_even_if_built(monkeypatch, version):
    monkeypatch.setattr(flashinfer.jit.env, "get_aot_artifacts", lambda name: (name,))
    monkeypatch.setattr(flashinfer, "__version__", version)
    assert not BACKEND.is_compiled(SM100) and f"not {version}: pip install" in BACKEND.missing_tools(SM100)


@pytest.mark.parametrize("version", ["0.7.6.post1", "0.7.7", "0.7.8"], ids=["vLLM 0.36", "SGLang 1.0", "newest"])
def test_the_releases_that_the_engines_pin_are_taken(monkeypatch, pytestconfig, version):
    monkeypatch.setattr(flashinfer.jit.env, "get_aot_artifacts", lambda name: (name,))
    monkeypatch.setattr(flashinfer, "__version__", version)
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text("utf-8"))["project"]
    (extra,) = project["optional-dependencies"]["flashinfer"]
    assert BACKEND.is_compiled(SM100) and version in Requirement(extra).specifier


def test_a_package_that_does_not_import_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    with pytest.raises(BuildError, match=r"needs a flashinfer that imports .*moe-dispatch\[flashinfer\]"):
        BACKEND.compile(SM100)
