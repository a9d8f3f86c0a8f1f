"""Reads and writes the experts of a checkpoint, packed."""

from .checkpoint import Checkpoint
from .loader import load, read_config
from .writer import quantization_config, quantize_to_save, write_experts

__all__ = ["Checkpoint", "load", "quantization_config", "quantize_to_save", "read_config", "write_experts"]
