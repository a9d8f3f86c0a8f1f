"""Differentiates the reference, by running it again under autograd."""

import copy
from dataclasses import replace

import torch
from torch import Tensor

from ..backend import Backward
from ..layer.experts import Experts
from ..layer.lora import Factors
from .reference import Rounding, run_layer


def differentiate(weights: Experts, backward: Backward, rounding: Rounding) -> dict[str, Tensor]:
    """Returns the gradients that are wanted, by name."""
    call, (experts, hidden, intermediate) = backward.call, weights.w2.shape
    zero = call.hidden.new_zeros(())
    given = {"hidden": call.hidden, "topk_weights": call.topk_weights, **call.lora._asdict()}
    given |= {"bias13": weights.bias13, "bias2": weights.bias2}
    # The matrices may be packed, so their gradients go to stand-ins.
    given |= {"w13": zero.expand(experts, weights.w13_rows(), hidden), "w2": zero.expand(experts, hidden, intermediate)}
    leaves = {name: x.detach().requires_grad_(name in backward.wanted) for name, x in given.items() if x is not None}

    weights = copy.copy(weights)
    weights.bias13, weights.bias2 = leaves.get("bias13"), leaves.get("bias2")
    lora = Factors._make(map(leaves.get, Factors._fields))
    call = replace(call, hidden=leaves["hidden"], topk_weights=leaves["topk_weights"], lora=lora)
    wanted = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    # Inside a custom op, torch has switched autograd off below grad mode.
    autograd_on = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)
    with autograd_on, torch.enable_grad():
        result = run_layer(weights, call, rounding, learner=weights.with_matrices([leaves["w13"], leaves["w2"]]))
        if not result.requires_grad:  # No slot has an expert here.
            return {name: leaf.new_zeros(leaf.shape) for name, leaf in wanted.items()}
        return dict(zip(wanted, torch.autograd.grad(result, list(wanted.values()), call.out.float()), strict=True))
