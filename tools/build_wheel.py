"""Makes a wheel in dist/ that carries every sm90 library, for hosts without a compiler. It needs no GPU.

.venv/bin/python tools/build_wheel.py
"""

import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from moe_dispatch_backends import cutlass
from moe_dispatch_backends.cutlass import builder

ROOT = Path(__file__).resolve().parents[1]


def main() -> None:
    declared = (library for backend in cutlass.moe_dispatch_backends() for library in backend.libraries)
    libraries = [library for library in declared if library.architecture == "sm90"]
    builder.build_all(libraries)
    with tempfile.TemporaryDirectory() as scratch:
        # The checkout stays free of binaries.
        tree = shutil.copytree(ROOT, Path(scratch, "tree"), ignore=shutil.ignore_patterns(".*", "build", "dist"))
        for built in map(builder.Library.build, libraries):
            (folder := tree / "backends/cutlass" / builder.PREBUILT.name / built.parent.name).mkdir(parents=True)
            shutil.copy(built, folder)
        platform = f"--config-settings=--build-option=--plat-name={sysconfig.get_platform()}"
        subprocess.run(
            [sys.executable, "-m", "pip", "wheel", "--no-deps", platform, "-w", ROOT / "dist", tree], check=True
        )


if __name__ == "__main__":
    main()
