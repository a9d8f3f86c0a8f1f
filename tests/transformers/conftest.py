import pytest
import torch


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def on_the_reference(monkeypatch):
    monkeypatch.setenv("MOE_DISPATCH_BACKEND", "torch")
