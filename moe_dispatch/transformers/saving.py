"""Saves a model that has packed experts."""

import copy
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping

from ..base.errors import InvalidInputError, UnsupportedError
from ..base.log import logger
from ..checkpoints import quantization_config, write_experts
from .packed import packed_modules
from .quantizer import Quantizer
from .reading import CONVERTED, NAME, read_weights, tensor_names, uses_hook


def save(model: Any, folder: str | os.PathLike[str], stock: Callable[..., Any], options: dict[str, Any]) -> None:
    """Has transformers' `stock` function write into a new folder, and moves the files in when all are there."""
    target = Path(folder).resolve()
    if target.is_file():
        raise InvalidInputError(f"save_directory must be a folder, but {folder} is a file")
    if not isinstance(quantizer := getattr(model, "hf_quantizer", None), Quantizer | None):
        raise UnsupportedError(
            f"{type(quantizer).__name__} has quantized other parts of this model, and a checkpoint has one method; "
            "save model.state_dict() instead"
        )
    packed, given = packed_modules(model), options.get("state_dict") or model.state_dict()
    held = tuple(f"{path}.{name}" for path in packed for name in (f"{CONVERTED}.", *tensor_names(packed[path])))
    state = {name: tensor for name, tensor in given.items() if not name.startswith(held)}
    config, layers = model.config.to_dict(), {}
    for path, module in packed.items():
        block = path.removesuffix("experts")
        layers[block] = read_weights(module).to("cpu")
        state |= write_experts(layers[block], block, config)
    plain = copy.copy(model)  # It shares all the modules.
    plain.hf_quantizer, plain.config = None, copy.deepcopy(model.config)
    plain.config.quantization_config = described = quantization_config(layers, config)
    plain.config.get_text_config().quantization_config = described  # The language model may be loaded by itself.
    if cause := _misread_by_stock(model, described):
        logger.warning('stock transformers misreads %s; load this with experts_implementation="%s"', cause, NAME)

    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=target) as temporary:
        staged = Path(temporary, target.name)  # `push_to_hub` names the repository after it.
        stock(plain, staged, **options | {"state_dict": state})
        _move_in(staged, target, options.get("variant"))


def _misread_by_stock(model: Any, described: dict[str, Any]) -> str | None:
    """Names what transformers would load without an error, but as random or wrong experts."""
    if described["quant_method"] == NAME:
        return "this format"
    if described["quant_method"] != "compressed-tensors" or model.config.model_type.startswith("llama4"):
        return None
    patterns = [pattern for step in get_model_conversion_mapping(model) for pattern in step.source_patterns]
    if not any("experts.*" in pattern for pattern in patterns):
        return f"the packed experts of {model.config.model_type}"
    if sum(map(uses_hook, model.modules())) > len(packed_modules(model)):
        return "layers of float experts beside packed ones"
    return "nvfp4" if "nvfp4" in described["format"] else None


def _move_in(staged: Path, target: Path, variant: str | None) -> None:
    """Moves the files, and removes the weights of an earlier save, which a reader might take for these."""
    tag = re.escape(f".{variant}" if variant else "")
    weights = re.compile(rf"model{tag}(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index{tag}\.json")
    names = sorted(path.name for path in staged.iterdir())
    for name in names:
        os.replace(staged / name, target / name)
    if any(map(weights.fullmatch, names)):  # Only the main process writes.
        for path in target.iterdir():
            if weights.fullmatch(path.name) and path.name not in names:
                path.unlink()
