"""Runs a Mixture-of-Experts layer with one call, on the fastest backend that fits."""

from . import ops
from .api.module import MoELayer
from .api.pickles import alias_moved_modules
from .api.router import Router
from .api.routing import TopK, route
from .api.run import explain, run
from .api.weights import ExpertWeights
from .base.activations import Activation
from .base.errors import BuildError, InvalidInputError, MoEDispatchError, UnsupportedError
from .checkpoints import load
from .layer.lora import LoRA
from .quant.formats import Format
from .quant.tensor import QuantizedTensor
from .runtime.registry import hookimpl
from .runtime.selection import Decision

__version__ = "0.2.0"

__all__ = [
    "Activation",
    "BuildError",
    "Decision",
    "ExpertWeights",
    "Format",
    "InvalidInputError",
    "LoRA",
    "MoEDispatchError",
    "MoELayer",
    "QuantizedTensor",
    "Router",
    "TopK",
    "UnsupportedError",
    "explain",
    "hookimpl",
    "load",
    "ops",
    "route",
    "run",
]

alias_moved_modules()
