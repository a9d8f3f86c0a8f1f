"""The layers and batches that every contender is timed on, and their true outputs."""

from dataclasses import dataclass

import torch

TOKENS = (1, 16, 128, 1024, 8192)
WEIGHT_BYTES = {
    "bf16": 2, "fp8": 1, "fp8_channel": 1, "fp8_tensor": 1, "int8": 1, "w8a16": 1, "w4a8": 0.5 + 2 / 128,
    "w4a16": 0.5 + 2 / 32, "gptq": 0.5 + 2 / 128, "awq": 0.5 + 2.5 / 128, "nvfp4": 0.5 + 1 / 16, "mxfp4": 0.5 + 1 / 32,
}  # fmt: skip


@dataclass(frozen=True)
class Workload:
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    quant: str  # "gptq" is int4 in groups of 128, in fp16; "awq" is the same with zero points
    activation: str = "silu"  # or the ungated "relu2"
    ranks: int = 1  # tokens choose among this many times the experts held here; the others' ids are -1
    group_size: int | None = None  # in place of the format's own
    stored_as: str | None = None  # the format whose weights it runs, if that is another
    fp16: bool = False

    @property
    def gated(self) -> bool:
        return self.activation == "silu"

    @property
    def dtype(self) -> torch.dtype:
        return torch.float16 if self.fp16 or self.quant in ("gptq", "awq") else torch.bfloat16

    @property
    def weight_bytes(self) -> float:
        if self.group_size is None:
            return WEIGHT_BYTES[self.stored_as or self.quant]
        return 0.5 + 2 / self.group_size if self.quant.startswith("w4") else 1 + 4 / self.group_size


WORKLOADS = {
    "mixtral-tp2-bf16": Workload(8, 2, 4096, 7168, "bf16"),
    "qwen3-30b-bf16": Workload(128, 8, 2048, 768, "bf16"),
    "qwen3-235b-tp4-fp8": Workload(128, 8, 4096, 384, "fp8"),
    "deepseek-tp8-fp8": Workload(257, 9, 7168, 256, "fp8"),
    "deepseek-ep8-fp8": Workload(32, 8, 7168, 2048, "fp8"),
    "deepseek-ep8-w4a8": Workload(32, 8, 7168, 2048, "w4a8"),
    "kimi-k2-tp8-w4a16": Workload(384, 8, 7168, 256, "w4a16"),
    "qwen3-30b-nvfp4": Workload(128, 8, 2048, 768, "nvfp4"),
    "gpt-oss-20b-mxfp4": Workload(32, 4, 2880, 2880, "mxfp4"),
    "qwen3-30b-awq": Workload(128, 8, 2048, 768, "awq"),
    "glm-air-fp8-channel": Workload(128, 8, 4096, 1408, "fp8_channel"),
    "nemotron-nano-nvfp4": Workload(128, 6, 2688, 1856, "nvfp4", activation="relu2"),
    "deepseek-rank-fp8": Workload(32, 8, 7168, 2048, "fp8", ranks=8),
}


def make_weights(w: Workload) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns w13 [E, 2I, H] with the gate rows first, or [E, I, H] if ungated, and w2 [E, H, I]."""
    like = {"device": "cuda", "dtype": w.dtype}
    w13 = torch.randn(w.experts, (1 + w.gated) * w.intermediate, w.hidden, **like).mul_(w.hidden**-0.5)
    w2 = torch.randn(w.experts, w.hidden, w.intermediate, **like).mul_(w.intermediate**-0.5)
    return w13, w2


def make_batch(w: Workload, tokens: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns hidden states, float32 routing weights and int32 expert ids; some experts are busier."""
    hidden = torch.randn(tokens, w.hidden, device="cuda", dtype=w.dtype)
    every = w.experts * w.ranks
    while True:
        logits = torch.randn(tokens, every, device="cuda") + 0.3 * torch.randn(every, device="cuda")
        scores, ids = logits.topk(w.top_k)
        if (ids < w.experts).any():  # the rank that others wait for has work
            return hidden, scores.softmax(-1), ids.where(ids < w.experts, -1).int()


def true_output(w13, w2, hidden, weights, ids) -> torch.Tensor:
    """Computes the unquantized layer in float32."""
    out = torch.zeros_like(hidden, dtype=torch.float32)
    for expert in ids[ids >= 0].unique().tolist():
        token, slot = (ids == expert).nonzero(as_tuple=True)
        *gate, up = (hidden[token].float() @ w13[expert].float().T).split(w2.shape[-1], -1)
        activated = torch.nn.functional.silu(gate[0]) * up if gate else up.relu().square()
        rows = activated @ w2[expert].float().T
        out.index_add_(0, token, rows * weights[token, slot, None])
    return out


def floor_us(w: Workload, ids: torch.Tensor, ceilings: dict[str, float]) -> float:
    """Returns the larger of the time to move each needed byte once and the time to do the products."""
    per_expert, local = (2 + w.gated) * w.hidden * w.intermediate, ids[ids >= 0]
    moved = local.unique().numel() * per_expert * w.weight_bytes + 4 * len(ids) * w.hidden
    rate = ceilings["fp8" if w.quant in ("fp8", "fp8_channel", "fp8_tensor", "int8", "w4a8") else "bf16"]
    return 1e6 * max(moved / ceilings["bytes"], 2 * local.numel() * per_expert / rate)
