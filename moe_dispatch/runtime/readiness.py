"""Takes the chosen backend to where it can launch: compiled, its weights prepared and, if on trial, checked."""

import weakref
from dataclasses import replace
from typing import Any

import torch

from ..api.weights import ExpertWeights
from ..backend.capabilities import Backend
from ..backend.derived import wait_for_derived
from ..backend.problem import Call, Problem
from ..base.errors import BuildError, UnsupportedError
from . import registry
from .memo import Memo
from .selection import Request, choose, reconsider, rule_out

# Rows per expert on both sides of the usual changes of tile.
TRIAL_BATCHES = (3, 48, 200)
TRIAL_EXPERTS = 3
# Half a step of the activations. Some intermediates may round the other way; a misread scale or row moves far more.
TRIAL_TOLERANCE, TRIAL_TOLERANCE_IN_4_BITS = 2.0**-4, 2.0**-2

_passed: "weakref.WeakKeyDictionary[torch.UntypedStorage, set[Backend]]" = weakref.WeakKeyDictionary()


def make_ready(weights: ExpertWeights, memo: Memo, problem: Problem, request: Request) -> tuple[Backend, Any]:
    """A backend and its prepared weights. Unless it was named, one that fails here gives way to the next."""
    target = problem.target
    while True:
        backend = choose(problem, request)
        try:
            if not backend.is_compiled(target):
                _refuse_during_capture(problem, f"{backend.name} would have to be built")
                backend.compile(target)
                reconsider()
            prepared = _prepared(weights, memo, backend, problem)
        except BuildError as error:
            if request.names:
                raise
            headline, _, log = str(error).partition("\n")
            rule_out(backend, target, f"failed to build ({headline})", log)
            continue
        if request.names or target.architecture not in backend.capabilities.on_trial:
            return backend, prepared
        passed = _passed.setdefault(weights.tensors()[-1].untyped_storage(), set())
        if backend not in passed:
            _refuse_during_capture(problem, f"{backend.name} would have to be checked against the reference")
            if fault := _try_out(backend, prepared, weights, memo, problem):
                rule_out(backend, target, f"failed its check against the reference on {target.architecture}: {fault}")
                continue
            passed.add(backend)
        return backend, prepared


def _prepared(weights: ExpertWeights, memo: Memo, backend: Backend, problem: Problem) -> Any:
    key = (backend.name, problem.format)
    if key not in memo.prepared:
        memo.prepared[key] = weights._prepared_for(backend, problem.format)
    return memo.prepared[key]


def _refuse_during_capture(problem: Problem, what: str) -> None:
    if "graph_capture" in problem.features:
        raise UnsupportedError(
            f"{what} during CUDA graph capture; warm up with the same call first, or call .prepare()"
        )


@torch.no_grad()
def _try_out(backend: Backend, prepared: Any, weights: ExpertWeights, memo: Memo, problem: Problem) -> str | None:
    """What is wrong with the backend's results on these weights, if anything. Synchronizes."""
    reference = registry.installed().backends["torch"]
    for tokens in TRIAL_BATCHES:
        call = _trial_call(problem, tokens, weights)
        rounding = backend.activation_format(call.problem)
        tolerance = TRIAL_TOLERANCE_IN_4_BITS if rounding and rounding.element == "e2m1" else TRIAL_TOLERANCE
        as_rounded = replace(call.problem, activation_format=rounding)
        wanted = replace(call, problem=as_rounded, out=torch.empty_like(call.out))
        for_reference = _prepared(weights, memo, reference, problem)
        wait_for_derived(weights.device)
        reference.run(for_reference, wanted)
        try:
            backend.run(prepared, call)
        except UnsupportedError as error:
            return str(error)
        distance, size = ((call.out - wanted.out).float().norm(dim=1), wanted.out.float().norm(dim=1))
        if wrong := int((~(distance <= tolerance * size)).sum()):
            return f"{wrong} of {tokens} rows differ by more than {tolerance:.0%}"
    return None


def _trial_call(problem: Problem, tokens: int, weights: ExpertWeights) -> Call:
    """Every token goes to the same few experts, the last among them. Neighbouring rows and columns differ in size."""
    k, generator = min(problem.experts, TRIAL_EXPERTS), torch.Generator().manual_seed(0)
    with torch.device("cpu"):
        place = torch.arange(tokens)[:, None] + torch.arange(problem.hidden) // 128
        hidden = torch.randn(tokens, problem.hidden, generator=generator) * 0.5 ** (place % 3)
        ids = torch.linspace(0, problem.experts - 1, k).int().repeat(tokens, 1)
        scores = torch.rand(tokens, k, generator=generator, dtype=torch.float32)
    if "static_scales" in problem.features and weights.input_scales and problem.activation_format:
        hidden *= weights.input_scales[0].item() / problem.activation_format.scale_for(hidden.abs().max())
    device = weights.device
    features = problem.features - {"expert_map", "scaling_factor", "weight_on_input", "uncombined"}
    return Call(
        problem=replace(problem, tokens=tokens, k=k, features=features, all_experts=None),
        hidden=hidden.to(device, problem.dtype),
        topk_weights=scores.to(device),
        topk_ids=ids.to(device),
        expert_map=None,
        routed_scaling_factor=1.0,
        weight_on_input=False,
        combine=True,
        out=torch.full(hidden.shape, torch.nan, dtype=problem.dtype, device=device),
    )
