"""The former home of these names."""

from moe_dispatch.testing.cases import *  # noqa: F403
from moe_dispatch.testing.suite.checks import *  # noqa: F403
