"""Backends that must be compiled first, and those on trial on hardware that they have never run on."""

import functools
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import moe_dispatch
from moe_dispatch import BuildError, UnsupportedError
from moe_dispatch.base import tables
from moe_dispatch.base.devices import target_of
from moe_dispatch.base.log import warn_once
from moe_dispatch.runtime import dispatch, prepare, winners
from moe_dispatch.testing.cases import make_case
from moe_dispatch.testing.suite.checks import check
from moe_dispatch_backends.reference import TorchBackend
from tests.support.backends import DEVICE

HERE = target_of(DEVICE).architecture


class Fallback(TorchBackend):
    name, priority = "fallback", 1
    capabilities = replace(TorchBackend.capabilities, features=(*TorchBackend.capabilities.features, "graph_capture"))


class Native(Fallback):
    name, priority = "native", 9

    def __init__(self, compiled=False, fails=False, lacks=None, on_trial=False, fault=lambda call: None):
        self.compiled, self.fails, self.lacks, self.fault = compiled, fails, lacks, fault
        self.capabilities = replace(self.capabilities, on_trial=[HERE] * on_trial)
        self.compiles, self.batches, self.rows = 0, [], []

    def is_compiled(self, target):
        return self.compiled

    def missing_tools(self, target):
        return self.lacks

    def compile(self, target):
        self.compiles += 1
        if self.fails:
            raise BuildError("nvcc exited with 1\nline 3: no such thing")
        self.compiled = True

    def run(self, prepared, call):
        self.batches.append(call.problem.tokens)
        self.rows.append(call.problem.rows_per_expert)
        super().run(prepared, call)
        self.fault(call)


@pytest.fixture
def native(install, monkeypatch):
    monkeypatch.setattr(tables, "config_folders", lambda user_folder: [Path(user_folder)] if user_folder else [])
    monkeypatch.setattr(winners, "entries_for", functools.cache(winners.entries_for.__wrapped__))

    def make(**state):
        warn_once.cache_clear()
        install(backend := Native(**state), Fallback(), TorchBackend())
        return backend

    return make


def test_an_unforced_run_never_compiles_and_names_the_command_once(native, caplog):
    backend = native()
    for tokens in (3, 4):
        check(case := make_case(tokens), None)
    decision = case.explain(None)
    assert (backend.compiles, backend.batches, decision.backend) == (0, [], "fallback")
    assert f"moe-dispatch build --arch {HERE}" in decision.rejected["native"]
    assert len(caplog.messages) == 1 and decision.rejected["native"] in caplog.messages[0]


@pytest.mark.parametrize("how", ["argument", "variable", "prepare"])
def test_forcing_or_preparing_compiles_and_later_calls_gain(native, how, monkeypatch):
    backend, case = native(), make_case()
    assert case.explain(None).backend == "fallback" and case.explain("native").backend == "native"
    with monkeypatch.context() as scoped:
        scoped.setenv("MOE_DISPATCH_BACKEND", "native" if how == "variable" else "")
        case.weights.prepare() if how == "prepare" else case.run("native" if how == "argument" else None)
    backend.batches.clear()
    check(case, None)
    assert (backend.compiles, backend.batches) == (1, [4])


def test_prepare_notices_the_build_of_another_process(native):
    backend, case = native(), make_case()
    assert case.explain(None).backend == "fallback"
    backend.compiled = True
    case.weights.prepare()
    assert case.explain(None).backend == "native" and backend.compiles == 0


def test_prepare_compiles_a_backend_that_wins_only_long_batches(native, tmp_path, monkeypatch):
    rule = {"weights": None, "from_rows_per_expert": {"0": "fallback", "64": "native", "65": "fallback"}}
    (tmp_path / "winners").mkdir()
    (tmp_path / "winners" / "Card.json").write_text(json.dumps({"architecture": HERE, "rules": [rule]}))
    monkeypatch.setenv("MOE_DISPATCH_CONFIG_DIR", str(tmp_path))
    monkeypatch.setattr(prepare, "target_of", lambda device: replace(target_of(device), card="Card"))
    backend = native()
    make_case().weights.prepare()
    assert backend.compiles == 1


def test_a_described_device_assumes_that_it_is_built(native):
    native(lacks="needs nvcc")
    assert moe_dispatch.explain(make_case().weights, tokens=4, k=2, device="sm90").backend == "native"


def test_without_tools_it_declines_and_says_how_to_get_them(native, caplog):
    backend, case = native(lacks="needs nvcc: install it"), make_case()
    check(case.but(weights=case.weights.prepare()), None)
    assert case.explain(None).rejected["native"] == "needs nvcc: install it"
    assert caplog.messages == ["native would be faster, but it needs nvcc: install it"]
    with pytest.raises(UnsupportedError, match="native: needs nvcc: install it"):
        case.run("native")
    assert backend.compiles == 0


def test_a_failed_build_warns_once_and_gives_way_unless_it_was_forced(native, caplog):
    backend, case = native(fails=True), make_case()
    check(case.but(weights=case.weights.prepare().prepare()), None)
    assert backend.compiles == 1 and len(caplog.messages) == 1 and "no such thing" in caplog.messages[0]
    assert case.explain(None).rejected["native"] == "failed to build (nvcc exited with 1)"
    for force in (lambda: case.run("native"), lambda: case.weights.prepare("native")):
        with pytest.raises(BuildError, match="line 3: no such thing"):
            force()


@pytest.mark.parametrize("quant", [None, "fp8"])
def test_a_backend_on_trial_is_checked_once_for_each_layer(native, quant):
    backend, case = native(compiled=True, on_trial=True), make_case(quant=quant, shared=1, bias=True)
    check(case, None), check(case, None)
    assert backend.batches == [3, 48, 200, 4, 4]
    make_case().weights.prepare()
    assert backend.batches[5:] == [3, 48, 200]


def test_each_format_and_each_layer_in_one_storage_has_its_own_trial(native):
    backend, case = native(compiled=True, on_trial=True), make_case(experts=8)
    halves = [(case.weights.w13[half], case.weights.w2[half]) for half in (slice(4), slice(4, 8))]
    for weights, quant in ((halves[0], "mxfp4"), (halves[0], "nvfp4"), (halves[1], "nvfp4"), (halves[1], "nvfp4")):
        case.but(weights=weights, quant=quant, ids=case.ids % 4).run()
    assert backend.batches == [3, 48, 200, 4] * 3 + [4]


@pytest.mark.parametrize("experts", [1, 8, 19, 128])
def test_the_trial_reaches_every_tile_however_many_experts_there_are(native, experts):
    backend = native(compiled=True, on_trial=True)
    make_case(experts=experts, k=1, hidden=16, intermediate=16).weights.prepare()
    assert list(map(round, backend.rows)) == [3, 48, 200]


def test_new_token_counts_do_not_ask_again_whether_it_is_built(native, monkeypatch):
    backend, asked = native(), []
    monkeypatch.setattr(backend, "missing_tools", asked.append)
    for tokens in range(1, 6):
        make_case(tokens, hidden=16, intermediate=16).run()
    assert len(asked) == 1


def refuse(call):
    raise UnsupportedError("did not launch")


FAULTS = {
    "one row in a long batch": lambda call: call.out[130:131].mul_(1.1),
    "NaN": lambda call: call.out[:1, :1].fill_(torch.nan),
    "no launch": refuse,
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_backend_that_fails_its_trial_declines_with_a_warning(native, fault, caplog):
    backend, case = native(compiled=True, on_trial=True, fault=fault), make_case()
    check(case, None), check(make_case(), None)
    assert 4 not in backend.batches and len(caplog.messages) == 1
    assert "failed its check against the reference" in case.explain(None).rejected["native"]
    assert case.explain("native").backend == "native"


@pytest.mark.parametrize(
    ("state", "forced", "words"), [({}, "native", "built"), ({"compiled": True, "on_trial": True}, None, "checked")]
)
def test_neither_happens_during_capture(native, state, forced, words, monkeypatch):
    backend = native(**state)
    monkeypatch.setattr(dispatch, "is_capturing", lambda device: True)
    with pytest.raises(UnsupportedError, match=rf"would have to be {words}.*warm up.*prepare"):
        make_case().run(forced)
    assert (backend.compiles, backend.batches) == (0, [])
