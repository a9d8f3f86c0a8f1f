"""Launches the routing kernel."""

import functools

import torch
from torch import Tensor

from moe_dispatch.backend import RoutingRule
from moe_dispatch.ops.launch import Launch, constants, pointers, start_all
from moe_dispatch.ops.sizes import next_power_of_2

from .kernels import route as kernel


def route(logits: Tensor, bias: Tensor | None, rule: RoutingRule) -> tuple[Tensor, Tensor]:
    weights = logits.new_empty((logits.shape[0], rule.k), dtype=torch.float32)
    ids = torch.empty_like(weights, dtype=torch.int32)
    signature = (rule, logits.shape[1], pointers(logits, bias))
    start_all([route_launch(logits, bias, weights, ids, rule)], rule.target, signature)
    return weights, ids


def route_launch(logits: Tensor, bias: Tensor | None, weights: Tensor, ids: Tensor, rule: RoutingRule) -> Launch:
    tokens, experts = logits.shape
    arguments = (logits, bias, weights, ids, rule.routed_scaling_factor, _constants(rule, experts))
    return Launch(kernel.route, (tokens,), arguments, warps=1)  # One warp reduces without barriers.


@functools.lru_cache(maxsize=256)
def _constants(rule: RoutingRule, experts: int) -> kernel.Rule:
    groups = rule.groups or 1
    size = experts // groups
    layout = constants(groups, next_power_of_2(groups), size, next_power_of_2(size), rule.top_groups or 1)
    options = constants(rule.k, rule.scoring, rule.renormalize, rule.softcap)
    return kernel.Rule(*layout, *options)
