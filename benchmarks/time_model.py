"""Times a transformers model with Qwen3-30B-A3B's layers and random weights, with each kind of experts.

python benchmarks/time_model.py

It prints a table, and exits with 1 if any logits are too far from `eager`'s. Converting to fp8 builds `cutlass_fp8`,
which takes a minute, unless `moe-dispatch build` has done so.
"""

import argparse
import gc
import itertools
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
import transformers
from torch import Tensor
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from moe_dispatch.transformers import quantize_experts

SHAPES = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
TINY = {"vocab_size": 256, "hidden_size": 256, "moe_intermediate_size": 128, "num_experts": 8, "head_dim": 16}
CONTEXT = 128  # tokens of each sequence that are in the KV cache when decoding begins
GIB = 2**30


class Variant(NamedTuple):
    implementation: str
    quant: str | None
    tolerance: float  # of the logits' relative error; experts that add nothing, or noise, are off by 0.8 or more


# A layer's error is about 2^-8 from bf16, 2^-4 from fp8 and 2^-2.5 from int4, and it grows through the layers.
VARIANTS = {
    "`eager`": Variant("eager", None, 0),
    "`grouped_mm`": Variant("grouped_mm", None, 2**-4),
    "moe_dispatch, bf16": Variant("moe_dispatch", None, 2**-4),
    "moe_dispatch, `fp8`": Variant("moe_dispatch", "fp8", 2**-2),
    "moe_dispatch, `w4a16`": Variant("moe_dispatch", "w4a16", 2**-1),
}


class Model:
    def __init__(self, variant: Variant, layers: int, tiny: bool) -> None:
        self.device, self.prefill_tokens = ("cpu", 16) if tiny else ("cuda", 4096)
        self.context = 2 if tiny else CONTEXT
        config = Qwen3MoeConfig(**SHAPES | (TINY if tiny else {}), num_hidden_layers=layers)
        torch.manual_seed(0)
        with torch.device(self.device):
            self.model = AutoModelForCausalLM.from_config(
                config, dtype=torch.bfloat16, experts_implementation=variant.implementation
            ).eval()
        for name, tensor in self.model.named_parameters():
            if tensor.dim() > 1:  # these sizes let the experts count for about as much as all else in the logits
                gain = 0.25 if "o_proj" in name else 1.5 if "down_proj" in name else 1
                tensor.normal_(std=1 if "embed" in name else gain * tensor.shape[-1] ** -0.5)
        if variant.quant:
            quantize_experts(self.model, variant.quant)

    def workloads(self) -> Iterator[Callable[[], Tensor]]:
        """Each gives logits. They come one at a time, so that one's KV cache is no part of the next one's memory."""
        torch.manual_seed(1)
        yield self._decoder(1)
        yield self._decoder(32)
        prompt = self._tokens(1, self.prefill_tokens)
        yield lambda: self.model(prompt, use_cache=True, logits_to_keep=1).logits

    def milliseconds(self, step: Callable[[], Tensor], repeats: int) -> float:
        """The median, with a wait for the GPU after each step, as in `generate`."""
        times = []
        for _ in range(2 + repeats):
            start = time.perf_counter()
            step()[0, 0, 0].item()
            times.append(time.perf_counter() - start)
        return 1e3 * statistics.median(times[2:])

    @contextmanager
    def routed_by(self, choices: dict[int, tuple[Tensor, ...]]) -> Iterator[None]:
        """Replays the routing in `choices`, or records it. Random routers are full of near ties that rounding flips."""
        calls = itertools.count()

        def pin(_: torch.nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            chosen = choices.setdefault(next(calls), tuple(part.cpu() for part in arguments[1:]))
            return arguments[0], *(part.to(self.device) for part in chosen)

        with ExitStack() as hooks:
            for layer in self.model.model.layers:
                hooks.enter_context(layer.mlp.experts.register_forward_pre_hook(pin))
            yield

    def _decoder(self, batch: int) -> Callable[[], Tensor]:
        cache = self.model(self._tokens(batch, self.context), use_cache=True, logits_to_keep=1).past_key_values
        tokens = itertools.cycle(self._tokens(64, batch, 1))
        return lambda: self.model(next(tokens), past_key_values=cache, use_cache=True).logits

    def _tokens(self, *shape: int) -> Tensor:
        return torch.randint(self.model.config.vocab_size, shape, device=self.device)


@torch.inference_mode()
def compile_kernels(variant: Variant, tiny: bool) -> None:
    """Fills Triton's cache on disk."""
    for step in Model(variant, 1, tiny).workloads():
        step()


@torch.inference_mode()
def measure(variant: Variant, options: argparse.Namespace, choices: dict) -> tuple[list[float], list[Tensor]]:
    """The three times, the weights' memory and the peak while running; and each workload's logits."""
    gc.collect()
    model = Model(variant, options.layers, options.tiny)
    with model.routed_by(choices):
        logits = [step().float().cpu() for step in model.workloads()]
    if not options.tiny:
        torch.cuda.reset_peak_memory_stats()
    few = max(1, options.repeats // 6)
    repeats = (options.repeats, few if variant.implementation == "eager" else options.repeats, few)
    for _ in range(2):  # cuDNN plans attention for each new KV length, which only the first variant there would pay for
        times = [model.milliseconds(step, n) for step, n in zip(model.workloads(), repeats, strict=True)]
    peak = float("nan") if options.tiny else torch.cuda.max_memory_allocated()
    return [*times, model.model.get_memory_footprint() / GIB, peak / GIB], logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=48, help="decoding steps to time")
    parser.add_argument("--tiny", action="store_true", help="try the script on the CPU, with small layers")
    parser.add_argument("--compile-only", action="store_true", help="fill Triton's cache, and time nothing")
    options = parser.parse_args()
    if not options.tiny and not torch.cuda.device_count():
        parser.error("there is no GPU; --tiny runs without one")

    ours = [variant for variant in VARIANTS.values() if variant.implementation == "moe_dispatch"]
    with ProcessPoolExecutor(len(ours), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_kernels, ours, itertools.repeat(options.tiny)))
    if options.compile_only:
        return

    card = "CPU" if options.tiny else torch.cuda.get_device_name()
    print(f"{card}, torch {torch.__version__}, transformers {transformers.__version__}, {options.layers} layers\n")
    print("| Experts | Decode, 1 (ms) | Decode, 32 (ms) | Prefill (ms) | Weights (GiB) | Peak (GiB) | Logits' error |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    choices, wanted, too_far = {}, None, []
    for name, variant in VARIANTS.items():
        figures, logits = measure(variant, options, choices)
        wanted = wanted or logits
        error = torch.stack([(got - want).norm() / want.norm() for got, want in zip(logits, wanted, strict=True)]).max()
        print(f"| {name} | {' | '.join(f'{figure:.2f}' for figure in figures)} | {error:.3f} |", flush=True)
        too_far += [] if error <= variant.tolerance else [name]
    if too_far:
        sys.exit(f"the logits are too far from eager's with {'; '.join(too_far)}")


if __name__ == "__main__":
    main()
