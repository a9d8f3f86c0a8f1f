import os
import zlib

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
for variable in ("MOE_DISPATCH_BACKEND", "MOE_DISPATCH_CONFIG_DIR", "MOE_DISPATCH_CHECK"):
    os.environ.pop(variable, None)

from moe_dispatch import registry  # noqa: E402
from moe_dispatch.schemes import SCHEMES  # noqa: E402
from tests.support import backends  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--every-format", action="store_true", help="run every case in every format; slow without a GPU")
    parser.addoption("--granite", action="store_true", help="also run the tests that download a 2.7 GB model")
    parser.addoption("--granite-layer", help="a layer saved by tests/support/granite.py, for hosts without the model")


def has_its_turn(item):
    """Without a GPU, each case runs in only one of the formats that take turns."""
    parameters = dict(item.callspec.params)
    if parameters.get("backend") == "triton-sm80":  # only fp8 takes another way there
        return False
    if torch.cuda.is_available():
        return True
    quant, names = parameters.pop("quant"), [name for name in SCHEMES if name != "fp8"]
    return names[zlib.crc32(item.name.replace(quant, "").encode()) % len(names)] == quant


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--every-format"):
        items[:] = [item for item in items if not item.get_closest_marker("in_turn") or has_its_turn(item)]
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
        if item.get_closest_marker("granite") and not config.getoption("--granite"):
            item.add_marker(pytest.mark.skip(reason="downloads 2.7 GB; pass --granite"))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def install(monkeypatch):
    """Replaces the installed backends with the given ones."""

    def replace(*chosen):
        found = registry.Registry({b.name: b for b in sorted(chosen, key=lambda b: -b.priority)})
        monkeypatch.setattr(registry, "installed", lambda: found)

    return replace


@pytest.fixture
def all_backends(install):
    install(*backends.UNDER_TEST.values())
    return list(backends.UNDER_TEST)


@pytest.fixture(params=backends.UNDER_TEST)
def backend(request, all_backends):
    """The name of each backend in turn."""
    return request.param
