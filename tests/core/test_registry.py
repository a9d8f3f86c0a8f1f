"""Discovery through real entry points."""

import subprocess
import sys

import pytest

from moe_dispatch import InvalidInputError, registry
from moe_dispatch.testing.cases import make_case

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
    def install(source):
        (tmp_path / "a_plugin.py").write_text(source)
        (metadata := tmp_path / "a_plugin-1.dist-info").mkdir()
        (metadata / "METADATA").write_text("Name: a-plugin\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text("[moe_dispatch]\nmine = a_plugin\n")
        monkeypatch.syspath_prepend(tmp_path)
        found = registry.installed.__wrapped__()
        monkeypatch.setattr(registry, "installed", lambda: found)
        return found

    yield install
    sys.modules.pop("a_plugin", None)


def test_a_plugin_is_found_and_chosen(install_plugin):
    assert next(iter(install_plugin(PLUGIN).backends)) == "sevens"
    assert (make_case().run() == 7).all()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import no_such_package", "No module named 'no_such_package'"),
        (PLUGIN.replace('"sevens"', '"triton"'), "'triton' is in use"),
        (PLUGIN.replace("[Sevens()]", "[Sevens]"), "not an instance of Backend"),
        (PLUGIN.replace("moe_dispatch_backends", "moe_dispatch_backend"), "unknown hook"),
        (PLUGIN.replace("architectures=None", 'architectures="sm90"'), "architectures must be a list"),
        (PLUGIN.replace("None,", "None, features=None,"), "features must be a list"),
        (PLUGIN.replace("None,", 'None, features=["biases"],'), "got 'biases'"),
        (PLUGIN.replace("None,", 'None, requires=["a.b"],'), "requires must name top-level modules"),
        (PLUGIN.replace("None,", "None, size_multiple=0,"), "size_multiple must be an integer of at least 1"),
    ],
    ids=["import", "name", "class", "hook", "text", "none", "feature", "module", "multiple"],
)
def test_a_broken_plugin_is_reported_and_breaks_nothing(install_plugin, source, cause, caplog):
    found = install_plugin(source)
    assert cause in found.failures["mine"] and cause in caplog.text
    assert type(found.backends["triton"]).__name__ == "TritonBackend"
    assert (make_case().run() != 7).any()
    with pytest.raises(InvalidInputError, match="the plugin mine failed to load"):
        make_case().run("sevens")


def test_importing_and_explaining_load_nothing_heavy():
    program = """
import sys, torch, moe_dispatch
w = torch.ones(2, 8, 8)
moe_dispatch.run(w[0], (w, w[..., :4]), moe_dispatch.route(w[0, :, :2], 1), "fp8")
assert moe_dispatch.explain((w, w[..., :4]), tokens=64, k=1, device="H100").backend == "triton"
print(sorted({"triton", "transformers", "typer", "torch._dynamo"} & set(sys.modules)), torch.cuda.is_initialized())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "[] False\n", result.stderr
