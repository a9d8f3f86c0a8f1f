"""Loading needs at most twice the packed size of what it returns, the mapped pages of the files included."""

import subprocess
import sys

import pytest
import torch

from tests.checkpoints import writers
from tests.checkpoints.writers import BLOCK

# Each measurement has a fork of its own, since a process's peak never falls.
MEASURE = r"""
import os, pathlib, re, sys, torch, moe_dispatch

def status(key):
    return 1024 * int(re.search(key + r":\s+(\d+)", pathlib.Path("/proc/self/status").read_text())[1])

torch.set_num_threads(1)
for folder in sys.argv[1:]:
    for step in (1, 4):
        if os.fork() == 0:
            count = len(moe_dispatch.load(folder, 1, experts=[1]).expert_map)  # this also pages in torch's code
            before = status("VmRSS")
            weights = moe_dispatch.load(folder, 1, experts=range(0, count, step))
            print((status("VmHWM") - before) / weights.nbytes, flush=True)
            os._exit(0)
        assert os.wait()[1] == 0
"""
BYTES = 64 << 20


def repeated(checkpoint):
    """With copies of its first expert, up to BYTES."""
    first = {name: tensor for name, tensor in checkpoint.tensors.items() if ".experts.0." in name}
    count = checkpoint.config["n_routed_experts"] = BYTES // sum(tensor.nbytes for tensor in first.values())
    checkpoint.tensors = {name.replace(".0.", f".{e}."): first[name] for e in range(count) for name in first}
    return checkpoint


def fused_and_transposed():
    shapes = {"gate_up_proj": (32, 512, 1024), "down_proj": (32, 512, 512)}
    tensors = {f"{BLOCK}experts.{name}": torch.ones(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    return writers.Checkpoint({"model_type": "llama4_text", "num_local_experts": 32}, tensors)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory(tmp_path):
    sizes = {"hidden": 512, "intermediate": 512}
    checkpoints = {
        "fp8": repeated(writers.block_fp8(**sizes)),
        "awq": repeated(writers.awq(**sizes)),
        "fused": fused_and_transposed(),
    }
    folders = [str(checkpoint.save(tmp_path / name)) for name, checkpoint in checkpoints.items()]
    printed = subprocess.run([sys.executable, "-c", MEASURE, *folders], check=True, stdout=subprocess.PIPE).stdout
    ratios = [float(line) for line in printed.split()]
    print(ratios)
    assert len(ratios) == 2 * len(folders) and all(0.9 < ratio <= 2 for ratio in ratios)
