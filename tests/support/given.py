"""What the docs' examples take for granted. Each function prepares it, and returns the names that it adds."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import moe_dispatch
from moe_dispatch.backend import Call
from moe_dispatch.testing.cases import make_case, make_topk, normal
from tests.checkpoints import writers
from tests.support.models import tiny_model


def small_layer(request):
    case = make_case(experts=8, hidden=128)
    return {"hidden": case.hidden, "weights": case.weights, "topk": moe_dispatch.TopK(case.scores, case.ids)}


def process_group(request):
    """Of one rank."""
    request.getfixturevalue("monkeypatch").setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    request.addfinalizer(dist.destroy_process_group)
    return {}


def tiny_granite(request):
    """A folder by the real model's name, which is found before the hub is asked."""
    model = tiny_model("granitemoe", hidden_size=1024, intermediate_size=32, num_hidden_layers=4, head_dim=16)
    model.to(torch.bfloat16).save_pretrained("ibm-granite/granite-3.1-1b-a400m-instruct")
    return {}


def backend_call(request):
    """What a backend's `run` has at hand, with experts that give back their rows."""
    case = make_case()
    problem = case.explain("torch").problem
    options = {"expert_map": None, "routed_scaling_factor": 1.0, "weight_on_input": False, "combine": True}
    batch = {"hidden": case.hidden, "topk_weights": case.scores, "topk_ids": case.ids}
    call = Call(problem=problem, **batch, **options, out=torch.empty_like(case.hidden))
    return {"call": call, "problem": problem, "your_experts": lambda data, *_: data.to(case.hidden.dtype)}


def blackwell_stand_ins(request):
    """An nvfp4 checkpoint, and the CPU as an sm100."""
    tests = pytest.importorskip("tests.backends.test_flashinfer")
    monkeypatch = request.getfixturevalue("monkeypatch")
    tests.as_blackwell(monkeypatch, request.getfixturevalue("install"))
    checkpoint = writers.by_matrix(writers.nvfp4_matrix, {"quant_method": "modelopt", "quant_algo": "NVFP4"})
    for name, tensor in checkpoint.tensors.items():
        if name.endswith(("gate_proj.input_scale", "up_proj.input_scale")):
            tensor.fill_(2.0**-8)  # flashinfer quantizes a token once for all its experts.
    hidden = normal(4, writers.H).bfloat16()
    return {"folder": checkpoint.save(Path("nvfp4")), "hidden": hidden, "topk": make_topk(4, writers.E, 2)}


def idle_stand_ins(request):
    """They stop computing, since the tuner launches batches of up to 8,192 tokens."""
    monkeypatch = request.getfixturevalue("monkeypatch")
    monkeypatch.setattr("tests.support.flashinfer_kernels.compute", lambda given, format: given.output)
    return {}
