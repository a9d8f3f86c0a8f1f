"""Tests `moe-dispatch tune` with stand-in timings. The results that it checks and the tables it writes are real."""

import contextlib
import json
import os
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest

import moe_dispatch
from moe_dispatch import BuildError, cli
from moe_dispatch.base import tables as configs
from moe_dispatch.base.devices import target_of
from moe_dispatch.cli import measure, runner, tune
from moe_dispatch.cli.options import find_workload
from moe_dispatch.runtime import selection
from moe_dispatch_backends.reference import TorchBackend
from moe_dispatch_backends.triton import candidates, compilers, plan, tables, tuner
from moe_dispatch_backends.triton.gemv import GemvConfig
from moe_dispatch_backends.triton.tiles import GemmConfig
from tests.support.backends import DEVICE, TritonBackend

SHAPE = {"experts": 4, "k": 2, "hidden": 64, "intermediate": 32}
CARD = replace(target_of(DEVICE), architecture="sm90" if DEVICE.type == "cpu" else target_of(DEVICE).architecture)
CARD = replace(CARD, card="Card 1")


class Timed(TorchBackend):
    """Runs the reference in `us(tokens)`, and then does `after(call)`."""

    def __init__(self, name, us, priority=10, after=lambda call: None):
        self.name, self.us, self.priority, self.after = name, us, priority, after

    def run(self, prepared, call):
        super().run(prepared, call)
        self.after(call)


def rivals(**changes):
    """Returns two backends. `short` has the higher priority, and is faster below 16 tokens."""
    return Timed("short", lambda tokens: tokens, 20), Timed("long", lambda tokens: 8 + tokens / 4, **changes)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_DISPATCH_CONFIG_DIR", str(tmp_path / "tables"))
    for name, module in list(sys.modules.items()):
        if name.startswith("moe_dispatch.") and "target_of" in vars(module):
            monkeypatch.setattr(module, "target_of", lambda device: CARD)
    return tmp_path / "tables"


@pytest.fixture
def command(folder, install, monkeypatch, capsys):
    def timer(self, backend, launch, calls, rest=0):
        return partial(
            moe_dispatch.runtime.registry.installed().backends[backend].time, launch, calls[0].problem.tokens
        )

    monkeypatch.setattr(Timed, "time", lambda self, launch, tokens: self.us(tokens), raising=False)
    monkeypatch.setattr(runner.BackendRunner, "timer", timer)

    def call(backends, *arguments, as_json=True, **shape):
        install(*backends, TorchBackend())
        flags = [word for name, size in (SHAPE | shape).items() for word in (f"--{name}", str(size))]
        monkeypatch.setattr(sys, "argv", ["moe-dispatch", "tune", *flags, *arguments, *["--json"] * as_json])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        out, errors = capsys.readouterr()
        return stopped.value.code, json.loads(out) if out and as_json else out or errors

    return call


def choices(*sizes, **shape):
    return [find_workload(**SHAPE | shape).explain(size, DEVICE).backend for size in sizes]


def test_run_uses_the_winners(command, folder):
    code, report = command(rivals(), "--tokens", "1,8,16,8192")
    assert code == 0 and report["files"] == [str(folder / "winners" / "Card_1.json")]
    assert report["results"][2] == {"tokens": 16, "us": {"short": 16, "long": 12}, "winner": "long"}
    # From 32 to 4096 nothing was measured, so priority still decides.
    assert choices(1, 15, 16, 31, 32, 8191, 8192, 10**6) == [*["short"] * 2, *["long"] * 2] * 2


def test_later_runs_add_to_the_table(command, folder):
    (folder / "winners").mkdir(parents=True)
    rules = [{"weights": {"element": "int8", "block": [1, None]}, "from_rows_per_expert": {"0": "long"}}]
    (path := folder / "winners" / "Card_1.json").write_text(json.dumps({"architecture": "sm90", "rules": rules}))
    command(rivals(), "--tokens", "48")
    command(rivals(), "--tokens", "16", hidden=32)
    code, text = command(rivals(), "--tokens", "128", as_json=False)
    assert code == 0 and f"wrote {path}" in text and "long us" in text
    assert choices(16, 47, 48, 64, 128) == ["short", "short", "long", "short", "long"]
    assert choices(16, hidden=32) == ["long"]
    table = json.loads(path.read_text())
    assert (table["format_version"], table["rules"], len(table["layers"])) == (1, rules, 2)


def test_shared_experts_count_as_the_table_counts_them(command):
    shape = {"model": "deepseek-v3", "quant": "none", "shared": True}
    command(rivals(), "deepseek-v3", "--quant", "none", "--shared", "--tokens", "16")
    assert choices(15, 16, 31, 32, **shape) == ["short", "long", "long", "short"]


def test_a_backend_that_is_wrong_at_one_size_wins_none(command):
    code, report = command(rivals(after=lambda call: call.out[40:41].mul_(1.1)), "--tokens", "32,64")
    assert code == 1 and "1 of 64 rows differ" in report["crashed"]["long"]
    assert choices(32, 64) == ["short", "short"]


def test_a_biased_backend_wins_nothing(command):
    biased = rivals(after=lambda call: call.out.mul_(1.03))
    code, report = command(biased, "--tokens", "16", "--quant", "fp8", experts=8, k=8, hidden=256, intermediate=128)
    assert code == 1 and "rows differ" in report["crashed"]["long"] and report["results"][0]["winner"] == "short"


def test_a_backend_that_writes_nothing_is_not_credited_with_the_last_result(command):
    short, idle = rivals()
    idle.run = lambda prepared, call: None
    assert "16 of 16 rows differ" in command((short, idle), "--tokens", "16")[1]["crashed"]["long"]


def test_one_backend_alone_shuts_no_other_out(command):
    code, report = command(rivals(), "--tokens", "1", "--backend", "long")
    assert (code, report["files"], choices(1)) == (0, [], ["short"])


def test_a_failed_build_leaves_the_others(command):
    def fail(target):
        raise BuildError("no compiler")

    short, unbuilt = rivals()
    unbuilt.is_compiled, unbuilt.compile = lambda target: False, fail
    code, report = command((short, unbuilt), "--tokens", "16")
    assert code == 1 and "no compiler" in report["crashed"]["long"] and report["results"][0]["winner"] == "short"


def test_what_is_refused_before_the_search(command, folder, monkeypatch):
    never = rivals(after=lambda call: pytest.fail("ran"))
    (folder / "winners").mkdir(parents=True)
    (path := folder / "winners" / "Card_1.json").write_text("{")
    assert f"{path}: can't read it as JSON" in command(never)[1] and path.read_text() == "{"
    monkeypatch.setenv("MOE_DISPATCH_CONFIG_DIR", str(path / "below a file"))
    assert "can't write tables to" in command(never)[1]
    monkeypatch.setattr(tune, "target_of", lambda device: replace(CARD, card=None))
    code, errors = command(never)
    assert code == 2 and "tune needs a GPU" in errors


def test_noise_changes_no_winner():
    times = {1: {"a": 100, "b": 110}, 2: {"a": 100, "b": 99.5}, 4: {"a": 100, "b": 110}, 8: {"a": 100, "b": 90}}
    assert tune.winners_of(times) == {1: "a", 2: "a", 4: "a", 8: "b"}


def test_writers_take_turns_and_an_interrupted_one_changes_nothing(tmp_path, monkeypatch):
    def add(key):
        configs.update_config(path, 1, lambda table: time.sleep(0.01) or table | {key: [key]})

    def interrupt(descriptor):
        raise KeyboardInterrupt

    path = tmp_path / "table.json"
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, "abcd"))
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        add("e")
    assert configs.read_config(path, 1) == {key: [key] for key in "abcd"}


FAST, WRONG, UNBUILT = (GemmConfig(32, 32, 32, 1, 4, stages) for stages in (2, 3, 4))
FAST_STRIP = GemvConfig(n=16, k=64, warps=2, stages=2, run=8)


@pytest.fixture
def triton(monkeypatch):
    """Gives the real kernels, with a few candidates. The wrong one is the fastest."""

    @contextlib.contextmanager
    def no_compilers(weights):
        def compile_soon(problem, cut):
            (future := Future()).set_result("ptxas failed" if UNBUILT in (cut.up, cut.down) else None)
            return future

        yield compile_soon

    def run(layer, call, cut=None):
        stock(layer, call, cut)
        if cut and WRONG in (cut.up, cut.down):
            call.out[-1] *= 1.1

    def us(launch, tokens):
        parts = (launch.args[1].up, launch.args[1].down) if launch.func is tuner._run else ()
        return 10 - sum({FAST: 1, FAST_STRIP: 1, WRONG: 3}.get(part, 0) for part in parts)

    stock, backend = tuner.TritonLayer.run, TritonBackend()
    backend.time, backend.build = us, lambda prepared, problem: None  # The interpreter compiles nothing.
    monkeypatch.setattr(tuner.TritonLayer, "run", run)
    monkeypatch.setattr(tuner, "compilers", no_compilers)
    monkeypatch.setattr(candidates, "gemm_configs", lambda problem, step: [WRONG, FAST, UNBUILT])
    monkeypatch.setattr(candidates, "gemv_configs", lambda problem, step: [FAST_STRIP])
    return backend


def problem(tokens):
    return find_workload(**SHAPE).explain(tokens, DEVICE).problem


def test_run_uses_the_fastest_tiles_that_are_right(command, triton, install, folder):
    install(triton)
    folder.mkdir()
    before = {tokens: plan.gemm_plan(problem(tokens)) for tokens in (2, 4096)}
    code, report = command([triton], "--tokens", "1,8")
    assert code == 0 and [search["part"] for search in report["searches"]] == ["up", "down"] * 2
    assert (report["searches"][-1]["before_us"], report["searches"][-1]["us"]) == (9, 8)
    faults = report["searches"][-1]["rejected"]
    assert "1 of 8 rows differ" in faults[str(WRONG)] and "ptxas failed" in faults[str(UNBUILT)]

    tiling, striping = plan.gemm_plan(problem(8)), plan.gemv_plan(problem(1), (False, False))
    assert (tiling.up, tiling.down, striping.up, striping.down) == (FAST, FAST, FAST_STRIP, FAST_STRIP)
    assert [tiling.source] == [striping.source] == report["files"]
    for tokens, old in before.items():
        assert (plan.gemm_plan(problem(tokens)).up, plan.gemm_plan(problem(tokens)).down) == (old.up, old.down)


def test_a_table_with_a_second_file_keeps_its_other_entries(command, triton, install, folder):
    install(triton)
    (version := folder / f"triton_{'_'.join(map(str, tables.triton_version()))}").mkdir(parents=True)
    path, old = version / tables.file_name(problem(8)), GemmConfig(16, 32, 32, 1, 4, 5, swap=True)
    for file in (path, path.with_stem(f"{path.stem}_down")):
        file.write_text(json.dumps(dict.fromkeys(("4", "99"), tables.entry(old, old) | {"waves_per_eu": 2})))
    plan.reread_tables(), selection.clear_cache()
    command([triton], "--tokens", "4")
    table = tables.read(path)
    assert table.up == table.down == {4: FAST, 99: old} and json.loads(path.read_text())["4"]["waves_per_eu"] == 2


def test_winners_only_searches_nothing(command, triton):
    code, report = command([triton, Timed("other", lambda tokens: 5)], "--tokens", "2", "--winners-only")
    assert (code, report["searches"], len(report["files"]), choices(2)) == (0, [], 1, ["other"])


def test_other_processes_compile_into_tritons_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compilers, "MAX_PROCESSES", 1)
    layer = find_workload(**SHAPE, quant="fp8")
    tiny = layer.explain(1, "sm90").problem
    cut = plan.gemv_plan(tiny, (False, False))
    with compilers.compilers(layer.make(DEVICE)) as compile_soon:
        good, bad = compile_soon(tiny, cut), compile_soon(tiny, replace(cut, up=GemvConfig(3, 64, 1, 1)))
        assert good.result() is None and "CompilationError" in bad.result()
    assert {path.stem for path in tmp_path.glob("*/*.cubin")} == {"gemv_gate_up", "gemv_down"}


@pytest.mark.parametrize("name", ["parity", "bench", "tune"])
def test_a_fault_that_ends_the_device_is_still_reported(folder, install, monkeypatch, capsys, name):
    def refuse(*arguments):
        raise RuntimeError("illegal memory access")

    def fault(call):
        monkeypatch.setattr(measure, "works", lambda device: False)
        monkeypatch.setattr(runner.BackendRunner, "calls", refuse)
        refuse()

    folder.mkdir()
    install(*rivals(priority=30, after=fault), TorchBackend())
    flags = [f"--{flag}={size}" for flag, size in SHAPE.items()]
    monkeypatch.setattr(sys, "argv", ["moe-dispatch", name, *flags, "--tokens", "1,2", "--json"])
    with pytest.raises(SystemExit, match="1"):
        cli.main()
    report = json.loads(capsys.readouterr().out)
    assert (list(report["crashed"]), report["results"]) == (["long"], [])
