"""Trains tiny models. As a program, it holds DDP and FSDP2 on two gloo ranks against one process."""

import copy
import sys

import peft
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from moe_dispatch.transformers import quantize_experts
from moe_dispatch.transformers.packed import packed_modules
from tests.support.models import tiny_model

EXPERTS = ["experts.gate_up_proj", "experts.up_proj", "experts.down_proj"]
TOKENS = torch.randint(3, 96, (3, 4, 6), generator=torch.Generator().manual_seed(0))  # [steps, batch, length]


def trainable_model(family, quant=None, implementation="moe_dispatch", **changes):
    """Packed experts get an adapter. For "eager" they are then decoded."""
    torch.manual_seed(0)
    model = tiny_model(family, **changes).train()
    if implementation != "eager":  # Otherwise Llama-4 stays as transformers made it.
        model.set_experts_implementation(implementation)
    if not quant:
        return model
    quantize_experts(model, quant, group_size=16 if quant == "w4a16" else None)
    config = peft.LoraConfig(r=4, target_modules=["o_proj"], target_parameters=EXPERTS, init_lora_weights=False)
    return peft.get_peft_model(model.dequantize() if implementation == "eager" else model, config)


def learned(model):
    found = {name: tensor.detach() for name, tensor in model.named_parameters() if tensor.requires_grad}
    return {name: x.full_tensor() if isinstance(x, DTensor) else x.clone() for name, x in found.items()}


def train(model, call=None, rows=slice(None), optimizer=torch.optim.SGD, **options):
    """Returns how far a few steps move each parameter. `call` stands for the model in the forward pass."""
    before = learned(model)
    optimizer = optimizer([x for x in model.parameters() if x.requires_grad], **{"lr": 0.5} | options)
    for tokens in TOKENS[:, rows].to(model.device):
        (model if call is None else call)(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: tensor - before[name] for name, tensor in learned(model).items()}


def assert_same_steps(got, wanted, tolerance=2.0**-10):
    """Sums in another order, and the rounding of parameters up to 1 in size, which is 2**-24 at each step."""
    assert got.keys() == wanted.keys() and all(wanted[name].any() for name in wanted if ".experts." in name)
    for name, step in wanted.items():
        assert (got[name] - step).abs().max() <= tolerance * step.abs().max() + 2.0**-21, name


def with_ddp(model):
    return torch.nn.parallel.DistributedDataParallel(model)


def with_fsdp2(model, keep_packed_whole=False):
    packed = {x for experts in packed_modules(model).values() for x in experts.parameters()}
    options = {"mesh": init_device_mesh("cpu", (2,)), "ignored_params": packed if keep_packed_whole else None}
    for layer in model.get_decoder().layers:
        fully_shard(layer, **options)
    return fully_shard(model, **options)


def compare(rank, store):
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    for quant in (None, "w4a16", "mxfp4"):
        start = trainable_model("gpt_oss", quant, intermediate_size=64)
        wanted = train(copy.deepcopy(start))
        is_whole = quant == "mxfp4" or torch.__version__ < "2.13"
        for name, wrap in {"DDP": with_ddp, "FSDP2": lambda model, whole=is_whole: with_fsdp2(model, whole)}.items():
            model = copy.deepcopy(start)
            assert_same_steps(train(model, wrap(model), slice(2 * rank, 2 * rank + 2)), wanted)
            if rank == 0:
                print(name, quant, "matches", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(compare, [sys.argv[1]], 2, start_method="fork")
