"""Loads a model with its experts packed. We read those, and transformers loads the rest as it would any floats."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.integrations.accelerate import get_device
from transformers.utils import cached_file, is_accelerate_available, is_kernels_available

from ..api.weights import ExpertWeights
from ..base.errors import InvalidInputError, UnsupportedError
from ..base.log import logger
from ..checkpoints import Checkpoint, quantization_config
from ..checkpoints.files import MODELOPT, Files
from ..checkpoints.quantization import METHODS
from ..checkpoints.stock import GUARD_KEY, is_guard
from ..checkpoints.tensors import COUNT_KEYS, LOOKALIKES
from ..quant.formats import Format
from . import llama4
from .activation import activation_of
from .packed import PackedExperts, pack, remove_floats
from .quantizer import MoEDispatchConfig, Quantizer
from .reading import CONVERTED, NAME, layer_number, uses_hook

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
UNQUANTIZED = ("F64", "F32", "F16", "BF16", "I64", "BOOL")  # as safetensors names them
AS_STORED = {"quant_method": NAME}  # the `quantization_config` that stands for one in a file of its own


def names_us(request: Any) -> bool:
    """Tells whether an `experts_implementation` asks for us, for the model or a part of it."""
    return NAME in (request.values() if isinstance(request, dict) else [request])


def options_for_modelopt(name: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Returns what `from_pretrained` must be told if ModelOpt's own file, which it doesn't read, is there."""
    request = options.get("experts_implementation", getattr(options.get("config"), "_experts_implementation", None))
    given = options.get("quantization_config")
    if name is None or not (names_us(request) or isinstance(given, MoEDispatchConfig)):
        return {}
    where = {key: options[key] for key in HUB_OPTIONS if key in options}
    tolerant = {f"_raise_exceptions_for_{what}": False for what in ("missing_entries", "connection_errors")}
    is_there = cached_file(name, MODELOPT, **where, **tolerant)  # This also fetches it.
    return {"quantization_config": AS_STORED} if is_there and given is None else {}


def choose_loader(config: Any, given: Any, device_map: Any) -> "Loader | None":
    """Returns our loader if the model asks for it. `given` is the caller's `quantization_config`."""
    parts = [config, config.get_text_config(decoder=True)]
    described: Any = next(filter(None, (getattr(part, "quantization_config", None) for part in parts)), {})
    options = given if isinstance(given, MoEDispatchConfig) else None
    is_own = isinstance(described, dict) and described.get("quant_method") == NAME
    if not (options or is_own or any(getattr(part, "_experts_implementation", None) == NAME for part in parts)):
        return None
    stored = dict(described)
    method = "modelopt" if "quant_algo" in stored else str(stored.get("quant_method")).lower()
    is_sharded = getattr(config, "distributed_config", None) is not None
    guarded = [part for part in parts if is_guard(getattr(part, GUARD_KEY, None))]
    if options is None and not is_own:
        is_readable = given is AS_STORED or (given is None and method in METHODS)
        has_experts = any(getattr(parts[1], key, None) for key in COUNT_KEYS)
        if not (is_readable and has_experts):
            return None
        # transformers gives wrong logits for these. Under fp8 it knows only DeepSeek-V4's word for fp4 experts.
        is_fp4 = "nvfp4" in str(stored).lower() or (method == "fp8" and "mxfp4" in str(stored).lower())
        is_misread = given is AS_STORED or is_fp4 or guarded
        if not is_misread and (is_sharded or (method == "fp8" and _runs_fp8(device_map))):
            return None
    if is_sharded:
        raise UnsupportedError("packed experts can't be loaded with tensor or expert parallelism; use device_map")
    if config._experts_implementation is None and parts[1]._experts_implementation is None:
        config._experts_implementation = NAME
    for part in parts:
        vars(part).pop("quantization_config", None)
    for part in guarded:
        vars(part).pop(GUARD_KEY, None)
    return Loader(options)


def _runs_fp8(device_map: Any) -> bool:
    """Tells whether transformers keeps an fp8 model packed here. Its experts then call us as they are."""
    is_on_cpu = isinstance(device_map, dict) and {str(device) for device in device_map.values()} <= {"cpu", "disk"}
    has_fp8 = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)
    return has_fp8 and not is_on_cpu and is_kernels_available() and is_accelerate_available()


def find_stack(model: Any) -> list[str]:
    """Returns the paths of the language model's experts modules. A checkpoint tells them apart by number alone."""
    paths = [path for path, module in model.named_modules() if uses_hook(module) and not LOOKALIKES.search(path)]
    if len(set(map(layer_number, paths))) < len(paths):
        raise UnsupportedError(f"this {type(model).__name__} has several stacks of experts, and a checkpoint takes one")
    return paths


def refuse_undescribed(model: Any, unexpected: Iterable[str], files: list[str] | None) -> None:
    """Raises if transformers has passed over the experts' scales. It would run random or unscaled weights."""
    paths = [f"{path}." for path, module in model.named_modules() if uses_hook(module)]
    scales = sorted(name for name in unexpected if "scale" in name and any(path in name for path in paths))
    if scales and not (files and all(map(_is_unquantized, files))):  # Decoding a model may leave its scales behind.
        raise InvalidInputError(
            f"the checkpoint has {scales[0]}, but the model's config has no quantization_config of a known method. "
            "Mend config.json, or if this class is a part of that model, load the whole"
        )


def _is_unquantized(file: str) -> bool:
    if not file.endswith(".safetensors"):
        return False
    with safe_open(file, "pt") as opened:
        return all(part.get_dtype() in UNQUANTIZED for part in map(opened.get_slice, opened.keys()))


@contextmanager
def _advising() -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        error.add_note(
            "If transformers can load this checkpoint, do so without our options, "
            "and then call set_experts_implementation or quantize_experts."
        )
        raise


class Deferred:
    """Stands for a tensor that is read when transformers slices it."""

    lock = threading.Lock()  # transformers reads in threads

    def __init__(self, read: Callable[[], Tensor]) -> None:
        self.read = read

    def __getitem__(self, index: Any) -> Tensor:
        with self.lock:
            return self.read()[index]


class Loader(Quantizer):
    """Takes the steps of `from_pretrained`, and leaves a plain `Quantizer` on the model."""

    @_advising()
    def preprocess_model(self, model: Any, dtype: Any = None, **given: Any) -> None:
        """Finds the layers to pack, and puts their sizes in the model if `device_map` must know them."""
        self.dtype = dtype
        self.warned: set[Format] = set()
        llama4.adapt(model)
        with torch.device("cpu"):  # transformers has made meta the default
            self.checkpoint = _open(given.get("checkpoint_files"))
            self.paths = self._find_layers(model)
            self.layers = {path: self._describe(model.get_submodule(path)) for path in self.paths}
            for path in self.paths if isinstance(given.get("device_map"), str) else ():
                pack(model.get_submodule(path), PackedExperts(self._read(path, torch.device("meta"))))

    @_advising()
    def load(self, model: Any, files: list[str], config: Any, stock: Callable[..., Any]) -> tuple[Any, Any]:
        """Does the work of `_load_pretrained_model`, which is `stock`."""
        if "disk" in (config.device_map or {}).values() and config.disk_offload_folder is None:
            raise InvalidInputError("device_map sends some of the model to disk, so pass an offload_folder")
        modules = {path: model.get_submodule(path) for path in self.paths}
        for module in modules.values():
            remove_floats(module)
            module._modules.pop(CONVERTED, None)
        rest, decoded = self._other_tensors()
        findings, index = stock(model, rest, files, replace(config, hf_quantizer=None))
        self.checkpoint.source.release()
        # transformers would fetch these from the checkpoint as they are stored there.
        for name in [name for name, entry in (index or {}).items() if entry.get("weight_name") in decoded]:
            offload({name: rest[index[name]["weight_name"]][...]}, config.disk_offload_folder, index)

        places = {path: get_device(config.device_map, f"{path}.{CONVERTED}.w2") for path in self.paths}
        devices = {path: torch.device("cpu" if place == "disk" else place) for path, place in places.items()}
        if count := sum(device.type == "cuda" for device in devices.values()):
            logger.info("preparing %d layers of experts, which builds their CUDA kernels unless that is done", count)
        layers = {}
        for path, device in devices.items():
            weights = self._read(path, device)
            runs_there = device.type == "cuda" or all(place.type == "cpu" for place in devices.values())
            packed = PackedExperts(weights.prepare() if runs_there and places[path] != "disk" else weights)
            if places[path] == "disk":
                offload(dict(packed.named_parameters(f"{path}.{CONVERTED}")), config.disk_offload_folder, index)
                packed.to("meta")
            pack(modules[path], packed)
            layers[path.removesuffix("experts")] = weights = packed.weights  # This frees what `prepare` has replaced.
            if device.type == "cpu":
                _trim_heap()
        if layers:
            model.config.quantization_config = quantization_config(layers, model.config.to_dict())
        return findings, index

    def postprocess_model(self, model: Any, **given: Any) -> Any:
        del self.checkpoint  # Adapters load after this, as they would into any model.
        if self.paths:
            Quantizer(self.options).mark(model)
        else:
            del model.hf_quantizer
        return model

    @property
    def is_loading(self) -> bool:
        return hasattr(self, "checkpoint")

    def _find_layers(self, model: Any) -> list[str]:
        """Returns the paths of the experts modules that end up packed, and notes those that are to be converted."""
        paths = find_stack(model)
        self.to_convert = self.options.select(paths) if self.options else []
        if self.options and not paths:
            raise UnsupportedError(f"this {type(model).__name__} has no experts that use transformers' experts hook")
        if unknown := [path for path in paths if layer_number(path) not in self.checkpoint.blocks]:
            raise UnsupportedError(f"the checkpoint has {unknown[0]} in no layout that we read")
        return [path for path in paths if path in self.to_convert or self.checkpoint.is_packed(layer_number(path))]

    @staticmethod
    def _describe(module: Any) -> tuple[torch.Size, bool, dict[str, Any]]:
        """Returns the shape of w2, and what the module's code says that its tensors don't."""
        shape = (module.down_proj.mT if module.is_transposed else module.down_proj).shape
        settings = {"activation": activation_of(module, shape[2]), "interleaved": not module.is_concatenated}
        return shape, "weight_on_input" in vars(module), settings

    def _read(self, path: str, device: torch.device) -> ExpertWeights:
        shape, weight_on_input, settings = self.layers[path]

        def adapt(weights: ExpertWeights) -> ExpertWeights:
            weights.weight_on_input = weight_on_input  # A derived model has a `model_type` of its own.
            weights = PackedExperts(weights).to(self.dtype).weights
            return self.options.convert(weights, self.warned) if self.options and path in self.to_convert else weights

        weights = self.checkpoint.convert_experts(layer_number(path), adapt, device=device, **settings)
        if weights.w2.shape != shape:
            raise InvalidInputError(f"{path} has E, H and I of {list(shape)}, but the checkpoint has {weights.sizes()}")
        return weights

    def _other_tensors(self) -> tuple[dict[str, Deferred], set[str]]:
        """Returns all that transformers loads, and the names of those that are decoded from quantized linears."""
        checkpoint, linears = self.checkpoint, self.checkpoint.quantized_linears()
        groups = [*linears.values(), *(checkpoint.expert_names(layer_number(path)) for path in self.paths)]
        ours = set().union(*groups)
        rest = {name: Deferred(partial(self._copy, name)) for name in checkpoint.tensors if name not in ours}
        decoded = {f"{module}.weight": Deferred(partial(checkpoint.decode, module, self.dtype)) for module in linears}
        return rest | decoded, set(decoded)

    def _copy(self, name: str) -> Tensor:
        tensor = self.checkpoint.tensors[name]
        if name.endswith(("qweight", "weight_packed")) or tensor.dtype in (torch.float8_e4m3fn, torch.int8):
            raise UnsupportedError(f"the tensor {name} is quantized, but is of no layer that we read")
        return tensor.clone()  # A view would keep the experts' pages mapped too.


def _open(files: list[str] | None) -> Checkpoint:
    """Opens the folder of the files that transformers has found, if they are the ones that we would read there."""
    if not files:
        raise UnsupportedError("packed experts are read from safetensors files, not from a state_dict")
    checkpoint = Checkpoint.open(os.path.dirname(os.path.abspath(files[0])))
    assert isinstance(checkpoint.source, Files)
    if os.path.basename(files[0]) not in checkpoint.source.file_of.values():
        raise UnsupportedError(f"packed experts are read from a folder's main safetensors files, not from {files[0]}")
    return checkpoint


def _trim_heap() -> None:
    """Gives back the freed temporaries, which glibc keeps where they lie between packed tensors."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def offload(tensors: dict[str, Tensor], folder: str, index: dict[str, Any]) -> None:
    from accelerate.utils import offload_weight  # `device_map` needs it, and we don't.

    for name, tensor in tensors.items():
        offload_weight(tensor.detach(), name, folder, index)
