"""Runs a Mixture-of-Experts layer with one call, on the fastest backend that fits."""

from . import ops
from .activations import Activation
from .checkpoints import load
from .errors import BuildError, InvalidInputError, MoEDispatchError, UnsupportedError
from .formats import Format
from .layer import explain, run
from .module import MoELayer
from .quantized import QuantizedTensor
from .registry import hookimpl
from .router import Router
from .routing import TopK, route
from .selection import Decision
from .weights import ExpertWeights

__all__ = [
    "Activation",
    "BuildError",
    "Decision",
    "ExpertWeights",
    "Format",
    "InvalidInputError",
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
