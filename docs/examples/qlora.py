"""Fine-tunes a model on a text file with LoRA, while its experts stay in 4 bits.

    python docs/examples/qlora.py ibm-granite/granite-3.1-1b-a400m-instruct README.md adapter

It needs peft and accelerate. Under torchrun it trains with DDP.
"""

import argparse
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

from moe_dispatch.transformers import MoEDispatchConfig


def parse_arguments(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a name on the Hub, or a folder")
    parser.add_argument("text", type=Path, help="the file to learn")
    parser.add_argument("output", help="the folder for the adapter")
    parser.add_argument("--quant", default="w4a16", help="the experts' format")
    parser.add_argument("--dtype", default="bfloat16", help="that of the rest of the model")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=4, help="sequences in a step")
    parser.add_argument("--length", type=int, default=256, help="tokens in a sequence")
    parser.add_argument("--decoded", action="store_true", help="to compare: decode the experts to floats first")
    return parser.parse_args(words)


def main(words: list[str] | None = None) -> list[float]:
    """Trains and saves the adapter, and returns the loss of each step."""
    options = parse_arguments(words)
    tokens = AutoTokenizer.from_pretrained(options.model)(options.text.read_text(), return_tensors="pt").input_ids[0]
    if len(tokens) < options.length:
        raise SystemExit(f"{options.text} has {len(tokens)} tokens, but --length asks for {options.length}")
    rows = tokens.unfold(0, options.length, options.length)

    model = AutoModelForCausalLM.from_pretrained(
        options.model, dtype=options.dtype, quantization_config=MoEDispatchConfig(options.quant)
    )
    if options.decoded:
        model.dequantize()

    set_seed(0)
    lora = LoraConfig(
        task_type="CAUSAL_LM",
        r=options.rank,
        lora_alpha=2 * options.rank,
        target_modules=["q_proj", "v_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    model = get_peft_model(model, lora)
    model.print_trainable_parameters()

    settings = TrainingArguments(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch,
        learning_rate=options.learning_rate,
        logging_steps=1,
        save_strategy="no",
    )
    trainer = Trainer(model, settings, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
    trainer.train()
    trainer.save_model()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    main()
