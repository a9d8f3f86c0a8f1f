"""Run by torchrun: a saved model, split over the ranks by transformers, must give the logits of the whole."""

import sys

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import moe_dispatch.transformers
from tests.support.models import count_calls

EXPERTS = "model.layers.*.mlp.experts"
# Newer releases leave the experts whole unless the plan names them.
ALONG_I = {f"{EXPERTS}.gate_up_proj": "packed_colwise", f"{EXPERTS}.down_proj": "rowwise", EXPERTS: "moe_tp_experts"}

if __name__ == "__main__":
    torch.set_grad_enabled(False)
    dist.init_process_group("gloo")
    folder, tokens = sys.argv[1], torch.arange(3, 15).view(2, 6)
    wanted = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")(tokens).logits
    calls = count_calls(pytest.MonkeyPatch(), moe_dispatch.runtime.registry.installed().backends["torch"])
    for options in ({"tp_plan": ALONG_I}, {"enable_expert_parallel": True}):
        split = DistributedConfig(tp_size=2, **options)
        model = AutoModelForCausalLM.from_pretrained(
            folder, distributed_config=split, experts_implementation="moe_dispatch"
        )
        calls.clear()
        assert (model(tokens).logits - wanted).abs().max() <= 2.0**-16 * wanted.abs().max()
        if dist.get_rank() == 0:
            print([(call.problem.experts, call.problem.intermediate) for call in calls])
    dist.destroy_process_group()
