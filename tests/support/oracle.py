"""The former home of these names."""

from moe_dispatch.testing.suite.checks import *  # noqa: F403
