"""Loads and runs a w4a16 compressed-tensors checkpoint of Qwen3-30B-A3B's layers, with us and without.

moe-dispatch build && python benchmarks/load_model.py

It writes the checkpoint first, from random weights, so both loads find it in the page cache. Without the build, our
load time includes nvcc's. Stock transformers needs compressed-tensors. It exits with 1 if a side fails, if the two
sides' logits differ, or if on a GPU our side runs on no CUTLASS backend.
"""

import argparse
import gc
import statistics
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch
import transformers
from time_model import GIB, SHAPES, TINY
from torch import Tensor
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from moe_dispatch.runtime import registry
from moe_dispatch.transformers.packed import PackedExperts, pack
from moe_dispatch.transformers.reading import read_weights

SIDES = {"moe_dispatch": {"experts_implementation": "moe_dispatch"}, "stock transformers": {}}
TOLERANCE = 2**-4  # of the median token's relative error; experts that add nothing, or noise, are off by 0.5 or more


def write_checkpoint(folder: str, options: argparse.Namespace) -> None:
    config = Qwen3MoeConfig(**SHAPES | (TINY if options.tiny else {}), num_hidden_layers=options.layers)
    torch.manual_seed(0)
    with torch.device(options.device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, tensor in model.named_parameters():
        if tensor.dim() > 1:  # these sizes let the experts count for about as much as all else in the logits
            gain = 0.25 if "o_proj" in name else 1.5 if "down_proj" in name else 1
            tensor.normal_(std=1 if "embed" in name else gain * tensor.shape[-1] ** -0.5)
    for layer in model.model.layers:  # `quantize_experts` would also do a part of the load's work, by preparing them.
        weights = read_weights(layer.mlp.experts).quantize("w4a16", group_size=options.group_size)
        pack(layer.mlp.experts, PackedExperts(weights))
    model.save_pretrained(folder)


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@contextmanager
def watching_host() -> Iterator[list[int]]:
    """Yields a list that gains the process's resident bytes every 10 ms."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.01):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield sizes
    finally:
        done.set()


def backends_of(work: Callable[[], object]) -> list[str]:
    """Returns the names of our backends that the work runs on."""
    names = set()

    def spy_on(kind: Any) -> Any:  # A backend's variant is another object of its class.
        run = kind.run
        return mock.patch.object(kind, "run", lambda self, *given: (names.add(self.name), run(self, *given)))

    with ExitStack() as stack:
        for backend in registry.installed().backends.values():
            stack.enter_context(spy_on(type(backend)))
        work()
    return sorted(names)


def kernels_of(work: Callable[[], object], device: str) -> str:
    """Returns the kernels that take most of the work's time on the device, as its profiler sees them."""
    kind = device.upper()
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as profile:
        seconds(work)
    times: Counter[str] = Counter()
    for event in profile.events():
        if event.device_type.name == kind:
            times[event.name[:80]] += event.self_cpu_time_total if device == "cpu" else event.time_range.elapsed_us()
    return ", ".join(f"`{name}` {time:,.0f} µs" for name, time in times.most_common(5))


def measure(folder: str, side: str, options: argparse.Namespace) -> Tensor:
    """Prints one side's figures as they come, and returns its logits for some tokens."""

    def report(name: str, value: str) -> None:
        print(f"| {side} | {name} | {value} |", flush=True)

    gc.collect()
    if on_gpu := options.device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    loaded = []
    with watching_host() as sizes:
        load = AutoModelForCausalLM.from_pretrained
        time_to_load = seconds(lambda: loaded.append(load(folder, device_map=options.device, **SIDES[side])))
    model = loaded.pop()
    report("load", f"{time_to_load:.2f} s")
    report("host memory, peak growth while loading", f"{(max(sizes) - sizes[0]) / GIB:.2f} GiB")
    report("the model's tensors", f"{model.get_memory_footprint() / GIB:.2f} GiB")
    if on_gpu:
        report("GPU memory after loading", f"{torch.cuda.memory_allocated() / GIB:.2f} GiB")
        report("GPU memory, peak while loading", f"{torch.cuda.max_memory_allocated() / GIB:.2f} GiB")

    torch.manual_seed(1)
    prompt = torch.randint(model.config.vocab_size, (1, 16 if options.tiny else 4096)).to(options.device)
    steps = 2 if options.tiny else 32

    def prefill() -> None:
        model(prompt, logits_to_keep=1)

    def generate(tokens: int) -> None:
        model.generate(prompt[:, :1], min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False, pad_token_id=0)

    report("first prefill", f"{seconds(prefill):.2f} s")
    report(f"prefill of {prompt.numel()} tokens", f"{prompt.numel() / seconds(prefill, 5):,.0f} tokens/s")
    report("`generate`, one sequence", f"{steps / seconds(lambda: generate(steps), 3):,.1f} tokens/s")
    for phase, work in (("prefill", prefill), ("decoding", lambda: generate(2))):
        report(f"our backends in {phase}", ", ".join(names := backends_of(work)) or "none")
        if side == "moe_dispatch" and on_gpu and not any(name.startswith("cutlass") for name in names):
            raise RuntimeError(f"{phase} ran on no CUTLASS backend")
        if options.kernels:
            report(f"longest kernels in {phase}", kernels_of(work, options.device))
    return model(prompt, logits_to_keep=64).logits[0].float().cpu()


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=4, help="of the model's 48")
    parser.add_argument("--group-size", type=int, default=128)
    parser.add_argument("--kernels", action="store_true", help="also profile; that may slow the later timings")
    parser.add_argument("--tiny", action="store_true", help="try the script on the CPU, with small layers")
    options = parser.parse_args()
    options.device = "cpu" if options.tiny else "cuda"
    transformers.logging.disable_progress_bar()
    card = "CPU" if options.tiny else torch.cuda.get_device_name()
    print(f"{card}, torch {torch.__version__}, transformers {transformers.__version__}, {options.layers} layers")

    logits = []
    with tempfile.TemporaryDirectory() as folder:
        time_to_write = seconds(lambda: write_checkpoint(folder, options))
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
        print(f"Wrote {size / GIB:.2f} GiB, in groups of {options.group_size}, in {time_to_write:.1f} s.\n")
        print("| Side | Figure | Value |\n|---|---|---|", flush=True)
        for side in SIDES:
            try:
                logits.append(measure(folder, side, options))
            except Exception:  # The other side's figures are still wanted.
                traceback.print_exc()
    if len(logits) < len(SIDES):
        return 1
    ours, stock = logits
    error = ((ours - stock).norm(dim=1) / stock.norm(dim=1)).median().item()  # A routing flip moves single tokens.
    print(f"\nThe median token's logits differ by {error:.4f}; the limit is {TOLERANCE}.")
    return int(not error <= TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
