"""Discovery through real entry points."""

import functools
import subprocess
import sys

import pytest

from moe_dispatch import InvalidInputError
from moe_dispatch.runtime import registry, winners
from moe_dispatch.testing.cases import make_case

MODULES = ("a_plugin", "b_plugin", "c_plugin")
PLUGIN = """
import torch, moe_dispatch
from moe_dispatch.backend import Backend, Capabilities

class Sevens(Backend):
    name, priority = "sevens", 99
    capabilities = Capabilities(architectures=None, dtypes=[torch.bfloat16])

    def run(self, prepared, call):
        call.out.fill_(7)

@moe_dispatch.hookimpl
def moe_dispatch_backends():
    return [Sevens()]
"""


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """Each source becomes a package, ahead of ours on sys.path."""

    def install(*sources, entry="mine"):
        for module, source in zip(MODULES, sources, strict=False):
            (tmp_path / f"{module}.py").write_text(source)
            (metadata := tmp_path / f"{module}-1.dist-info").mkdir()
            (metadata / "METADATA").write_text(f"Name: {module}\nVersion: 1\n")
            (metadata / "entry_points.txt").write_text(f"[moe_dispatch]\n{entry} = {module}\n")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(registry, "installed", functools.cache(registry.installed.__wrapped__))
        return registry.installed()

    yield install
    for module in MODULES:
        sys.modules.pop(module, None)


def test_a_plugin_is_found_and_chosen(install_plugin, monkeypatch):
    monkeypatch.setattr(winners, "find", lambda *_: None)  # a measured winner comes before priority
    assert next(iter(install_plugin(PLUGIN).backends)) == "sevens"
    assert (make_case().run() == 7).all()


BROKEN = {
    "import": ("import no_such_package", "No module named 'no_such_package'"),
    "syntax": ("def", "SyntaxError"),
    "exit": ("raise SystemExit('no GPU')", "SystemExit: no GPU"),
    "hook exits": (PLUGIN.replace("return [Sevens()]", "raise SystemExit(3)"), "SystemExit: 3"),
    "hook raises": (PLUGIN.replace("[Sevens()]", "1 / 0"), "ZeroDivisionError"),
    "hook misspelt": (PLUGIN.replace("moe_dispatch_backends", "moe_dispatch_backend"), "unknown hook"),
    "hook unmarked": (PLUGIN.replace("@moe_dispatch.hookimpl", ""), "no function moe_dispatch_backends marked"),
    "no return": (PLUGIN.replace("return [", "["), "must return a list of backends, got None"),
    "no list": (PLUGIN.replace("[Sevens()]", "Sevens()"), "must return a list of backends, got a a_plugin.Sevens"),
    "class": (PLUGIN.replace("[Sevens()]", "[Sevens]"), "not an instance of Backend"),
    "second is rubbish": (PLUGIN.replace("[Sevens()]", "[Sevens(), 7]"), "7 is not an instance of Backend"),
    "name in use": (PLUGIN.replace('"sevens"', '"triton"'), "'triton' is in use, by moe_dispatch_backends.triton"),
    "name twice": (PLUGIN.replace("[Sevens()]", "[Sevens(), Sevens()]"), "'sevens' is in use"),
    "name": (PLUGIN.replace('"sevens"', '"a,b"'), "Sevens.name must be one word, got 'a,b'"),
    "priority": (PLUGIN.replace("99", '"high"'), "Sevens.priority must be an integer"),
    "no capabilities": (PLUGIN.replace("capabilities =", "declared ="), "Sevens.capabilities must be"),
    "unhashable": (PLUGIN.replace("    def run", "    __hash__ = None\n    def run"), "must be hashable"),
    "text": (PLUGIN.replace("architectures=None", 'architectures="sm90"'), "architectures: Expected `array | null`"),
    "architecture": (PLUGIN.replace("None", "[90]"), "architectures: Expected `str`, got `int`"),
    "dtype": (PLUGIN.replace("torch.bfloat16", '"bf16"'), "dtypes: Expected `torch.dtype`, got `str`"),
    "format": (PLUGIN.replace("None,", 'None, formats=["fp8"],'), "formats must list Formats"),
    "none": (PLUGIN.replace("None,", "None, features=None,"), "features: Expected `array`"),
    "feature": (PLUGIN.replace("None,", 'None, features=["biases"],'), "got 'biases'"),
    "module": (PLUGIN.replace("None,", 'None, requires=["a.b"],'), "requires: Expected `str` matching"),
    "multiple": (PLUGIN.replace("None,", "None, size_multiple=0,"), "size_multiple: Expected `int` >= 1"),
}


@pytest.mark.parametrize(("source", "cause"), BROKEN.values(), ids=BROKEN)
def test_a_broken_plugin_is_reported_and_breaks_nothing(install_plugin, source, cause, caplog):
    found = install_plugin(source)
    assert cause in found.failures["mine"] and cause in caplog.text
    assert type(found.backends["triton"]).__name__ == "TritonBackend"
    assert (make_case().run() != 7).any()
    with pytest.raises(InvalidInputError, match="the plugin mine failed to load"):
        make_case().run("sevens")


@pytest.mark.parametrize("entry", ["a", "torch", "z"])
def test_a_built_in_keeps_its_name_whatever_the_order(install_plugin, entry):
    found = install_plugin(PLUGIN.replace('"sevens"', '"torch"'), entry=entry)
    assert type(found.backends["torch"]).__name__ == "TorchBackend" and list(found.failures) == [entry]


def test_plugins_of_one_name_are_each_reported(install_plugin):
    found = install_plugin("raise SystemExit", PLUGIN, PLUGIN)
    assert type(found.backends["sevens"]).__module__ == "b_plugin"
    assert list(found.failures) == ["mine", "mine (c_plugin)"] and "by b_plugin" in found.failures["mine (c_plugin)"]


def test_an_interrupt_is_not_taken_for_a_broken_plugin(install_plugin):
    with pytest.raises(KeyboardInterrupt):
        install_plugin("raise KeyboardInterrupt")


def test_importing_and_explaining_load_nothing_heavy():
    program = """
import sys, torch, moe_dispatch
w = torch.ones(2, 8, 8)
moe_dispatch.run(w[0], (w, w[..., :4]), moe_dispatch.route(w[0, :, :2], 1), "fp8")
assert moe_dispatch.explain((w, w[..., :4]), tokens=64, k=1, device="H100").backend == "triton"
print(sorted({"triton", "transformers", "click", "torch._dynamo"} & set(sys.modules)), torch.cuda.is_initialized())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "[] False\n", result.stderr
