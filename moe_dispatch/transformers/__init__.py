"""Importing this module makes `experts_implementation="moe_dispatch"` work in transformers."""

try:
    from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
    from transformers.utils import is_peft_greater_or_equal
except ImportError as error:
    error.add_note("moe_dispatch.transformers needs transformers 5.17 or later: pip install 'transformers>=5.17'")
    raise

from . import overrides  # noqa: F401  Importing it installs them.
from .conversion import quantize_experts
from .hook import experts_forward
from .quantizer import MoEDispatchConfig
from .reading import NAME

if is_peft_greater_or_equal("0.22.0", accept_dev=True):
    from . import adapters  # noqa: F401  Importing it installs them.
elif is_peft_greater_or_equal("0.18.0"):  # Earlier ones don't run with transformers 5.
    from . import outdated_peft  # noqa: F401

__all__ = ["MoEDispatchConfig", "quantize_experts"]

ALL_EXPERTS_FUNCTIONS.register(NAME, experts_forward)
ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, experts_forward)
