"""Runs an experts module, in place of its own forward."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..api.pickles import ignore as _refresh  # noqa: F401  Models that release 0.1 pickled name it.
from ..api.run import run
from ..layer.lora import LoRA
from .reading import is_held_apart, read_weights


def experts_forward(
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    lora13: LoRA | None = None,
    lora2: LoRA | None = None,
) -> Tensor:
    weights = read_weights(module)
    if lora13 is not None and is_held_apart(module, weights):
        lora13 = replace(lora13, b=torch.cat([lora13.b[:, ::2], lora13.b[:, 1::2]], 1))
    lora = None if lora13 is None and lora2 is None else (lora13, lora2)
    experts, k, dtype = weights.w2.shape[0], top_k_index.shape[-1], hidden_states.dtype
    # With expert parallelism a rank may hold fewer than k experts. The ids past them are skipped.
    expert_map = torch.arange(k, device=hidden_states.device).clamp(max=experts) if k > experts else None
    if dtype != weights.dtype and not weights.format:  # as under autocast
        hidden_states = hidden_states.to(weights.dtype)

    if module.__dict__.get("has_post_expert_norm"):  # getattr is slow where it is missing
        unweighted = (torch.ones_like(top_k_weights), top_k_index)
        rows = run(hidden_states, weights, unweighted, expert_map=expert_map, combine=False, lora=lora)
        normed = module._apply_post_expert_norm(rows.flatten(0, -2), top_k_index.flatten().clamp(0, experts - 1))
        held = ((top_k_index >= 0) & (top_k_index < experts))[..., None]
        out: Tensor = (normed.view_as(rows).float() * top_k_weights[..., None]).where(held, 0).sum(-2)
    else:
        out = run(hidden_states, weights, (top_k_weights, top_k_index), expert_map=expert_map, lora=lora)
    return out if out.dtype == dtype else out.to(dtype)
