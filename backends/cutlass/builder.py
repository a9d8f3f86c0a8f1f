"""Compiles a source file of csrc/ into a shared library, once, and keeps it on disk."""

import ctypes
import functools
import hashlib
import logging
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from moe_dispatch import BuildError

from . import toolchain
from .toolchain import Toolchain

VARIABLE = "MOE_DISPATCH_CACHE_DIR"
SOURCES = Path(__file__).with_name("csrc")
PREBUILT = Path(__file__).with_name("prebuilt")  # a cache inside the package, which `./dev wheel` fills
SECONDS = {"sm90": 15, "sm100": 150}  # that a build takes, roughly
FLAGS = ("-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", "-shared", "-Xcompiler=-fPIC,-fvisibility=hidden")

logger = logging.getLogger("moe_dispatch")
_compilers = ThreadPoolExecutor(os.cpu_count())  # shared, so that all backends together start no more than that


@dataclass(eq=False)
class Library:
    """Stands for the build of csrc/<source>_<architecture>.cu for one format and one dtype.

    In the cache, its folder is named by the sources and flags, and its file by the compiler and headers. So without
    those tools, any file in the folder will do.
    """

    source: str
    architecture: str
    format: str
    dtype: str
    _path: Path | None = None

    def __str__(self) -> str:
        return f"{self.source}_{self.architecture}-{self.format}-{self.dtype}"

    def is_built(self) -> bool:
        self._path = self._path or self._find()
        return self._path is not None

    def build(self) -> Path:
        if self.is_built() and self._path:
            return self._path
        if isinstance(tools := toolchain.find(self.architecture), str):
            raise BuildError(f"building {self} {tools}")
        path = self._path_for(tools)
        seconds = SECONDS[self.architecture]
        logger.warning("building %s with nvcc, which takes about %d s and is done once", self, seconds)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if not path.exists():  # else another process built it while this one waited
                    self._compile(tools, path)
        except OSError as error:
            raise BuildError(f"can't build {self} into {path.parent}, which {VARIABLE} can move: {error}") from error
        self._path = path
        return path

    def load(self) -> ctypes.CDLL:
        """Builds and loads the library, which needs the GPU."""
        return _load(self.build())

    def _flags(self) -> tuple[str, ...]:
        number = self.architecture.removeprefix("sm")
        variant = (f"-DMOE_FORMAT={self.format}", f"-DMOE_DTYPE={self.dtype}")
        return (*FLAGS, *variant, f"-gencode=arch=compute_{number}a,code=sm_{number}a")

    @functools.cached_property
    def _folder_name(self) -> str:
        files = [SOURCES / self._file(), *sorted(SOURCES.rglob("*.cuh"))]
        return f"{self}-{_digest(*self._flags(), *(file.read_text('utf-8') for file in files))}"

    def _file(self) -> str:
        return f"{self.source}_{self.architecture}.cu"

    def _folder(self) -> Path:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "moe_dispatch")
        return Path(os.environ.get(VARIABLE) or default).expanduser().absolute() / self._folder_name

    def _path_for(self, tools: Toolchain) -> Path:
        return self._folder() / f"{_digest(tools.versions)}.so"

    def _find(self) -> Path | None:
        try:
            built = sorted(self._folder().glob("*.so"))
        except OSError:  # unreadable; building would say so
            return None
        if built and isinstance(tools := toolchain.find(self.architecture), Toolchain):
            built = [path for path in built if path == self._path_for(tools)]
        return next(iter([*built, *(PREBUILT / self._folder_name).glob("*.so")]), None)

    def _compile(self, tools: Toolchain, path: Path) -> None:
        with tempfile.TemporaryDirectory(prefix="moe_dispatch-") as work:
            # nvcc hands its paths to a shell, so it gets none of the user's.
            shutil.copytree(SOURCES, Path(work, "csrc"), copy_function=shutil.copyfile)
            Path(work, "cutlass").symlink_to(tools.headers)
            Path(work, "lib").symlink_to(tools.nvcc.parent.parent / "lib")  # pip's nvcc looks only in lib64
            command = [str(tools.nvcc), *self._flags(), "-Icutlass", "-Llib", f"csrc/{self._file()}", "-o", "built.so"]
            done = subprocess.run(
                command, cwd=work, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
            )
            if done.returncode:
                # nvcc can be told of another host compiler, so this is no reason not to try.
                hint = "" if shutil.which("g++") else "; it needs g++, which pip can't install and PATH lacks"
                failure = f"{tools.nvcc} exited with {done.returncode} while building {self}{hint}"
                raise BuildError(f"{failure}\n{done.stdout}")
            if "Performance Loss" in done.stdout:  # ptxas has made each wgmma wait for the last
                logger.warning("%s will be slow as %s builds it:\n%s", self, tools.nvcc, done.stdout)
            # Only a whole file ever has the name that loads.
            os.replace(shutil.copy(Path(work, "built.so"), path.with_suffix(".partial")), path)


def build_all(libraries: Iterable[Library]) -> None:
    list(_compilers.map(Library.build, libraries))


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]


@functools.cache
def _load(path: Path) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(f"{path} does not load; delete it to build it again: {error}") from error
    library.check.restype = ctypes.c_char_p
    if failure := library.check():
        raise BuildError(f"{path} can't run here; build it with an nvcc that the driver supports: {failure.decode()}")
    return library
