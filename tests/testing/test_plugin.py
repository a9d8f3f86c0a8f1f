"""The example plugin and the shipped suite, as an author meets them: installed by pip, and run from another folder."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from moe_dispatch.backend import Capabilities
from moe_dispatch.runtime import registry
from moe_dispatch.testing.__main__ import main
from moe_dispatch.testing.suite.command import backends_to_test

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "docs" / "examples" / "plugin"
# Each backend of tests/support/odd_plugin.py that is wrong, and a test that must notice.
FAULTS = {
    "WrapsNegativeIds": "test_skipped_slots",
    "NarrowsIds": "test_skipped_slots",
    "CountsARepeatOnce": "test_repeated_ids",
    "MasksByMultiplying": "test_nan_stays_in_its_row",
    "ExpectsZeros": "test_dirty_scratch",
    "DropsRowsPast128": "test_expert_boundaries",
    "RoundsFp32ToFp16": "test_dtypes",
    "ChangesItsInput": "test_callers_tensors_are_untouched",
    "ScalesSharedExperts": "test_all_options_at_once",
    "KeepsACopy": "test_writes_that_torch_does_not_count",
    "IsBiased": "test_repeatability",
    "QuantizesUnasked": "test_activations_are_no_coarser",
}

pytestmark = pytest.mark.xdist_group("plugin")  # so that it is installed once


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    """The folder that holds the example, and the one that holds the odd plugin."""
    example, odd, scratch = (tmp_path_factory.mktemp(name) for name in ("example", "odd", "source"))
    source = shutil.copytree(EXAMPLE, scratch / "plugin")  # pip builds in place
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline, "--target", example, source], check=True)
    shutil.copy(ROOT / "tests" / "support" / "odd_plugin.py", odd)
    (metadata := odd / "odd-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: odd\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[moe_dispatch]\nodd = odd_plugin\n")
    return example, odd


@pytest.fixture
def python(sites, tmp_path):
    def run(*arguments, odd=False, exits=0):
        path = [*map(str, sites[: 1 + odd]), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(path), "CUDA_VISIBLE_DEVICES": "", "COLUMNS": "200"}
        done = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == exits, done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def suite(python):
    return lambda *arguments, **how: python("-m", "moe_dispatch.testing", *arguments, **how)


def tally(done):
    """Backend to (passed, failed, skipped)."""
    lines = re.findall(r"= (\w+) on cpu: (\d+) passed, (\d+) failed, (\d+) skipped =", done.stdout)
    return {name: tuple(map(int, counts)) for name, *counts in lines}


def test_the_example_is_short_and_is_what_the_manual_shows():
    source = (EXAMPLE / "moe_dispatch_sorted.py").read_text()
    assert (source + (EXAMPLE / "pyproject.toml").read_text()).count("\n") < 100
    assert f"```python\n{source}```" in (ROOT / "docs" / "guide" / "backends.md").read_text("utf-8")


def test_the_example_is_listed(python):
    report = json.loads(python("-m", "moe_dispatch", "info", "--json").stdout)
    assert {entry["name"]: entry["here"] for entry in report["backends"]}["sorted"] == "yes"
    assert not report["failed_plugins"]


def test_the_example_is_chosen_and_can_be_forced(python):
    program = """
import moe_dispatch, moe_dispatch_sorted
from moe_dispatch.testing import make_case
calls, project = [], moe_dispatch_sorted.project
moe_dispatch_sorted.project = lambda *given: calls.append(1) or project(*given)
for quant, backend in ((None, None), ("int8", "sorted"), (None, "torch"), ("fp8", None), ("fp8", "sorted")):
    calls.clear()
    try:
        make_case(quant=quant).run(backend)
        print(bool(calls))
    except moe_dispatch.UnsupportedError:
        print("declined")
"""
    assert python("-c", program).stdout.split() == ["True", "True", "False", "False", "declined"]


def test_the_example_is_benchmarked(python):
    layer = ["--experts", "4", "-k", "2", "--hidden", "64", "--intermediate", "32", "--tokens", "4"]
    results = json.loads(python("-m", "moe_dispatch", "bench", *layer, "--json").stdout)["results"]
    assert {result["backend"]: result["automatic"] for result in results if result["us"] > 0} == {
        "sorted": True,
        "torch": False,
    }


def test_the_example_passes_the_suite_whatever_the_folder_holds(suite, tmp_path):
    (tmp_path / "conftest.py").write_text("raise SystemExit")
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option")
    done = suite("--backend", "sorted", "-k", "not (fp8 or fp4 or w4a or w8a16 or w12a16)")  # declined, or as int8
    passed, failed, _ = tally(done)["sorted"]
    assert passed > 140 and not failed
    assert re.search(r"\d+ skipped: does not support combine=False", done.stdout)
    left = {path.name for path in tmp_path.iterdir()} - {".benchmarks"}  # pytest-benchmark's, where that is installed
    assert left == {"conftest.py", "pytest.ini"}


def test_subtly_wrong_backends_fail_and_a_narrow_one_is_tested(suite):
    tests = [f"({name} and {test} and None)" for name, test in FAULTS.items()]
    tests.append("(Narrow- and w4a16 and (skipped_slots or dirty_scratch or callers or awkward_sizes or test_out))")
    done = suite("--backend", ",".join([*FAULTS, "Narrow"]), "-k", " or ".join(tests), "--tb=line", odd=True, exits=1)
    counts = tally(done)
    assert [name for name in FAULTS if not counts[name][1]] == []
    assert all(
        " - AssertionError" in line or " - assert" in line for line in re.findall("^FAILED.*", done.stdout, re.M)
    )
    assert counts["Narrow"] == (20, 0, 2)  # the largest size needs a GPU


def test_a_run_in_which_a_backend_ran_nothing_fails(suite):
    done = suite(
        "--backend", "Declines,sorted", "-k", "test_repeated_ids or (Declines and random_layers)", odd=True, exits=5
    )
    assert "no case ran on Declines" in done.stdout and "no case ran on sorted" not in done.stdout
    assert tally(done)["Declines"][:2] == (0, 0) and "skipped: needs input_scales" in done.stdout


def test_a_backend_that_cannot_be_tested_is_an_error(monkeypatch):
    here = {name: registry.installed().backends[name] for name in ("flashinfer_fp4", "torch")}
    monkeypatch.setattr(here["flashinfer_fp4"], "capabilities", Capabilities(architectures=["sm1"], dtypes=[]))
    monkeypatch.setattr(registry, "installed", lambda: registry.Registry(here))
    assert backends_to_test(None) == backends_to_test("torch,torch") == ["torch"]

    monkeypatch.setattr(registry, "installed", lambda: registry.Registry(here, {"mine": "SystemExit: 1"}))
    for named, message in (
        ("flashinfer_fp4", "flashinfer_fp4 runs on sm1, not on"),
        ("mine", "--backend must name installed backends .* the plugin mine failed to load"),
        (None, "the plugin mine failed to load: SystemExit: 1. Pass --backend"),
    ):
        with pytest.raises(pytest.UsageError, match=message):
            backends_to_test(named)


def test_without_pytest_the_suite_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "hypothesis", None)
    assert main([]) == 4 and "needs hypothesis: pip install 'moe-dispatch[testing]'" in capsys.readouterr().err
