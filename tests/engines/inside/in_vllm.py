"""Builds, loads and runs one of vLLM's MoE layers on a CPU, as its models and its model loader do."""

import contextlib
import importlib
import types
from unittest import mock

import torch
from vllm import distributed
from vllm.config import (
    LoadConfig,
    LoRAConfig,
    ParallelConfig,
    VllmConfig,
    get_current_vllm_config,
    set_current_vllm_config,
)
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory, unquantized_fused_moe_method
from vllm.model_executor.layers.fused_moe.layer import RoutedScaleMode
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader import ShardedStateLoader
from vllm.model_executor.model_loader import reload as reloading
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins

from .cases import BLOCK, E, H, I, K, with_shared_slot

NAME, OP = "vLLM", "vllm.moe_forward"
LACKS = ("int8", "deepseek-v4")  # DeepSeek-V4 gets the method of "mxfp4" from that model's own config class.
RELOADS = ("direct", "layerwise")
MODEL_CONFIG = types.SimpleNamespace(
    dtype=torch.bfloat16, quantization=None, hf_config=None, word_embeddings_untied_by_checkpoint=False
)
METHODS = {"modelopt": lambda config: "modelopt_fp4" if config["quant_algo"] == "NVFP4" else "modelopt"}
QUANTIZATION = "vllm.model_executor.layers.quantization"
COMPRESSED = "compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
# A method's constructor refuses a device for which vLLM has no kernel. It may choose these on an H100.
CHOICES = {
    "auto_awq.select_wna16_moe_backend": "int_wna16.WNA16MoEBackend.HUMMING",
    "auto_gptq.select_wna16_moe_backend": "int_wna16.WNA16MoEBackend.HUMMING",
    "fp8.select_fp8_moe_backend": "fp8.Fp8MoeBackend.TRITON",
    "modelopt.select_fp8_moe_backend": "fp8.Fp8MoeBackend.TRITON",
    "modelopt.select_nvfp4_moe_backend": "nvfp4.NvFp4MoeBackend.MARLIN",
    "mxfp4.select_mxfp4_moe_backend": "mxfp4.Mxfp4MoeBackend.MARLIN",
    "mxfp4.select_deepseek_v4_mxfp4_moe_backend": "mxfp4.Mxfp4MoeBackend.MARLIN",
    f"{COMPRESSED}_wna16.select_wna16_moe_backend": "int_wna16.WNA16MoEBackend.HUMMING",
    f"{COMPRESSED}_w4a4_nvfp4.select_nvfp4_moe_backend": "nvfp4.NvFp4MoeBackend.MARLIN",
    f"{COMPRESSED}_w4a8_fp8.select_w4a8_moe_backend": "w4a8.W4A8MoeBackend.CUTLASS",
    f"{COMPRESSED}_w8a8_fp8.select_fp8_moe_backend": "fp8.Fp8MoeBackend.TRITON",
    f"{COMPRESSED}_w8a8_int8.select_int8_moe_backend": "int8.Int8MoeBackend.TRITON",
}

FORMS = {
    "bias": {"has_bias": True},
    "gelu": {"activation": "gelu"},
    "gelu_tanh": {"activation": "gelu_tanh"},
    "clamp": {"swiglu_limit": 0.5},
    "clamp_after": {"activation": "swiglustep", "swiglu_limit": 0.5},
    "oai": {"activation": "swigluoai"},
    "oai_apart": {"activation": "swigluoai_uninterleave", "swiglu_alpha": 1.5, "swiglu_beta": 1.0, "swiglu_limit": 0.5},
    "situ": {"activation": "situ", "activation_situ_beta": 0.5, "activation_situ_linear_beta": 0.75},
    "relu2": {"activation": "relu2_no_mul", "ckpt_names": ("gate_proj", "down_proj", None)},
    "on_input": {"apply_router_weight_on_input": True},
    "shared": {"n_shared_experts": 1, "fuse_shared_experts": True},
}
# From a reason to the engine's setting that gives it.
REFUSALS = {
    "LoRA is enabled": lambda: mock.patch.object(get_current_vllm_config(), "lora_config", LoRAConfig()),
    "weights are offloaded": lambda: mock.patch.object(
        get_current_vllm_config().offload_config.uva, "cpu_offload_gb", 1
    ),
    "the load format is sharded_state": lambda: mock.patch.object(
        get_current_vllm_config().load_config, "load_format", "sharded_state"
    ),
    "batch invariance is asked for": lambda: mock.patch.dict("os.environ", VLLM_BATCH_INVARIANT="1"),
    "experts are load-balanced": lambda: mock.patch.object(
        get_current_vllm_config().parallel_config, "enable_eplb", True
    ),
    "--monokernel runs the model's own kernels": lambda: mock.patch.object(
        get_current_vllm_config().kernel_config, "monokernel", True
    ),
    "flint has its own kernels for this GPU": lambda: _as_model("flint"),
}
# From a reason to what a model, here MiniMax-M3, does to its layer after constructing it.
CHANGES = {"the model combines the experts' rows itself": lambda layer: layer.moe_config.defer_moe_finalize()}

type(current_platform).check_and_update_config = classmethod(lambda *_: None)  # It wants the CPU build's kernels.
load_general_plugins()
# The CPU's own kernel takes few activations, and its repacking needs the CPU build.
_plain = (UnquantizedMoeBackend.OOT, mock.Mock())
mock.patch.object(unquantized_fused_moe_method, "select_unquantized_moe_backend", return_value=_plain).start()
mock.patch(
    "vllm.model_executor.layers.fused_moe.expert_map_manager.init_aiter_topK_meta_data"
).start()  # It asks for a GPU.
for _target, _choice in CHOICES.items():
    _module, _kind, _backend = _choice.split(".")
    _oracle = importlib.import_module(f"vllm.model_executor.layers.fused_moe.oracle.{_module}")
    mock.patch(f"{QUANTIZATION}.{_target}", return_value=(getattr(_oracle, _kind)[_backend], mock.Mock())).start()


def _as_model(kind):
    config = types.SimpleNamespace(model_type=kind)
    model = types.SimpleNamespace(dtype=torch.bfloat16, hf_config=config, hf_text_config=config)
    return mock.patch.object(get_current_vllm_config(), "model_config", model)


@contextlib.contextmanager
def started(store, rank=0, ranks=1, by_experts=False):
    parallel = ParallelConfig(
        tensor_parallel_size=ranks, enable_expert_parallel=by_experts, distributed_executor_backend="mp"
    )
    with set_current_vllm_config(VllmConfig(parallel_config=parallel)):
        distributed.init_distributed_environment(ranks, rank, f"file://{store}", rank, "gloo")
        distributed.initialize_model_parallel(ranks)
        yield
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


class Layer(torch.nn.Module):
    def __init__(self, checkpoint, hidden=H, intermediate=I, dtype=torch.bfloat16, **options):
        super().__init__()
        self.quantization = None
        if described := checkpoint.config.get("quantization_config"):
            name = METHODS.get(described["quant_method"], lambda config: config["quant_method"])(described)
            self.quantization = get_quantization_config(name).from_config(described)
        get_current_vllm_config().compilation_config.static_forward_context.clear()
        options |= {"quant_config": self.quantization, "params_dtype": dtype, "prefix": f"{BLOCK}experts"}
        self.experts = FusedMoEFactory(E, K, hidden, intermediate, **options)
        self.routed = self.experts.routed_experts
        if options.get("fuse_shared_experts"):  # The CPU's router does not add this slot, as a GPU's does.
            select = self.experts.router.select_experts
            self.experts.router.select_experts = lambda **given: with_shared_slot(*select(**given))
        reloading.record_metadata_for_reloading(self)

    def write(self, tensors):
        named = tensors.items()
        if self.quantization:
            named = self.quantization.get_checkpoint_weight_mapper().apply(named)
        list(self.experts.load_weights((name.removeprefix(f"{BLOCK}experts."), tensor) for name, tensor in named))

    def load(self, tensors):
        self.write(tensors)
        process_weights_after_loading(self, MODEL_CONFIG, torch.device("cpu"))
        return self

    def reload(self, tensors, way):
        if way == "layerwise":
            vars(self).pop("_ckpt_param_names", None)  # Without that record, vLLM can't reload directly.
        reloading.start_reload(self)
        self.write(tensors)
        reloading.finish_reload(self, MODEL_CONFIG, torch.device("cpu"))

    def save(self, folder):
        ShardedStateLoader.save_model(self, str(folder))

    def forward(self, hidden, logits):
        with set_forward_context(None, get_current_vllm_config()):
            return self.experts(hidden, logits)

    def compiled(self, hidden, logits, backend):
        """Compiles the runner as on a GPU, where our call is inside its op."""
        self.experts._forward_entry = torch.ops.vllm.moe_forward
        with set_forward_context(None, get_current_vllm_config()):
            return torch.compile(self.experts, backend=backend, fullgraph=True)(hidden, logits)


def scaled_layers(checkpoint, factor):
    """Yields the layer for each place where vLLM can apply the scale."""
    for mode in RoutedScaleMode:
        grouped = {"use_grouped_topk": True, "num_expert_group": 1, "topk_group": 1}
        yield Layer(checkpoint, routed_scaling_factor=factor, routed_scale_mode=mode, **grouped)


def load_dummies(layer):
    DummyModelLoader(LoadConfig("dummy")).load_weights(layer, MODEL_CONFIG)
    return layer.load({})
