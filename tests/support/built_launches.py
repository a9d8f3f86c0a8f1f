"""`python -m tests.support.built_launches` lists what calls still compile or load once their layer is built.

It is a program because a process that has Triton's interpreter on compiles nothing.
"""

import json
import sys
from dataclasses import replace
from itertools import product

import torch
import triton

from moe_dispatch import ExpertWeights, explain
from moe_dispatch.ops.launch import sample_call
from moe_dispatch_backends.triton.layer import TritonLayer
from tests.support import absent_gpu


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def layers():
    """All but the last have a shipped table."""
    w13, w2, expert_map = empty(128, 1536, 2048), empty(128, 2048, 768), empty(1024, dtype=torch.int64)
    yield ExpertWeights(w13, w2).quantize("fp8")
    yield ExpertWeights(w13, w2, expert_map=expert_map).quantize("nvfp4")
    yield ExpertWeights(w13, w2, shared=1, weight_on_input=True)
    yield ExpertWeights(w13[:40], w2[:40], expert_map=expert_map.int()).quantize("w4a16")


if __name__ == "__main__":
    driver, results, seen, runtime = absent_gpu.install(), [], [], triton.knobs.runtime
    runtime.jit_cache_hook = lambda **found: seen.append(f"compiled {found['fn'].name}")
    runtime.kernel_load_start_hook = lambda module, function, name, *_: seen.append(f"loaded {name}")
    for weights in layers():
        layer, problem = TritonLayer(weights), explain(weights, tokens=1, k=1, device="H100").problem
        layer.build(problem)
        built = len(seen)
        for tokens, k in product((*range(1, 40), 100, 300, 777, 3000, 9000, 200_001), (1, 3, 8, 16)):
            call = sample_call(replace(problem, tokens=tokens, k=k))
            layer.run(replace(call, expert_map=weights.expert_map, weight_on_input=weights.weight_on_input))
        results.append((built, seen[built:]))
        seen.clear()
    json.dump(results, sys.stdout)
