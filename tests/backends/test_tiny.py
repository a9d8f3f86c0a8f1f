"""A bound call on Triton hands its binaries addresses, which the interpreter can't take."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_leaves

from moe_dispatch.testing.cases import make_case
from moe_dispatch_backends.triton.layer import TritonLayer
from moe_dispatch_backends.triton.tiny import TinyCall


@pytest.mark.parametrize("quant", [None, "fp8", "nvfp4", "w12a16"])
def test_a_repeat_gets_the_addresses_of_what_a_first_call_gets(quant, all_backends, monkeypatch):
    started, case = [], make_case(1, quant=quant, hidden=128, intermediate=128).packed()
    starter = SimpleNamespace(start=started.append, shortcut=lambda: started.append)
    monkeypatch.setattr(TritonLayer, "_starter", lambda *_: starter)
    activated = case.hidden.new_empty(1024)
    monkeypatch.setattr(TinyCall, "_new_activated", lambda *_: activated)
    outs = [case.run("triton"), case.run("triton")]

    first, repeat = (tree_leaves([(launch.grid, launch.arguments) for launch in launches]) for launches in started)
    first = [outs[1] if leaf is outs[0] else leaf for leaf in first]
    assert repeat == [leaf.data_ptr() if isinstance(leaf, torch.Tensor) else leaf for leaf in first]
