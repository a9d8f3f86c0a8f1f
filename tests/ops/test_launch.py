"""Repeated calls start their kernels directly, and prepared ones compile nothing."""

import json
import os
import subprocess
import sys


def output_of(program, pytestconfig):
    result = subprocess.run(
        [sys.executable, "-m", f"tests.support.{program}"],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_a_built_layer_compiles_and_loads_nothing(pytestconfig):
    results = output_of("built_launches", pytestconfig)
    assert len(results) == 4 and all(built > 0 and late == [] for built, late in results), results


def test_direct_launches_are_those_that_triton_would_make(pytestconfig):
    same, launches, searches, searches_for_a_profiler = zip(*output_of("direct_launches", pytestconfig), strict=True)
    assert [index for index, agrees in enumerate(same) if not agrees] == []
    assert min(launches) > 0 and not any(searches) and searches_for_a_profiler == launches
