"""Checks a backend against the reference. Nothing here needs pytest but the suite."""

from .cases import Case, make_case
from .oracle import Comparison, compare

__all__ = ["Case", "Comparison", "compare", "make_case"]
