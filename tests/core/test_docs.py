import re
import runpy
import subprocess
import sys


def test_the_example_runs(pytestconfig):
    (example,) = re.findall(r"```python\n(.*?)```", (pytestconfig.rootpath / "README.md").read_text(), re.DOTALL)
    check = "assert out.shape == hidden.shape and out.isfinite().all() and out.any()"
    result = subprocess.run([sys.executable, "-c", example + check], capture_output=True, text=True)
    assert re.search("backend: (triton|cutlass_fp8)", result.stdout) and result.returncode == 0, result.stderr


def test_the_table_of_formats_is_what_the_backends_declare(pytestconfig):
    table = runpy.run_path(str(pytestconfig.rootpath / "tools" / "format_table.py"))["table"]()
    assert f"\n\n{table}\n\n" in (pytestconfig.rootpath / "docs" / "formats.md").read_text("utf-8")
