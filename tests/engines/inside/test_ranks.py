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
        if not by_experts:
            stored, (hidden, logits) = checkpoint("bf16", experts=E + 1), batch()
            got = host.Layer(stored, **host.FORMS["shared"]).load(stored.tensors)(hidden, logits)
            assert_close(got, reference(stored.values, hidden, logits) + expert(stored.values, E, hidden))


@pytest.mark.parametrize("by_experts", [False, True], ids=["tensor_parallel", "expert_parallel"])
def test_two_ranks_give_the_whole_layer(host, by_experts, calls, tmp_path):
    for name in NAMES:  # The ranks inherit these, and the engine's imports.
        checkpoint(name)
    torch.multiprocessing.start_processes(work, (host, tmp_path / "store", by_experts, calls), 2, start_method="fork")
