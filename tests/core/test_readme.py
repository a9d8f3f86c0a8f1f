import re
import subprocess
import sys


def test_the_example_runs(pytestconfig):
    (example,) = re.findall(r"```python\n(.*?)```", (pytestconfig.rootpath / "README.md").read_text(), re.DOTALL)
    check = "assert out.shape == hidden.shape and out.isfinite().all() and out.any()"
    result = subprocess.run([sys.executable, "-c", example + check], capture_output=True, text=True)
    assert re.search("backend: (triton|cutlass_fp8)", result.stdout) and result.returncode == 0, result.stderr
