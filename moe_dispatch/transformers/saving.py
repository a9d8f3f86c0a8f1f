"""Saves a model that has packed experts."""

import copy
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion

from ..api.state import DESCRIPTION, read
from ..api.weights import ExpertWeights
from ..base.errors import InvalidInputError, UnsupportedError
from ..base.log import logger
from ..checkpoints import Checkpoint, quantization_config, write_experts
from ..checkpoints.files import CONFIG, INDEX, SINGLE
from ..checkpoints.stock import GUARD_KEY, guard
from ..checkpoints.writer import BLOCK
from .loading import find_stack, offload
from .packed import packed_modules
from .quantizer import Quantizer
from .reading import CONVERTED, layer_number, read_weights, tensor_names, uses_hook

WEIGHTS = re.compile(r"model((\.safetensors)?-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json")


def save(model: Any, folder: str | os.PathLike[str], stock: Callable[..., Any], options: dict[str, Any]) -> None:
    """Has transformers' `stock` function write into a new folder, and moves the files in when all are there."""
    target = Path(folder).resolve()
    if target.is_file():
        raise InvalidInputError(f"save_directory must be a folder, but {folder} is a file")
    if options.get("variant"):
        raise UnsupportedError("packed experts can't be saved as a variant, since all variants share one config.json")
    if not isinstance(quantizer := getattr(model, "hf_quantizer", None), Quantizer | None):
        raise UnsupportedError(
            f"{type(quantizer).__name__} has quantized other parts of this model, and a checkpoint has one method; "
            "save model.state_dict() instead"
        )
    packed, given = packed_modules(model), options.get("state_dict") or model.state_dict()
    _check_loadable(model, packed)
    _move_offloaded(model, target)
    held = tuple(f"{path}.{name}" for path in packed for name in (f"{CONVERTED}.", *tensor_names(packed[path])))
    state = {name: tensor for name, tensor in given.items() if not name.startswith(held)}
    config = model.config.to_dict()
    layers = {path.removesuffix("experts"): _weights_in(given, path, packed[path]).to("cpu") for path in packed}
    described = quantization_config(layers, config)
    mixed = len(described.get("config_groups", ())) > 1
    written = [write_experts(weights, block, config, mixed=mixed) for block, weights in layers.items()]
    for experts in written:
        state |= experts
    if _renaming_hides(model, config, written[-1]):  # One packed layer stands for all.
        options = options | {"save_original_format": False}
    plain = copy.copy(model)  # It shares all the modules.
    plain.hf_quantizer, plain.config = None, copy.deepcopy(model.config)
    plain.config.quantization_config = described
    plain.config.get_text_config().quantization_config = described  # The language model may be loaded by itself.
    patterns = [pattern for step in get_model_conversion_mapping(model) for pattern in step.source_patterns]
    is_fused = not any("experts.*" in pattern for pattern in patterns)
    has_floats = sum(map(uses_hook, model.modules())) > len(packed)

    def add_guard(path: Path) -> None:  # transformers leaves the guard's key out of a config that it writes.
        if path.exists():  # Only the main process writes.
            values = guard(json.loads(path.read_bytes()), is_fused=is_fused, has_floats=has_floats)
            path.write_text(json.dumps(values, indent=2) + "\n")
            if GUARD_KEY in values:
                logger.warning(values[GUARD_KEY])

    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=target) as temporary:
        staged = Path(temporary, target.name)  # `push_to_hub` names the repository after it.
        uploads: list[Callable[[], Any]] = []  # They wait for the guard.
        plain._upload_modified_files = lambda *given, **named: uploads.append(
            partial(model._upload_modified_files, *given, **named)
        )
        stock(plain, staged, **options | {"state_dict": state})
        add_guard(staged / CONFIG)
        for upload in uploads:
            upload()
        _move_in(staged, target)


@contextmanager
def replacing(model: Any, folder: str | os.PathLike[str]) -> Iterator[None]:
    """Removes the single file or the index of an earlier save, if transformers writes the other.

    It leaves them itself, and would then load a packed file under a config of floats.
    """

    def stamps() -> set[tuple[Path, int]]:
        return {(path, path.stat().st_mtime_ns) for name in (SINGLE, INDEX) for path in Path(folder).glob(name)}

    _move_offloaded(model, Path(folder).resolve())
    before = stamps()
    yield
    if (after := stamps()) - before:
        for path, _ in after & before:
            path.unlink(missing_ok=True)


def _move_offloaded(model: Any, target: Path) -> None:
    """Copies to the offload folder what the model reads from the target's files, which saving replaces."""
    hooks = (getattr(module, "_hf_hook", None) for module in model.modules())  # accelerate's, which share one store
    stores = (getattr(getattr(hook, "weights_map", None), "dataset", None) for hook in hooks)
    store: Any = next((store for store in stores if hasattr(store, "index")), None)
    for name, entry in list(store.index.items()) if store else ():
        if (file := entry.get("safetensors_file")) and Path(file).parent.resolve() == target:
            if store.save_folder is None:
                raise InvalidInputError(
                    f"the model reads its offloaded {name} from {file}, which this save would replace; "
                    "save to another folder, or load it with an offload_folder"
                )
            offload({name: store[name]}, store.save_folder, store.index)


def _check_loadable(model: Any, packed: Iterable[str]) -> None:
    stack = find_stack(model)
    for path in packed:
        if path.endswith(".base_layer"):
            raise UnsupportedError(f"{path} is under an adapter; save peft's model, or call its merge_and_unload()")
        if path not in stack or not BLOCK.fullmatch(path.removesuffix("experts")):
            raise UnsupportedError(f"a checkpoint has no place for {path} packed; save model.state_dict() instead")


def _weights_in(given: Mapping[str, Tensor], path: str, module: Any) -> ExpertWeights:
    """Returns the packed experts of the state, or the module's where it lacks their values, as with offloading."""
    prefix = f"{path}.{CONVERTED}."
    own = {name.removeprefix(prefix): tensor for name, tensor in given.items() if name.startswith(prefix)}
    if DESCRIPTION not in own or any(tensor.is_meta for tensor in own.values()):
        return read_weights(module)
    return read(own, torch.clone)  # Any function does for an activation that is not saved.


def _renaming_hides(model: Any, config: dict[str, Any], packed: dict[str, Tensor]) -> bool:
    """Tells whether transformers would save this layer, or one of float experts, under names that we don't read."""
    modules = {path: model.get_submodule(path) for path in find_stack(model)}
    held = (module.named_parameters(path) for path, module in modules.items() if not hasattr(module, CONVERTED))
    floats = {name: torch.empty(tensor.shape, device="meta") for name, tensor in chain(*held)}
    renamed = revert_weight_conversion(model, packed)
    try:
        checkpoint = Checkpoint(config, renamed | revert_weight_conversion(model, floats))
        for layer in {layer_number(name.rpartition("experts.")[0]) for name in packed | floats}:
            checkpoint.is_packed(layer)
    except (InvalidInputError, UnsupportedError):
        return True
    return _suffixes(renamed) != _suffixes(packed)


def _suffixes(experts: Iterable[str]) -> set[str]:
    return {name.rpartition("experts.")[2] for name in experts}


def _move_in(staged: Path, target: Path) -> None:
    """Moves the files, and removes the weights of an earlier save, which a reader might take for these."""
    names = sorted(path.name for path in staged.iterdir())
    for name in names:
        os.replace(staged / name, target / name)
    if any(map(WEIGHTS.fullmatch, names)):  # Only the main process writes.
        for path in target.iterdir():
            if WEIGHTS.fullmatch(path.name) and path.name not in names:
                path.unlink()
