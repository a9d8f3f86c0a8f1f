"""The shipped random layers."""

from moe_dispatch.testing.suite.test_random import test_random_layers  # noqa: F401
