"""Launches the routing kernel."""

import functools

import torch
from torch import Tensor

from moe_dispatch.backend import RoutingRule
from moe_dispatch.ops.launch import Launch, constants, pointers, start_all
from moe_dispatch.ops.sizes import next_power_of_2

from .kernels import route as kernel


def route(logits: Tensor, bias: Tensor | None, rule: RoutingRule) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    weights = logits.new_empty((tokens, rule.k), dtype=torch.float32)
    ids = torch.empty_like(weights, dtype=torch.int32)
    arguments = (logits, bias, weights, ids, rule.routed_scaling_factor, _constants(rule, experts))
    launch = Launch(kernel.route, (tokens,), arguments, warps=1)  # One warp reduces without barriers.
    start_all([launch], rule.target, (rule, experts, pointers(logits, bias)))
    return weights, ids


@functools.lru_cache(maxsize=256)
def _constants(rule: RoutingRule, experts: int) -> kernel.Rule:
    groups = rule.groups or 1
    size = experts // groups
    layout = constants(groups, next_power_of_2(groups), size, next_power_of_2(size), rule.top_groups or 1)
    options = constants(rule.k, rule.scoring, rule.renormalize, rule.softcap)
    return kernel.Rule(*layout, *options)
