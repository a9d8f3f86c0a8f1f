"""Decides which of an engine's layers we run, takes those over, and says so in one line."""

import functools
import logging
import os
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, cast

import torch
from torch import nn

from ..api.run import explain
from ..api.weights import ExpertWeights
from ..base.devices import names_card
from ..base.errors import InvalidInputError, UnsupportedError, check_choice, dtype_name
from ..runtime import registry, selection, winners
from ..runtime.selection import Decision
from . import QUANT_VARIABLE
from .layer import ServedLayer
from .packing import FLOATS, Packing

# The engines' other loaders fill the parameters after the post-load step, or with tensors that are already repacked.
LOAD_FORMATS = "auto hf safetensors fastsafetensors instanttensor runai_streamer pt npcache mistral dummy".split()  # noqa: SIM905
PORTABLE = ("torch", "torch_int4", "triton")  # They run almost any layer, but alone they beat no engine's kernels.


class Takeover:
    """Serves one engine. Its quant method still creates and loads the parameters, and so does all the sharding.

    describe: gives an engine's layer as ours, or raises `UnsupportedError` with the reason to leave it.
    overrides: the members that replace those of a quant method. They find our layer as `self.served`.
    """

    def __init__(self, engine: str, describe: Callable[..., ServedLayer], overrides: type) -> None:
        self.engine, self.describe, self.overrides = engine, describe, overrides
        self.logger = logging.getLogger(f"{engine.lower()}.moe_dispatch")  # An engine shows only its own loggers.
        self._unloaded: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._taken: Counter[str] = Counter()
        self._left: Counter[str] = Counter()

    def offer(self, module: Any, *context: Any) -> ServedLayer | None:
        """Takes a layer that has just been constructed, or else leaves it to work as it would without us.

        The first load decides again, as some models change their layers once those are constructed.
        """
        method, parameters = module.quant_method, set(module._parameters)
        stock, stock_load = method.__class__, method.process_weights_after_loading
        reason = self._take(module, stock, parameters, context)

        def load_and_count(layer: nn.Module) -> None:
            nonlocal reason
            if is_first := layer in self._unloaded:
                reason = reason or self._take(layer, stock, parameters, context)
            if reason:
                stock_load(layer)
            else:
                type(method).process_weights_after_loading(method, layer)
            if is_first:
                self._count(layer, method.served, reason)

        method.process_weights_after_loading = load_and_count
        self._unloaded.add(module)
        return cast(ServedLayer | None, method.served)

    def _take(self, module: Any, stock: type, parameters: set[str], context: tuple[Any, ...]) -> str:
        """Makes the layer wholly ours, or makes it wholly the engine's and returns why."""
        method = module.quant_method
        method.__class__, method.served = stock, None
        if quant := os.environ.get(QUANT_VARIABLE):  # An error stops SGLang here, but not in the entry point.
            check_choice(QUANT_VARIABLE, quant, ("w12a16",))
        try:
            served = self.describe(module, *context)
        except (InvalidInputError, UnsupportedError) as refusal:  # The engine may allow a setting that we don't.
            return str(refusal)
        try:
            added, device = sorted(module._parameters.keys() - parameters), served.device(module)
            refuse(
                {
                    # It is for a step that the model hooks into the engine's kernels, as Ergo does its norm.
                    f"the model has added its own {', '.join(added)}": added,
                    # There, many models run their own kernels on the weights as the engine repacks them.
                    "the GPU is not NVIDIA's": torch.version.hip or device.type not in ("cuda", "cpu"),
                }
            )
            if quant and served.packing == FLOATS and served.dtype == torch.bfloat16:  # fp16 would lose 3 bits.
                served = replace(served, packing=Packing(quant=quant))
            _check_backends(_decisions(served.describe(), served.k, device))
        except UnsupportedError as refusal:
            return str(refusal)
        method.__class__, method.served = _subclass(self.overrides, stock), served
        return ""

    def _count(self, module: nn.Module, served: ServedLayer | None, reason: str) -> None:
        self._unloaded.remove(module)
        if served and (weights := served.weights):
            scheme, decisions = weights.scheme(None), _decisions(weights, served.k, weights.device)
            backends = " and ".join(sorted({str(decision.backend) for decision in decisions}))
            self._taken[f"in {scheme.name if scheme else dtype_name(weights.dtype)} on {backends}"] += 1
        else:
            self._left[f"left to {self.engine}, as {reason}"] += 1
        if not self._unloaded:
            outcomes = self._taken + self._left
            details = "; ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
            level = logging.WARNING if self._left else logging.INFO
            self.logger.log(
                level, "moe_dispatch took %d of %d MoE layers: %s", self._taken.total(), outcomes.total(), details
            )
            self._taken.clear()
            self._left.clear()


def refuse(reasons: Mapping[str, object]) -> None:
    """Leaves a layer to the engine for the first of these reasons that holds."""
    for reason, holds in reasons.items():
        if holds:
            raise UnsupportedError(reason)


@functools.cache
def _subclass(overrides: type, stock: type) -> type:
    """Returns a subclass of the same name, since the engines' weight loaders branch on both the class and its name."""
    members = {name: member for name, member in vars(overrides).items() if not name.startswith("__")}
    return type(stock.__name__, (stock,), members | {"__module__": overrides.__module__})


def _decisions(weights: ExpertWeights, k: int, device: torch.device) -> list[Decision]:
    """Returns decisions that between them name every backend that would run the layer, once built."""
    problem = explain(weights, tokens=1, k=k, device=device).problem
    request = selection.parse_request(None)._replace(may_compile=True)
    return [selection.decide(replace(problem, tokens=tokens), request) for tokens in winners.turning_points(problem)]


def _check_backends(decisions: list[Decision]) -> None:
    """Raises unless kernels that were measured on this kind of card would run the layer, or the user has named some."""
    last, backends = decisions[-1], registry.installed().backends
    problem, target = last.problem, last.problem.target
    if named := selection.parse_request(None).names:
        reasons = "; ".join(f"{name} {last.rejected.get(name)}" for name in named)
        refuse({f"no named backend can run it ({reasons})": last.backend is None})
        return
    measured = [
        name
        for name, backend in backends.items()
        if target.architecture in set(backend.capabilities.architectures or ()) - set(backend.capabilities.untested)
        and name not in PORTABLE
    ]
    if not measured or names_card("H20", target.card or ""):  # That card has a sixth of the H100's tensor cores' rate.
        raise UnsupportedError(f"we have measured no fast kernels on {target}, and {selection.VARIABLE} names none")
    if not any(decision.backend in measured for decision in decisions):
        able = [
            name for name in measured if problem.format in (backends[name].capabilities.formats or [problem.format])
        ]
        reasons = "; ".join(f"{name} {last.rejected[name]}" for name in able)
        raise UnsupportedError(reasons or f"we have no fast kernels for {problem.format}")
