"""Reads one layer of a safetensors checkpoint."""

from .loader import load, read_config

__all__ = ["load", "read_config"]
