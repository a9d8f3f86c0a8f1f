"""Builds, loads and runs one of SGLang's MoE layers on a CPU, as its models and its model loader do."""

import contextlib
import sys
from unittest import mock

import torch
from transformers.utils import is_torchvision_available

from .cases import BLOCK, E, H, I, K, with_shared_slot

if not is_torchvision_available():  # SGLang imports it for other models, and each build suits only one of torch's.
    for _name in ("", ".io", ".transforms", ".transforms.functional", ".transforms.v2"):
        sys.modules[f"torchvision{_name}"] = mock.MagicMock()

from sglang.srt import distributed
from sglang.srt.layers.moe import MoeA2ABackend, MoeRunnerBackend, initialize_moe_config
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.quantization import QUANTIZATION_METHODS
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.model_executor.model_runner_components.weight_exporter import WeightExporter
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.model_loader.weight_utils import initialize_dummy_weights
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, get_exec, get_flags, get_lora, get_model, publish
from sglang.srt.server_args import ServerArgs

NAME, OP = "SGLang", "moe_dispatch.run"
LACKS = ("compressed-int8", "compressed-w4a16-asymmetric")
RELOADS = ("session", "ipc")
CPU = torch.device("cpu")
METHODS = {
    "awq": lambda _: "awq_marlin",
    "gptq": lambda _: "gptq_marlin",
    "modelopt": lambda config: "modelopt_fp4" if config["quant_algo"] == "NVFP4" else "modelopt_fp8",
}

FORMS = {
    "bias": {"with_bias": True},
    "gelu": {"activation": "gelu"},
    "gelu_tanh": {"activation": "gelu_tanh"},
    "clamp": {"swiglu_limit": 0.5},
    "clamp_after": {"gemm1_clamp_limit": 0.5},
    "oai": {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0},
    "oai_apart": {"gemm1_alpha": 1.5, "gemm1_clamp_limit": 0.5, "gate_up_interleaved": False},
    "situ": {"activation": "situ", "gemm1_alpha": 0.5, "gemm1_clamp_limit": 0.75},
    "relu2": {"activation": "relu2", "is_gated": False},
    "on_input": {"apply_router_weight_on_input": True},
    "shared": {"num_fused_shared_experts": 1},
}
# From a reason to the engine's setting or the layer's options that give it.
REFUSALS = {
    "LoRA is enabled": lambda: get_lora().override(enable_lora=True),
    "experts are load-balanced": lambda: get_exec().moe.override(enable_eplb=True),
    "weights are offloaded": lambda: get_exec().offload.override(cpu_offload_gb=1),
    "the load format is sharded_state": lambda: get_model().override(load_format="sharded_state"),
    "tokens are dispatched by megamoe": lambda: get_flags().moe.override(a2a_backend=MoeA2ABackend.MEGAMOE),
}
# From a reason to what a model, here Inkling, does to its layer after constructing it.
CHANGES = {"the model orders gate and up itself": lambda layer: setattr(layer, "inference_moe_w13_interleaved", True)}

load_plugins()
QUANTIZATION_METHODS["mxfp4"] = Mxfp4Config  # SGLang lists it only on a GPU.
mock.patch("sglang.srt.layers.moe.token_dispatcher.standard.get_device", return_value="cpu").start()
mock.patch("sglang.srt.layers.quantization.awq.awq.verify_marlin_supported").start()


@contextlib.contextmanager
def started(store, rank=0, ranks=1, by_experts=False):
    arguments = ServerArgs(model_path="dummy", device="cpu", tp_size=ranks, ep_size=ranks if by_experts else 1)
    arguments.resolve_once()
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=rank, gpu_id=rank))
    initialize_moe_config()
    distributed.init_distributed_environment(ranks, rank, f"file://{store}", rank, "gloo")
    distributed.initialize_model_parallel()
    yield
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


class Layer(torch.nn.Module):
    def __init__(self, checkpoint, hidden=H, intermediate=I, dtype=torch.bfloat16, **options):
        super().__init__()
        quantization, self.shared = None, options.get("num_fused_shared_experts", 0)
        runner = options.pop("runner", "auto")
        if described := checkpoint.config.get("quantization_config"):
            name = METHODS.get(described["quant_method"], lambda config: config["quant_method"])(described)
            quantization = QUANTIZATION_METHODS[name].from_config(described | {"packed_modules_mapping": {}})
            if described.get("is_fp4_experts"):  # The model loader sets it.
                quantization.is_fp4_experts = True
            if name in ("modelopt_fp4", "mxfp4") or described.get("is_fp4_experts"):
                runner = "marlin"  # It is the choice on an H100.
        options |= {"quant_config": quantization, "params_dtype": dtype, "prefix": f"{BLOCK}experts"}
        with get_flags().moe.override(runner_backend=MoeRunnerBackend(runner)):
            sizes = (E + self.shared, hidden, intermediate)
            self.experts = FusedMoE(*sizes, layer_id=1, top_k=K + self.shared, reduce_results=True, **options)
        self.routed = self.experts

    def write(self, tensors):
        parameters = dict(self.experts.named_parameters())
        mapping = FusedMoE.make_expert_params_mapping("gate_proj", "down_proj", "up_proj", E + self.shared)
        mapping += FusedMoE.make_expert_input_scale_params_mapping(E)
        for name, tensor in tensors.items():
            for prefix, stored, expert, shard in mapping:
                if stored in name and name.endswith(".bias"):
                    self._write_bias(tensor, expert, shard)
                elif stored in name:
                    name = name.replace(stored, prefix)
                    own = name.rpartition(".")[2]  # The models rename mxfp4's weight_packed.
                    parameter = parameters[own if own in parameters else own.removesuffix("_packed")]
                    parameter.weight_loader(parameter, tensor, name, shard_id=shard, expert_id=expert)

    def _write_bias(self, bias, expert, shard):
        """Does what gpt-oss does for itself, as SGLang's loader takes no bias for one expert."""
        gate, up = self.experts.w13_weight_bias[expert].chunk(2)
        {"w1": gate, "w3": up, "w2": self.experts.w2_weight_bias[expert]}[shard][: len(bias)] = bias

    def load(self, tensors):
        self.write(tensors)
        DefaultModelLoader.postprocess_weights(self, CPU)
        return self

    def reload(self, tensors, way):
        if way == "session":
            DefaultModelLoader.restore_weights_before_loading(self, CPU)
        self.load(tensors)

    def save(self, folder):
        exporter = WeightExporter(tp_rank=0, tp_size=1, gpu_id=0, get_model_path=str, get_model=lambda: self)
        exporter.save_sharded_model(str(folder))

    def forward(self, hidden, logits):
        top, ids = logits.topk(K)
        weights, ids = with_shared_slot(top.softmax(1), ids) if self.shared else (top.softmax(1), ids)
        return self.experts(hidden, StandardTopKOutput(weights, ids.int(), logits))

    def compiled(self, hidden, logits, backend):
        """Compiles the whole layer, as --enable-torch-compile does."""
        return torch.compile(self, backend=backend, fullgraph=True)(hidden, logits)


def scaled_layers(checkpoint, factor):
    """Yields the layer as on a GPU, and then as on a CPU, each with what its model would do around it."""
    for on_gpu in (True, False):
        with mock.patch("moe_dispatch.engines.sglang.is_cuda", return_value=on_gpu):
            layer = Layer(checkpoint, routed_scaling_factor=factor)
            if layer.experts.should_fuse_routed_scaling_factor_in_topk or not on_gpu:
                layer.register_forward_hook(lambda _, __, result: result * factor)
            yield layer


def load_dummies(layer):
    initialize_dummy_weights(layer)
    with get_model().override(load_format="dummy"):
        return layer.load({})
