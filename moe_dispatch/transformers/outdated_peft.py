"""Stops a peft that is too old for `adapters`. It finds no parameters in packed experts, and would only warn."""

from typing import Any

import peft
from peft.tuners.tuners_utils import BaseTuner
from torch import nn

from ..base.errors import UnsupportedError
from .overrides import _wraps
from .packed import packed_modules
from .reading import tensor_names


@_wraps(BaseTuner)
def _inject_parameters(self: Any, peft_config: Any, model: nn.Module, *arguments: Any, **options: Any) -> Any:
    targets = tuple(f".{target}" for target in peft_config.target_parameters)
    for path, experts in packed_modules(model).items():
        if any(f".{path}.{name}".endswith(targets) for name in tensor_names(experts)):
            raise UnsupportedError(
                f"the adapter targets {path}, which is packed, but peft {peft.__version__} would leave it out; "
                "pip install 'peft>=0.22'"
            )
    return _inject_parameters.__wrapped__(self, peft_config, model, *arguments, **options)
