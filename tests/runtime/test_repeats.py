"""A call that skips the checks does what it would have done with them."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch
from torch.autograd import forward_ad

from moe_dispatch import Activation, InvalidInputError, UnsupportedError
from moe_dispatch.runtime import repeats, selection
from moe_dispatch.testing.cases import make_case, same_bits
from moe_dispatch_backends.reference import TorchBackend
from tests.support.backends import TARGET


class Binding(TorchBackend):
    """Keeps a view and binds calls, as the kernels' backends do, and counts the calls that take that way."""

    name, priority, shortcuts = "binding", 10, 0
    capabilities = replace(TorchBackend.capabilities, prepares_views=True)

    def prepare(self, weights):
        return weights

    def bind(self, prepared, call):
        blank = replace(call, hidden=None, topk_weights=None, topk_ids=None, out=None, expert_map=prepared.expert_map)

        def launch(hidden, weights, ids, out):
            self.shortcuts += 1
            self.run(prepared, replace(blank, hidden=hidden, topk_weights=weights, topk_ids=ids, out=out))

        return launch


@pytest.fixture
def binding(install):
    install(backend := Binding(), TorchBackend())
    return backend


@pytest.fixture
def case(binding):
    """It has run twice, the second time by the shortcut."""
    case = make_case(hidden=128, intermediate=128)
    assert same_bits(case.run(), case.run()) and binding.shortcuts == 1
    return case


def test_new_values_are_read(case, binding):
    case.weights.w2.data.mul_(2)
    other = case.but(hidden=-case.hidden, scores=case.scores.flip(0), ids=case.ids.flip(0))
    assert same_bits(other.run(), other.run("torch")) and binding.shortcuts == 2


def unaligned(tensor):
    return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view_as(tensor)


CHANGES = {
    "tokens": lambda case: vars(case).update(vars(case.take(slice(3)))),
    "k": lambda case: vars(case).update(scores=case.scores[:, :1].clone(), ids=case.ids[:, :1].clone()),
    "strides": lambda case: setattr(case, "hidden", case.hidden.T.contiguous().T),
    "alignment": lambda case: setattr(case, "ids", unaligned(case.ids)),
    "dtype": lambda case: setattr(case, "ids", case.ids.long()),
    "quant": lambda case: setattr(case, "quant", "fp8"),
    "factor": lambda case: case.options.update(routed_scaling_factor=2),
    "on input": lambda case: case.options.update(weight_on_input=True),
    "uncombined": lambda case: case.options.update(combine=False),
    "map": lambda case: case.options.update(expert_map=case.ids.new_tensor([1, 0, -1, 2])),
    "own map": lambda case: setattr(case.weights, "expert_map", case.ids.new_tensor([1, 0, -1, 2])),
    "activation": lambda case: setattr(case.weights, "activation", Activation("gelu")),
    "moved weights": lambda case: setattr(case.weights.w2, "data", 2 * case.weights.w2),
    "weights transposed in place": lambda case: case.weights.w2.transpose_(1, 2),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_another_call_is_not_taken_for_it(case, binding, change):
    change(case)
    wanted = case.run("torch")
    assert same_bits(case.run(), wanted) and binding.shortcuts == 1
    assert same_bits(case.run(), wanted)


def test_wrong_input_is_still_refused(case, monkeypatch):
    for wrong in (case.hidden[:, :64].contiguous(), case.hidden.half(), case.hidden[:2], None):
        with pytest.raises(InvalidInputError, match="hidden"):
            case.but(hidden=wrong).run()
    with forward_ad.dual_level(), pytest.raises(UnsupportedError, match="forward-mode"):
        case.but(hidden=forward_ad.make_dual(case.hidden, case.hidden.clone())).run()
    monkeypatch.setenv("MOE_DISPATCH_CHECK", "1")
    with pytest.raises(InvalidInputError, match="topk ids"):
        case.but(ids=case.ids + 9).run()


def test_gradients_are_still_tracked(case, binding):
    case.weights.w2.requires_grad_()
    assert case.run().requires_grad
    shortcuts = binding.shortcuts
    with torch.no_grad():
        case.run(), case.run()
    assert binding.shortcuts == shortcuts + 1 and case.run().requires_grad


def test_a_new_decision_is_followed(case, binding, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("MOE_DISPATCH_BACKEND", "torch")
        case.run()
    selection.rule_out(binding, TARGET, "is under test")
    case.run()
    assert binding.shortcuts == 1


def test_it_holds_no_tensor_and_few_calls(binding, monkeypatch):
    monkeypatch.setattr(repeats, "MAX_REPEATS_PER_STORAGE", 4)
    case = make_case()
    for factor in range(9):
        case.run(routed_scaling_factor=factor)
    assert len(repeats._repeats[case.weights.w13.untyped_storage()]) <= 4
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (case.hidden, *case.weights.tensors())]
    del case
    gc.collect()
    assert not any(storage() is not None for storage in storages)


def test_a_subclass_keeps_its_own_run(install):
    class Doubling(Binding):
        def run(self, prepared, call):
            super().run(prepared, call)
            call.out.mul_(2)

    install(backend := Doubling(), TorchBackend())
    case = make_case()
    assert all(same_bits(case.run(), 2 * case.run("torch")) for _ in range(2)) and not backend.shortcuts


def test_a_backend_that_is_ruled_out_while_it_runs_is_not_remembered(binding):
    def run_and_fall(prepared, call):
        Binding.run(binding, prepared, call)
        selection.rule_out(binding, TARGET, "is under test")

    binding.run, case = run_and_fall, make_case()
    case.run(), case.run()
    assert not binding.shortcuts


def test_a_call_that_cant_be_remembered_is_not_bound(case, binding):
    binding.bind = lambda *_: pytest.fail("it was bound")
    strided = case.hidden.repeat(1, 2)[:, : case.hidden.shape[1]]
    assert same_bits(case.but(hidden=strided).run(), case.run())


def test_tensors_without_plain_memory_take_the_long_way(case, binding):
    with pytest.raises(RuntimeError):
        case.but(hidden=torch.nested.nested_tensor([case.hidden, case.hidden])).run()
    torch.vmap(lambda hidden: case.but(hidden=hidden).run())(case.hidden[None])
    assert binding.shortcuts == 1
