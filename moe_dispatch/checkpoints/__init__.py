"""Reads one layer of a safetensors checkpoint."""

from .loader import load

__all__ = ["load"]
