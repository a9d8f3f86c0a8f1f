"""What the author of a backend may use."""

from .capabilities import Backend, Capabilities
from .configs import config_dir, config_folders, read_config, update_config
from .derived import derived
from .devices import Target, target_of
from .problem import Call, Problem, RoutingRule, Tuning
from .weights import Projection

__all__ = [
    "Backend",
    "Call",
    "Capabilities",
    "Problem",
    "Projection",
    "RoutingRule",
    "Target",
    "Tuning",
    "config_dir",
    "config_folders",
    "derived",
    "read_config",
    "target_of",
    "update_config",
]
