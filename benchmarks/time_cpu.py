"""Times a real model's decoding on the CPU, in each format, against transformers' `grouped_mm` in bf16.

The models take turns at each token, so that a busy machine slows them alike. On one thread, the process's CPU time
also leaves out the time that others hold the core.
"""

import copy
import statistics
import time
from collections.abc import Iterator

import click
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from moe_dispatch.quant.schemes import SCHEMES
from moe_dispatch.transformers import quantize_experts

PROMPT = "A lighthouse keeper on a northern island wrote down the weather every morning for forty years. She noted the"
BASELINE = "grouped_mm"


def steps(model: PreTrainedModel, prompt: Tensor) -> Iterator[tuple[float, float]]:
    """Yields the CPU and wall milliseconds of the prompt, and then of each token."""
    ids, cache = prompt, None
    while True:
        cpu, wall = time.process_time(), time.perf_counter()
        out = model(ids, past_key_values=cache, logits_to_keep=1)
        yield 1e3 * (time.process_time() - cpu), 1e3 * (time.perf_counter() - wall)
        ids, cache = out.logits[:, -1:].argmax(-1), out.past_key_values


def on_our_experts(stock: PreTrainedModel, quant: str) -> PreTrainedModel:
    model = copy.deepcopy(stock)
    model.set_experts_implementation("moe_dispatch")
    if quant != "bf16":
        quantize_experts(model, quant)
    return model


@click.command(help=__doc__)
@click.argument("name", default="ibm-granite/granite-3.1-1b-a400m-instruct")
@click.option("--quant", "quants", multiple=True, type=click.Choice(["bf16", *SCHEMES]), default=["w4a16", "fp8"])
@click.option("--threads", default=1)
@click.option("--tokens", default=16)
@torch.no_grad()
def main(name: str, quants: list[str], threads: int, tokens: int) -> None:
    stock = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, experts_implementation=BASELINE)
    prompt = AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt").input_ids
    models = {BASELINE: stock} | {quant: on_our_experts(stock, quant) for quant in quants}
    torch.set_num_threads(threads)
    for model in models.values():
        model(prompt[:, :2])
    runs = [steps(model, prompt) for model in models.values()]
    first, *rest = ([next(run) for run in runs] for _ in range(1 + tokens))
    medians = [
        [statistics.median(step[index][clock] for step in rest) for clock in (0, 1)] for index in range(len(runs))
    ]
    print("experts,threads,prompt_tokens,prompt_cpu_ms,token_cpu_ms,token_wall_ms,cpu_ratio,wall_ratio")
    for label, (prompt_cpu, _), (cpu, wall) in zip(models, first, medians, strict=True):
        ratios = f"{cpu / medians[0][0]:.2f},{wall / medians[0][1]:.2f}"
        print(f"{label},{threads},{prompt.numel()},{prompt_cpu:.0f},{cpu:.0f},{wall:.0f},{ratios}")


if __name__ == "__main__":
    main()
