"""Runs the suite as `python -m moe_dispatch.testing --backend NAME`, and passes further arguments to pytest."""

import importlib.util
import os
import sys
import tempfile
from pathlib import Path


def main(arguments: list[str]) -> int:
    if missing := [name for name in ("pytest", "hypothesis") if not importlib.util.find_spec(name)]:
        print(f"error: the suite needs {' and '.join(missing)}: pip install 'moe-dispatch[testing]'", file=sys.stderr)
        return 4  # This is pytest's code for a wrong call.
    import pytest

    # Neither read the settings of the folder that this is run from, nor leave files in it.
    suite = str(Path(__file__).with_name("suite"))
    apart = ["-c", os.devnull, "--rootdir", suite, "--noconftest", "-p", "no:cacheprovider"]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HYPOTHESIS_STORAGE_DIRECTORY"] = scratch
        return pytest.main([suite, *apart, "-p", "moe_dispatch.testing.suite.command", "-q", "--tb=short", *arguments])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
