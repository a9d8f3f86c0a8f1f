"""Ranks on gloo, and on NCCL where there is a GPU, over the loopback interface."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.models import experts_of, tiny_model

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "docs" / "examples" / "expert_parallel.py"
CHECKS = 17  # three batches in five ways, and two kinds of trained weights

# It sets what torchrun would, but imports torch only once.
FORKED = """
import os, runpy, sys, torch, moe_dispatch

def work(rank, ranks):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)
    runpy.run_path(sys.argv[2], run_name="__main__")

torch.multiprocessing.start_processes(work, [sys.argv[1]], int(sys.argv[1]), start_method="fork")
"""
EVERY_RANK_ADDS_THE_BIAS = """
from moe_dispatch import ExpertWeights

def shard(weights, rank, ranks, *, by, stock=ExpertWeights.shard):
    result = stock(weights, rank, ranks, by=by)
    if by == "intermediate":
        result.bias2 = weights.bias2
    return result

ExpertWeights.shard = shard
"""


def launch(*arguments, program=(EXAMPLE,), on_gpus=False):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    variables = meeting | {f"PET_{name}": value for name, value in meeting.items()}  # torchrun's own options
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    variables |= {} if on_gpus else {"CUDA_VISIBLE_DEVICES": ""}
    command = ["timeout", "300", sys.executable, *arguments, *program]  # its SIGTERM lets torchrun stop the ranks
    return subprocess.run(command, env=os.environ | variables, cwd=ROOT, capture_output=True, text=True)


def assert_matches(result, ranks, way="gloo on cpu"):
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"{way}, world size {ranks}\n" in result.stdout and result.stdout.count("matches") == CHECKS


def test_two_ranks_under_torchrun():
    assert_matches(launch("-m", "torch.distributed.run", "--nproc-per-node", "2"), 2)


def test_four_ranks():
    assert_matches(launch("-c", FORKED, "4"), 4)


@pytest.mark.gpu
def test_nccl_with_a_rank_on_each_gpu():
    ranks = torch.cuda.device_count()
    result = launch("-m", "torch.distributed.run", "--nproc-per-node", str(ranks), on_gpus=True)
    assert_matches(result, ranks, "nccl on cuda")


def test_a_wrong_sum_fails():
    result = launch("-c", EVERY_RANK_ADDS_THE_BIAS + FORKED, "2")
    _, *lines = result.stdout.splitlines()
    assert "terminated with exit code 1" in result.stderr and len(lines) == CHECKS
    assert all(("DIFFERS" in line) == ("by intermediate" in line) for line in lines)


def test_transformers_tensor_and_expert_parallelism(tmp_path):
    pytest.importorskip("accelerate")
    model = tiny_model("qwen3_moe")
    model.save_pretrained(tmp_path)
    experts, _, width = experts_of(model)[0].down_proj.shape
    program = ("-m", "tests.support.parallel_model", tmp_path)
    result = launch("-m", "torch.distributed.run", "--nproc-per-node", "2", program=program)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"{[(experts, width // 2)] * 2}\n{[(experts // 2, width)] * 2}\n" in result.stdout
