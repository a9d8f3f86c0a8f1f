"""Sets pytest up for the suite, whoever runs it."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

MARKERS = [
    "gpu: needs an NVIDIA GPU",
    "in_turn: a format that the built-in backends take in turns without a GPU",
    "spare_format: a format that this test needs only for backends that take few",
    "xdist_group: tests that --dist loadgroup runs one at a time",
]


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("seeded")
    for variable in ("MOE_DISPATCH_BACKEND", "MOE_DISPATCH_CHECK"):
        os.environ.pop(variable, None)
    # Under xdist, or on small cases and a busy CPU, torch's threads mostly wait for each other.
    if hasattr(config, "workerinput") or not (torch.cuda.is_available() or "OMP_NUM_THREADS" in os.environ):
        torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
