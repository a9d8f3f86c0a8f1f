"""Tests what needs no engine, and runs inside/ beside each of the real ones."""

import fcntl
import importlib.metadata
import os
import subprocess
import sys
import tomllib
from unittest import mock

import pytest
import torch
from packaging.requirements import Requirement

from moe_dispatch import Activation, InvalidInputError, UnsupportedError, engines
from moe_dispatch.engines import packing, takeover
from moe_dispatch.engines.layer import ServedLayer
from tests.support.pages import ROOT

from . import whole_models

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
ENVIRONMENT = whole_models.bench.ENVIRONMENT  # It keeps the engines on loopback.


@pytest.fixture(params=engines.RELEASES)
def folder(request):
    if not (path := ROOT / ".venv" / "engines" / request.param).exists():
        pytest.skip("./dev test installs the engines")
    return path


def test_beside_the_real_engine(folder, tmp_path, pytestconfig):
    # The engine finds us by these entry points even if the install is older than they are.
    (found := tmp_path / "checkout-0.dist-info").mkdir()
    (found / "METADATA").write_text("Name: checkout\nVersion: 0\n")
    groups = {group: points for group, points in PROJECT["entry-points"].items() if group.startswith(folder.name)}
    (found / "entry_points.txt").write_text(
        "".join(f"[{g}]\nmoe_dispatch = {p['moe_dispatch']}\n" for g, p in groups.items())
    )

    paths = os.pathsep.join(filter(None, [str(folder), str(tmp_path), os.environ.get("PYTHONPATH")]))
    variables = {"MOE_DISPATCH_ENGINE": "1", "MOE_DISPATCH_TEST_ENGINE": folder.name, "PYTHONPATH": paths}
    variables |= {
        "CUDA_VISIBLE_DEVICES": "",
        "VLLM_TARGET_DEVICE": "cpu",
        "OMP_NUM_THREADS": "1",
        "HOME": str(tmp_path),
    }
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", "tests/engines/inside"]
    command += ["--every-format"] * pytestconfig.getoption("--every-format")
    done = subprocess.run(command, cwd=ROOT, env=os.environ | ENVIRONMENT | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]


def test_our_requirements_allow_what_an_engine_pins(folder):
    [engine] = importlib.metadata.distributions(name=folder.name, path=[str(folder)])
    ours = [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["cutlass"]]
    allowed = {requirement.name: requirement.specifier for requirement in map(Requirement, ours)}
    assert all(one.operator == ">=" for name in allowed.keys() - {"nvidia-cutlass"} for one in allowed[name])
    pins = [
        (r.name, one.version)
        for r in map(Requirement, engine.requires)
        for one in r.specifier
        if one.operator in ("==", "<", "<=")
    ]
    shared = [(name, version) for name, version in pins if name in allowed]
    assert "torch" in dict(shared) and all(version in allowed[name] for name, version in shared)


def test_the_entry_points_are_idle_by_default():
    program = "import sys; from moe_dispatch import engines as e; e.plug_into_vllm(); e.plug_into_sglang(); "
    program += "print([name for name in sys.modules if name.startswith(('moe_dispatch.engines.', 'vllm', 'sglang'))])"
    environment = {name: value for name, value in os.environ.items() if name != engines.VARIABLE}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "[]\n"


def test_another_release_and_a_mistyped_variable_are_refused(monkeypatch):
    monkeypatch.setenv(engines.VARIABLE, "1")
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "0.360.0")
    with pytest.raises(UnsupportedError, match=r"interface of vllm 0\.36, not of 0\.360\.0"):
        engines.plug_into_vllm()
    monkeypatch.setenv(engines.VARIABLE, "yes")
    with pytest.raises(InvalidInputError, match=engines.VARIABLE):
        engines.plug_into_sglang()


def choose(card, stored=packing.FLOATS):
    sizes = {"experts": 128, "hidden": 2048, "intermediate": 768, "k": 8}
    layer = ServedLayer(name="", packing=stored, dtype=torch.bfloat16, activation=Activation(), **sizes)
    takeover._check_backends(takeover._decisions(layer.describe(), layer.k, card))


@pytest.mark.parametrize("card", ["H100", "H200"])
@pytest.mark.parametrize(
    "stored",
    [
        packing.FLOATS,
        packing.Packing(quant="w12a16"),
        packing.fp8((128, 128)),
        packing.in_words(4, 32),
        packing.mxfp4(),
    ],
)
def test_hopper_is_taken(card, stored):
    choose(card, stored)


@pytest.mark.parametrize("card", ["A100", "L40S", "H20", "B200", "rocm"])
def test_a_card_that_we_have_not_measured_is_left_unless_a_backend_is_named(card, monkeypatch):
    with pytest.raises(UnsupportedError, match="measured no fast kernels on"):
        choose(card)
    monkeypatch.setenv("MOE_DISPATCH_BACKEND", "triton,torch")
    choose(card)


def test_a_layer_that_only_triton_runs_is_left_and_so_is_one_that_the_named_backend_declines(monkeypatch):
    with pytest.raises(UnsupportedError, match="no fast kernels for e4m3 in 64x64 blocks"):
        choose("H100", packing.fp8((64, 64)))
    monkeypatch.setenv("MOE_DISPATCH_BACKEND", "cutlass_fp8")
    with pytest.raises(UnsupportedError, match="cutlass_fp8 does not support weights of plain floats"):
        choose("H100")


def test_a_whole_model_that_crashes_does_not_pass_on_the_logits_of_an_earlier_run(tmp_path, monkeypatch):
    def load_and_crash(command, stdout, **_):
        stdout.write("moe_dispatch took 1 of 1 MoE layers: 1 in bfloat16 on triton")
        return subprocess.CompletedProcess(command, 1)

    torch.save([torch.ones(1)] * 4, tmp_path / "bf16.vllm.ours.pt")
    monkeypatch.setattr(subprocess, "run", load_and_crash)
    assert whole_models.launch(tmp_path, 60, "bf16", "vllm", "ours") == []


def test_the_benchmarks_limit_does_not_run_while_a_process_waits_for_its_turn(monkeypatch):
    seen = mock.Mock()
    monkeypatch.setattr(fcntl, "flock", seen.flock)
    monkeypatch.setitem(whole_models.bench.take_turn.__globals__, "faulthandler", seen)
    whole_models.bench.take_turn(None, fcntl.LOCK_EX, 60)
    assert [call[0] for call in seen.mock_calls] == [
        "cancel_dump_traceback_later",
        "flock",
        "flock",
        "dump_traceback_later",
    ]
