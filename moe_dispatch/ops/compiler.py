"""Tells which cards the installed Triton can compile for. This must not import Triton."""

import functools
import importlib.metadata
import re

from ..backend import Target

# Older releases can't compile for these, and may abort the process when they try.
MIN_TRITON = {"sm107": (3, 8), "sm110": (3, 7)}


@functools.cache
def triton_version() -> tuple[int, ...]:
    try:
        return tuple(map(int, re.findall(r"\d+", importlib.metadata.version("triton"))[:3]))
    except importlib.metadata.PackageNotFoundError:  # `explain` answers without Triton.
        return (0, 0, 0)


def can_compile(target: Target) -> bool:
    return target.architecture not in MIN_TRITON or triton_version() >= MIN_TRITON[target.architecture]


def has_kernels(target: Target, min_capability: int = 80) -> bool:
    """Tells whether the shared steps run as kernels there, and not in torch."""
    return (target.capability or 0) >= min_capability and can_compile(target)
