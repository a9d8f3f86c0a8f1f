"""Installs a wheel of this tree, and then its git URL, each in a new venv, and runs the demo from another folder.

    .venv/bin/python tools/check_package.py

Each venv borrows the required dependencies from this Python's, and nothing else. So torch is not installed again, and
a package that is used but not declared is missing.
"""

import subprocess
import sys
import tempfile
import tomllib
import venv
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
FOLDERS = PROJECT["tool"]["setuptools"]["package-dir"]  # The keys are the installed names.
PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", "--no-cache-dir")


def call(*command: str | Path, cwd: Path) -> str:
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def snapshot(scratch: Path) -> tuple[Path, set[str]]:
    """Returns a repository of the tree as it is, less what git ignores, and the files that an install must have."""
    repository = scratch / "repository"
    call("git", "init", "--quiet", repository, cwd=scratch)
    git = ("git", f"--git-dir={repository / '.git'}", "-c", "user.name=check", "-c", "user.email=")
    call(*git, "add", "--all", cwd=ROOT)
    call(*git, "commit", "--quiet", "--no-gpg-sign", "--no-verify", "--message=Snapshot", cwd=ROOT)
    call("git", "reset", "--quiet", "--hard", cwd=repository)
    return repository, {
        f"{package}/{file}"
        for package, folder in FOLDERS.items()
        for file in call("git", "ls-files", "-z", cwd=repository / folder).split("\0")[:-1]
    }


def required(requirements: Iterable[str]) -> list[metadata.Distribution]:
    """Returns the distributions that these requirements need here, directly or not."""
    found, waiting = {}, [(text, "") for text in requirements]
    while waiting:
        text, extra_of_parent = waiting.pop()
        requirement = Requirement(text)
        if requirement.marker is None or requirement.marker.evaluate({"extra": extra_of_parent}):
            distribution = metadata.distribution(requirement.name)
            for extra in ("", *requirement.extras):
                if (distribution.name, extra) not in found:
                    found[distribution.name, extra] = distribution
                    waiting += [(text, extra) for text in distribution.requires or ()]
    return list(found.values())


def new_venv(folder: Path) -> Path:
    """Creates a venv and returns its site-packages, which has links to the required dependencies."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    for distribution in required(PROJECT["project"]["dependencies"]):
        for name in {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}:
            if not (site / name).exists():  # A namespace package has several owners.
                (site / name).symlink_to(str(distribution.locate_file(name)))
    return site


def check(way: str, source: str | Path, wanted: set[str], scratch: Path) -> None:
    folder = scratch / way
    site = new_venv(folder)
    call(*PIP, "--python", folder / "bin" / "python", "install", "--no-deps", "--no-compile", source, cwd=scratch)
    got = {str(file.relative_to(site)) for name in FOLDERS for file in (site / name).rglob("*") if file.is_file()}
    if got != wanted:
        sys.exit(f"{way}: lacks {sorted(wanted - got)} and adds {sorted(got - wanted)}; see pyproject.toml's lists")
    call(folder / "bin" / "moe-dispatch", "demo", cwd=folder)
    print(f"{way}: has all {len(wanted)} files, and runs the demo")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        repository, wanted = snapshot(scratch)
        call(*PIP, "wheel", "--no-deps", repository, cwd=scratch)
        (wheel,) = scratch.glob("*.whl")
        check("wheel", wheel, wanted, scratch)
        check("git", f"git+{repository.as_uri()}", wanted, scratch)


if __name__ == "__main__":
    main()
