"""Repeated calls start their kernels directly."""

import json
import os
import subprocess
import sys


def test_direct_launches_are_those_that_triton_would_make(pytestconfig):
    result = subprocess.run(
        [sys.executable, "-m", "tests.support.direct_launches"],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    same, launches, searches, searches_for_a_profiler = zip(*json.loads(result.stdout), strict=True)
    assert [index for index, agrees in enumerate(same) if not agrees] == []
    assert min(launches) > 0 and not any(searches) and searches_for_a_profiler == launches
