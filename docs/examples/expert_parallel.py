"""One layer over several processes, in each of the ways that docs/guide/distributed.md describes.

    torchrun --nproc-per-node 2 docs/examples/expert_parallel.py

It uses NCCL if every rank can have a GPU of its own, and otherwise gloo on the CPU.
It exits non-zero unless every result matches that of one process, and so does the layer after some training.
"""

import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import moe_dispatch
from moe_dispatch import ExpertWeights, TopK

EXPERTS, SHARED, K, HIDDEN, INTERMEDIATE = 7, 1, 2, 128, 256
LEARNING_RATE = 0.5
TOLERANCE = 1e-4  # results are near 1 and in fp32, and only the order of the sums differs


def by_all_reduce(hidden: Tensor, shard: ExpertWeights, topk: TopK) -> Tensor:
    """Every rank has all tokens, and gets all results."""
    out = moe_dispatch.run(hidden, shard, topk)
    dist.all_reduce(out)
    return out


def by_reduce_scatter(hidden: Tensor, shard: ExpertWeights, topk: TopK) -> Tensor:
    """Every rank has all tokens, and gets the results of `own_tokens`."""
    ranks, tokens = dist.get_world_size(), len(hidden)
    padded = hidden.new_zeros(ranks, -(-tokens // ranks), hidden.shape[1])  # the collective needs equal parts
    moe_dispatch.run(hidden, shard, topk, out=padded.flatten(0, 1)[:tokens])
    out = torch.empty_like(padded[0])
    dist.reduce_scatter(out, list(padded))
    return out[: len(hidden[own_tokens(tokens)])]


def by_all_to_all(hidden: Tensor, shard: ExpertWeights, topk: TopK, wanted: Tensor) -> Tensor:
    """Each rank has tokens of its own, perhaps none. A token goes once to every rank that has work for it."""
    goes = wanted[:, topk.ids].any(-1)  # [ranks, tokens]
    _, token = goes.nonzero(as_tuple=True)  # in the order of the ranks
    counts = goes.sum(1)
    sent, received = counts.tolist(), exchange(counts, [1] * len(counts), [1] * len(counts)).tolist()

    rows, scores, ids = (exchange(part[token], sent, received) for part in (hidden, *topk))
    results = exchange(moe_dispatch.run(rows, shard, (scores, ids)), received, sent)
    total = torch.zeros_like(hidden, dtype=torch.float32).index_add_(0, token, results.float())
    return total.to(hidden.dtype)


def exchange(rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
    """Every rank must call it, even with nothing to send or receive. Gradients go back the way that the rows came."""
    return Exchange.apply(rows, sent, received)


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        ctx.way_back = received, sent
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent)
        return arrived

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return exchange(gradient, *ctx.way_back), None, None


def wanted_ids(shard: ExpertWeights) -> Tensor:
    """bool [ranks, E]: whether a rank has work for a token with that id. A shared expert has, for every token."""
    mine = (shard.expert_map >= 0) | (shard.shared > 0)
    everyone = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, mine)
    return torch.stack(everyone)


def own_tokens(tokens: int) -> slice:
    each = -(-tokens // dist.get_world_size())
    return slice(each * dist.get_rank(), each * (dist.get_rank() + 1))


def train(
    layer: Callable[..., Tensor], weights: ExpertWeights, device: torch.device, alone: bool = False
) -> tuple[ExpertWeights, Tensor]:
    """Takes a step of SGD on each of a few batches. Returns the experts, and the dense weights that all ranks hold."""
    torch.manual_seed(1)
    held = {name: nn.Parameter(getattr(weights, name).to(device, copy=True)) for name in ("w13", "w2", "bias2")}
    weights = ExpertWeights(**held, shared=weights.shared, expert_map=weights.expert_map)
    dense = nn.Parameter((torch.randn(HIDDEN + EXPERTS, HIDDEN) * HIDDEN**-0.5).to(device))
    for tokens in (37, 1, 16):
        inputs, target = torch.randn(2, tokens, HIDDEN).to(device)[:, slice(None) if alone else own_tokens(tokens)]
        hidden, logits = (inputs @ dense.T).split([HIDDEN, EXPERTS], 1)  # the layer before, and the router
        error = layer(hidden, weights, moe_dispatch.route(logits, K)) - target
        (error.square().sum() / (tokens * HIDDEN)).backward()  # The ranks' losses sum to the batch's.
        if not alone:
            dist.all_reduce(dense.grad)  # An expert's gradient is whole already, since all its tokens came here.
        for parameter in (dense, *held.values()):
            parameter.data -= LEARNING_RATE * parameter.grad
            parameter.grad = None
    return weights, dense


def compare(device: torch.device) -> Iterator[tuple[str, Tensor, Tensor]]:
    """For each batch and way: its name, this rank's result, and that of one process."""
    torch.manual_seed(0)  # every rank makes the same layer and batches
    held, rank, ranks = EXPERTS + SHARED, dist.get_rank(), dist.get_world_size()
    weights = ExpertWeights(
        torch.randn(held, 2 * INTERMEDIATE, HIDDEN) * HIDDEN**-0.5,
        torch.randn(held, HIDDEN, INTERMEDIATE) * INTERMEDIATE**-0.5,
        bias2=torch.randn(held, HIDDEN),
        shared=SHARED,
    )
    shards = {by: weights.shard(rank, ranks, by=by).to(device) for by in ("experts", "intermediate")}
    wanted = wanted_ids(shards["experts"])

    batches = {
        "37 tokens": torch.randn(37, EXPERTS),
        "1 token": torch.randn(1, EXPERTS),  # only rank 0 owns one
        "idle experts": torch.arange(EXPERTS).float().expand(37, -1),  # all choose the last K
    }
    for batch, logits in batches.items():
        hidden, topk = torch.randn(len(logits), HIDDEN), moe_dispatch.route(logits, K)
        whole = moe_dispatch.run(hidden, weights, topk).to(device)
        hidden, topk = hidden.to(device), TopK(*(part.to(device) for part in topk))
        own = own_tokens(len(hidden))
        for by, shard in shards.items():
            yield f"{batch}, by {by}, all-reduce", by_all_reduce(hidden, shard, topk), whole
            yield f"{batch}, by {by}, reduce-scatter", by_reduce_scatter(hidden, shard, topk), whole[own]
        out = by_all_to_all(hidden[own], shards["experts"], TopK(*(part[own] for part in topk)), wanted)
        yield f"{batch}, by experts, all-to-all", out, whole[own]

    shard, dense = train(partial(by_all_to_all, wanted=wanted), shards["experts"], device)
    layer, whole_dense = train(moe_dispatch.run, weights, device, alone=True)
    yield "trained by all-to-all, dense weights", dense, whole_dense
    parts = (shard, layer.shard(rank, ranks, by="experts"))
    yield "trained by all-to-all, experts", *(torch.cat([x.flatten() for x in part.tensors()]) for part in parts)


def join() -> torch.device:
    """Starts the process group, and gives this rank's device."""
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}  # no torchrun
    if torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", "1")):  # NCCL's ranks can't share a GPU
        dist.init_process_group("gloo", **alone)
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device, **alone)
    return device


def main() -> int:
    device = join()
    lines, failed = [f"{dist.get_backend()} on {device.type}, world size {dist.get_world_size()}"], False
    for name, got, whole in compare(device):
        matches = got.shape == whole.shape and torch.allclose(got, whole, rtol=0, atol=TOLERANCE)
        differing = torch.tensor([int(not matches)], device=device)
        dist.all_reduce(differing)
        lines.append(f"{name:<48}{'DIFFERS from one process' if differing else 'matches'}")
        failed |= bool(differing)
    if dist.get_rank() == 0:
        print(*lines, sep="\n", flush=True)
    dist.barrier()  # torchrun stops all ranks when one fails, so let rank 0 print first
    dist.destroy_process_group()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
