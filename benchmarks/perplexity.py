"""A model's perplexity with its experts in each format, and everything else in fp32.

python benchmarks/perplexity.py ibm-granite/granite-3.1-1b-a400m-instruct text.txt
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import moe_dispatch
from moe_dispatch.quant.schemes import SCHEMES
from moe_dispatch.transformers.reading import read_weights

SCORED_TOKENS, CALIBRATION_TOKENS = 2048, 512


class Experts:
    """Converts each layer as it is reached, on the reference, which rounds activations as coarsely as is allowed."""

    def __init__(self) -> None:
        self.quant, self.calibrated, self.samples = None, False, {}

    def __call__(self, module, hidden, ids, scores):
        sample = self.samples.setdefault(module, (hidden, (scores, ids)))
        weights = read_weights(module)
        if self.quant:
            weights = weights.quantize(self.quant, calibration=sample if self.calibrated else None)
        return moe_dispatch.run(hidden, weights, (scores, ids), backend="torch")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(options.text.read_text("utf-8"), return_tensors="pt").input_ids
    if tokens.numel() < (needed := SCORED_TOKENS + CALIBRATION_TOKENS):
        parser.error(f"{options.text} has {tokens.numel()} tokens, but {needed} are needed")
    scored, unseen = tokens[:, :needed].split(SCORED_TOKENS, 1)

    ALL_EXPERTS_FUNCTIONS.register("converted", experts := Experts())
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, experts_implementation="converted")
    model(unseen)  # each layer keeps its first inputs as its sample
    static = [(name, True) for name, scheme in SCHEMES.items() if scheme.static]
    for quant, calibrated in [(None, False), *((name, False) for name in SCHEMES), *static]:
        experts.quant, experts.calibrated = quant, calibrated
        perplexity = model(scored, labels=scored).loss.exp()
        print(f"{quant or 'unquantized'}{', calibrated' * calibrated}: {perplexity:.2f}", flush=True)


if __name__ == "__main__":
    main()
