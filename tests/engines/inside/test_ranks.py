import pytest
import torch

from .cases import E, I, assert_close, batch, checkpoint, expert, reference

NAMES = ("bf16", "fp8-block", "fp8-tensor", "awq", "gptq", "w4afp8", "mxfp4", "modelopt-nvfp4", "compressed-w4a16")


def work(rank, host, store, by_experts, calls):
    with host.started(store, rank, 2, by_experts), torch.no_grad():
        for name in NAMES:
            stored = checkpoint(name)
            assert_close(host.Layer(stored).load(stored.tensors)(*batch()), reference(stored.values, *batch()), name)
        assert [weights.w2.shape[::2] for weights in calls] == [(E // 2, I) if by_experts else (E, I // 2)] * len(NAMES)
        hidden, logits = batch()
        if host.NAME == "SGLang" or not by_experts:  # vLLM loads the other case only on ROCm.
            stored = checkpoint("bf16", experts=E + 1)
            got = host.Layer(stored, **host.FORMS["shared"]).load(stored.tensors)(hidden, logits)
            # Each rank of experts runs it whole, and a real router divides its weight among them.
            shared = (2 if by_experts else 1) * expert(stored.values, E, hidden)
            assert_close(got, reference(stored.values, hidden, logits) + shared)
        if host.NAME == "vLLM":  # SGLang's models shard their biases themselves.
            stored = checkpoint("bf16")
            torch.manual_seed(0)
            biases = {module: torch.randn(len(weight)).bfloat16() for module, weight in stored.values.items()}
            tensors = stored.tensors | {f"{module}.bias": bias for module, bias in biases.items()}
            got = host.Layer(stored, **host.FORMS["bias"]).load(tensors)(hidden, logits)
            assert_close(got, reference(stored.values, hidden, logits, biases=biases))


@pytest.mark.parametrize("by_experts", [False, True], ids=["tensor_parallel", "expert_parallel"])
def test_two_ranks_give_the_whole_layer(host, by_experts, calls, tmp_path):
    for name in NAMES:  # The ranks inherit these, and the engine's imports.
        checkpoint(name)
    torch.multiprocessing.start_processes(work, (host, tmp_path / "store", by_experts, calls), 2, start_method="fork")
