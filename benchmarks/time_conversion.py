"""Times `run(..., quant=)` on float weights beside the same call on quantized ones, and prints CSV.

Each time is the median over replays of a CUDA graph of calls with different routings. The floor is the time to read the
floats of the experts in use, and to write and read their quantized bytes, at the rate of a large copy on this card.
"""

import argparse
import statistics
from collections.abc import Callable

import torch

import moe_dispatch
from moe_dispatch.quant.schemes import SCHEMES

LAYERS = {  # E, K, H, I
    "qwen3-30b": (128, 8, 2048, 768),
    "deepseek-tp8": (256, 8, 7168, 256),
    "mixtral-tp2": (8, 2, 4096, 7168),
}
TOKENS = (1, 16, 128, 1024)
ROUTINGS = 8


def graph_us(work: Callable[[], object]) -> float:
    work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    times = []
    for _ in range(7):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay(), start.record(), graph.replay(), end.record(), end.synchronize()
        times.append(1e3 * start.elapsed_time(end))
    return statistics.median(times)


def copy_bytes_per_us() -> float:
    source, target = torch.randn(2, 1 << 28, device="cuda")
    return 2 * source.nbytes / graph_us(lambda: torch.neg(source, out=target))


def time_layer(name: str, quant: str, batches: list[int], rate: float) -> None:
    experts, k, hidden, intermediate = LAYERS[name]
    like = {"device": "cuda", "dtype": torch.bfloat16}
    w13, w2 = torch.randn(experts, 2 * intermediate, hidden, **like), torch.randn(experts, hidden, intermediate, **like)
    floats = moe_dispatch.ExpertWeights(w13.mul_(hidden**-0.5), w2.mul_(intermediate**-0.5))
    quantized = floats.quantize(quant)
    expert_bytes = (floats.nbytes + 2 * quantized.nbytes) / experts
    for tokens in batches:
        rows = torch.randn(tokens, hidden, **like)
        routings = [moe_dispatch.route(torch.randn(tokens, experts, device="cuda"), k) for _ in range(ROUTINGS)]
        floats_us, quantized_us = (
            graph_us(lambda: [moe_dispatch.run(rows, weights, topk, quant) for topk in routings]) / ROUTINGS  # noqa: B023
            for weights in (floats, quantized)
        )
        floor_us = statistics.mean(len(ids.unique()) for _, ids in routings) * expert_bytes / rate
        backend = moe_dispatch.explain(floats, tokens=tokens, k=k, quant=quant).backend
        times = f"{floats_us:.1f},{quantized_us:.1f},{floor_us:.1f},{floats_us / floor_us:.2f}"
        print(f"{name},{quant},{tokens},{backend},{times}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS), help="all but fp8 take the first")
    parser.add_argument("--quants", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    options = parser.parse_args()
    torch.manual_seed(0)
    rate = copy_bytes_per_us()
    print(f"# {torch.cuda.get_device_name()}, copying at {rate / 1e6:.2f} TB/s")
    print("layer,quant,tokens,backend,floats_us,quantized_us,floor_us,floats_over_floor")
    for quant in options.quants:
        for name in options.layers if quant == "fp8" else options.layers[:1]:
            time_layer(name, quant, options.tokens, rate)


if __name__ == "__main__":
    main()
