"""These tests run beside a real engine, in a process that ../test_engines.py starts. They mock only its GPU."""

import gc
import importlib
import logging
import os
from unittest import mock

import pytest
import torch

from moe_dispatch.engines import layer

ENGINE = os.environ.get("MOE_DISPATCH_TEST_ENGINE")
collect_ignore_glob = [] if ENGINE else ["*.py"]


@pytest.fixture(scope="session")
def host():
    os.environ["MOE_DISPATCH_BACKEND"] = "torch"  # Unless a backend is named, we take no layer on a CPU.
    module = importlib.import_module(f"{__package__}.in_{ENGINE}")
    gc.freeze()  # Each collection would take a second to walk the engine's modules.
    return module


@pytest.fixture(scope="module")
def engine(host, tmp_path_factory):
    with host.started(tmp_path_factory.mktemp("ranks") / "store"), torch.no_grad():
        yield host


@pytest.fixture
def log(engine):
    """Lists the lines that we give the engine's logger."""
    from .cases import checkpoint

    lines, logger = [], logging.getLogger(f"{ENGINE}.moe_dispatch")
    with mock.patch.object(logger, "log", lambda _, message, *values: lines.append(message % values)):
        gc.collect()  # A layer that an earlier test never loaded holds the line back, and the counts with it.
        engine.Layer(checkpoint("bf16")).load(checkpoint("bf16").tensors)
        lines.clear()
        yield lines


@pytest.fixture
def calls(monkeypatch):
    """Lists the weights of each of our calls."""
    made, run = [], layer.run
    monkeypatch.setattr(
        layer, "run", lambda *arguments, **options: made.append(arguments[1]) or run(*arguments, **options)
    )
    return made
