"""`python -m tests.support.direct_launches` compares repeated calls' launches with those that Triton itself makes.

It is a program because a process that has Triton's interpreter on takes neither way.
"""

import json
import sys
from dataclasses import replace
from itertools import product

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

import moe_dispatch
from moe_dispatch import Activation, ExpertWeights
from moe_dispatch.api import routing
from moe_dispatch.backend import Target
from moe_dispatch.runtime import dispatch
from tests.support import absent_gpu


def tensor(*shape, dtype=torch.bfloat16, offset=0):
    return torch.zeros(offset + torch.Size(shape).numel(), dtype=dtype)[offset:].view(shape)


def layers():
    """Each differs from the first in one thing that a kernel may be compiled for."""
    w13, w2 = tensor(32, 256, 128), tensor(32, 128, 128)
    yield (plain := ExpertWeights(w13, w2))
    yield ExpertWeights(tensor(32, 256, 128, offset=1), w2)
    yield ExpertWeights(w13, tensor(32, 128, 128, offset=1))
    yield ExpertWeights(w13, w2.mT)
    yield ExpertWeights(w13, tensor(32, 128, 136)[..., :128])
    yield ExpertWeights((tensor(32, 128, 128, offset=1), w2), w2)
    yield ExpertWeights((w2, w2), w2)
    yield ExpertWeights(w13[:17], w2[:17])
    yield ExpertWeights(w13, w2, shared=1)
    yield from (ExpertWeights(w13, w2, activation=Activation(limit=limit)) for limit in (6.0, 7.0))
    yield from (ExpertWeights(w13, w2, bias2=tensor(32, 128, dtype=dtype)) for dtype in (torch.half, torch.float))
    yield from map(plain.quantize, ("fp8", "int8", "w8a16", "nvfp4"))
    fp8 = plain.quantize("fp8")
    yield ExpertWeights(fp8.w13, replace(fp8.w2, scales=fp8.w2.scales.half()))


def run(weights, tokens, k=2, hidden=None, scores=None, ids=None, **options):
    hidden = tensor(tokens, 128, **hidden or {})
    topk = tensor(tokens, k, **scores or {}), tensor(tokens, k, **{"dtype": torch.int32} | (ids or {}))
    return lambda: moe_dispatch.run(hidden, weights, topk, backend="triton", **options)


def calls():
    plain, *others = layers()
    for tokens in (1, 48):
        yield from (run(weights, tokens) for weights in (plain, *others))
        yield from (run(plain, tokens, **{name: {"offset": 1}}) for name in ("hidden", "scores", "ids"))
        yield from (run(plain, tokens, **{name: {"dtype": dtype}}) for name, dtype in OTHER_DTYPES.items())
        yield from (run(plain, tokens, k) for k in (1, 16))
        yield from (run(plain, tokens, out=tensor(tokens, 128, offset=offset)) for offset in (0, 1))
        yield from (run(plain, tokens, routed_scaling_factor=factor) for factor in (2, 2.5))
        yield from (run(plain, tokens, weight_on_input=True), run(plain, tokens, combine=False))
        for length, dtype, offset in product((32, 33), (torch.int32, torch.int64), (0, 1)):
            yield run(plain, tokens, expert_map=tensor(length, dtype=dtype, offset=offset))
    yield from (run(plain, tokens) for tokens in (2, 47, 2000))
    for tokens, experts, k, offset in product((1, 3), (16, 24), (1, 2), (0, 1)):
        yield lambda logits=tensor(tokens, experts, offset=offset), k=k: moe_dispatch.route(logits, k)  # noqa: B008


def comparable(value):
    """Scratch moves between calls."""
    if isinstance(value, TensorDescriptor):
        return comparable(value.base), value.block_shape
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.stride(), value.data_ptr() % 16
    return value


def agree(direct, ordinary, again):
    """An address stands for a tensor. It must be that tensor's own, unless a second ordinary call has another."""
    if isinstance(ordinary, tuple | list):
        return len(direct) == len(ordinary) and all(map(agree, direct, ordinary, again))
    if isinstance(ordinary, torch.Tensor) and isinstance(direct, int):
        return direct == ordinary.data_ptr() if ordinary.data_ptr() == again.data_ptr() else direct % 16 == 0
    return comparable(direct) == comparable(ordinary)


def launches_of(call):
    """And how many of them went through Triton's search."""
    driver.launches.clear(), searches.clear()
    call()
    return list(driver.launches), len(searches)


OTHER_DTYPES = {"scores": torch.float32, "ids": torch.int64}

if __name__ == "__main__":
    driver, searches, stock = absent_gpu.install(), [], triton.JITFunction.run
    triton.JITFunction.run = lambda *given, **options: searches.append(1) or stock(*given, **options)
    dispatch.target_of = routing.target_of = lambda device: Target(architecture="sm90")
    results, hooks, watch = [], triton.knobs.runtime.launch_enter_hook, lambda metadata: None
    for driver.device, call in product((0, 1), calls()):
        call()
        driver.stream += 1
        direct, searched = launches_of(call)
        hooks.add(watch)
        ordinary, searched_when_watched = launches_of(call)
        again, _ = launches_of(call)
        hooks.remove(watch)
        results.append((agree(direct, ordinary, again), len(ordinary), searched, searched_when_watched))
    json.dump(results, sys.stdout)
