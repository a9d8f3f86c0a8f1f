"""The options of quantizing, and the quantizer by which transformers knows a packed model."""

from collections.abc import Iterable
from typing import Any

import torch
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..api.weights import ExpertWeights
from ..base.errors import InvalidInputError, check_count, summary
from ..base.log import logger
from ..checkpoints import quantize_to_save
from ..quant.formats import Format
from .packed import packed_modules, unpack
from .reading import NAME, layer_number, read_weights

WAS_PACKED = "_moe_dispatch_was_packed"  # marks a model that has been dequantized


class MoEDispatchConfig(QuantizationConfigMixin):
    """A `quantization_config` that quantizes the routed experts while they load.

    group_size: the number of a row's weights that share a scale; by default the format's own.
    skip_layers: the numbers of the layers whose experts stay as they are.
    """

    def __init__(self, quant: str, *, group_size: int | None = None, skip_layers: Iterable[int] = ()) -> None:
        if isinstance(skip_layers, str) or not isinstance(skip_layers, Iterable):
            raise InvalidInputError(f"skip_layers must be a sequence of layer numbers, got {summary(skip_layers)}")
        self.quant_method, self.quant, self.group_size, self.skip_layers = NAME, quant, group_size, list(skip_layers)
        for layer in self.skip_layers:
            check_count("each of skip_layers", layer, 0)
        self.rehearse(128, 128)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **changes: Any) -> Any:
        options = {key: value for key, value in config_dict.items() if key != "quant_method"}
        return super().from_dict(options, return_unused_kwargs, **changes)

    def rehearse(self, hidden: int, intermediate: int) -> ExpertWeights:
        """Returns an expert of these sizes, converted on the meta device. It raises for options that don't fit."""
        w2 = torch.empty(1, hidden, intermediate, dtype=torch.bfloat16, device="meta")
        return ExpertWeights((w2.mT, w2.mT), w2).quantize(self.quant, group_size=self.group_size)

    def select(self, paths: Iterable[str]) -> list[str]:
        """Returns those paths of experts modules that are not skipped."""
        numbers = {path: layer_number(path) for path in paths}
        if unknown := sorted(set(self.skip_layers) - set(numbers.values())):
            raise InvalidInputError(f"skip_layers has {unknown[0]}, but the model has no experts in such a layer")
        return [path for path, number in numbers.items() if number not in self.skip_layers]

    def convert(self, weights: ExpertWeights, warned: set[Format], calibration: Any = None) -> ExpertWeights:
        """Returns the weights as the options ask. Other packed ones get a warning, if their format has had none."""
        if weights.format and not self._keeps(weights):
            if weights.format not in warned:
                logger.warning("the experts are %s, so %s rounds them a second time", weights.format, self.quant)
                warned.add(weights.format)
            weights = weights.dequantize()
        packed = weights if weights.format else quantize_to_save(weights, self.quant, self.group_size)
        return packed.quantize(self.quant, calibration=calibration)

    def _keeps(self, weights: ExpertWeights) -> bool:
        try:
            weights.scheme(self.quant)
        except InvalidInputError:
            return False
        return self.group_size is None or weights.format == self.rehearse(*weights.w2.shape[1:]).format


class Quantizer(HfQuantizer):
    """Marks a model as packed. `options` are what its experts are converted by, or None if they stay as stored."""

    def __init__(self, options: MoEDispatchConfig | None) -> None:
        super().__init__(options or QuantizationConfigMixin(NAME))
        self.options = options

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_qat_trainable(self) -> bool:
        return True  # `Trainer` then takes a model without adapters, whose float parts can learn.

    @property
    def is_compileable(self) -> bool:
        return True

    def is_serializable(self, *arguments: Any, **options: Any) -> bool:
        return True

    def mark(self, model: Any) -> None:
        model.hf_quantizer, model.is_quantized, model.quantization_method = self, True, NAME

    @torch.no_grad()
    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        for module in packed_modules(model).values():
            unpack(module, read_weights(module).dequantize(dtype))
        for part in model.modules():
            if isinstance(getattr(part, "hf_quantizer", None), Quantizer):
                self.remove_quantization_config(part)
                vars(part).pop("_weight_conversions", None)  # Those that loading used don't cover the experts.
                setattr(part, WAS_PACKED, True)
        return model.to(dtype) if dtype else model
