"""Holds what the manual states against the code and the recorded runs."""

import csv
import importlib
import inspect
import re
import runpy
import shlex
from dataclasses import fields
from statistics import geometric_mean

import pytest

import moe_dispatch
from moe_dispatch import ExpertWeights, ops, testing
from moe_dispatch.backend import Backend, Call, Capabilities, Problem
from moe_dispatch.checkpoints.families import FAMILIES
from moe_dispatch.cli import app
from moe_dispatch.quant.schemes import SCHEMES
from moe_dispatch.runtime import winners
from moe_dispatch_backends.triton import tables
from tests.support.pages import PAGES, ROOT, blocks, code_spans

REFERENCE = ROOT / "docs" / "reference"
API, BACKEND_API = REFERENCE / "api.md", REFERENCE / "backend-api.md"
SIGNATURES = {
    API: [
        *(getattr(moe_dispatch, name) for name in ("run", "route", "load", "ExpertWeights", "MoELayer")),
        *(getattr(ExpertWeights, name) for name in ("quantize", "dequantize", "prepare", "refresh", "shard", "to")),
    ],
    BACKEND_API: [
        *(getattr(ops, name) for name in ops.__all__ if name.islower()),
        *(method for name, method in vars(Backend).items() if inspect.isfunction(method) and name[0] != "_"),
        testing.make_case,
        testing.compare,
    ],
    REFERENCE / "formats.md": [moe_dispatch.Format],
}


def words_in_code(*pages):
    return {word for page in pages for span in code_spans(page) for word in re.findall(r"\w+", span)}


@pytest.mark.parametrize(
    ("page", "function"),
    [pytest.param(page, one, id=one.__qualname__) for page, functions in SIGNATURES.items() for one in functions],
)
def test_a_signature_is_the_codes(page, function):
    signature = inspect.signature(function)
    bare = [one.replace(annotation=one.empty) for name, one in signature.parameters.items() if name != "self"]
    wanted = function.__name__ + str(inspect.Signature(bare)).replace("'", '"')
    assert wanted in [span.removeprefix(".") for span in code_spans(page)]


@pytest.mark.parametrize("module", ["", ".backend", ".ops", ".testing"])
def test_the_reference_has_every_public_name(module):
    public = importlib.import_module(f"moe_dispatch{module}").__all__
    assert set(public) - words_in_code(*REFERENCE.glob("*.md")) == set()


@pytest.mark.parametrize(
    ("page", "names"),
    [
        (
            "reference/backend-api.md",
            [field.name for record in (Call, Capabilities, Problem) for field in fields(record)],
        ),
        ("reference/formats.md", SCHEMES),
        ("guide/checkpoints.md", FAMILIES),
        ("reference/command.md", app.commands),
    ],
)
def test_a_list_is_whole(page, names):
    assert set(names) - words_in_code(ROOT / "docs" / page) == set()


@pytest.mark.parametrize("page", PAGES)
def test_the_paths_exist(page):
    text = " ".join([*code_spans(ROOT / page), *blocks(ROOT / page, "sh")])
    paths = re.findall(r"(?<![\w/])(?:moe_dispatch|backends|benchmarks|configs|docs|tests|tools)/[\w./-]*", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("page", PAGES)
def test_the_commands_parse(page):
    for line in re.findall(r"^moe-dispatch .*", "".join(blocks(ROOT / page, "sh")), re.MULTILINE):
        _, name, *arguments = shlex.split(line, comments=True)
        assert app.commands[name].make_context(name, arguments).args == [], line


def test_the_sample_tables_load(tmp_path):
    tile_table, winner_table = tmp_path / "tiles.json", tmp_path / "winners.json"
    for path, text in zip((tile_table, winner_table), blocks(REFERENCE / "files.md", "json"), strict=True):
        path.write_text(text)
    assert tables.read(tile_table).up[16].n == 128
    assert [entry.shape for entry in winners.read(winner_table).entries] == [(32, 7168, 2048), None]


def test_what_each_backend_takes_is_what_it_declares():
    declared = runpy.run_path(str(ROOT / "tools" / "format_table.py"))["updated_page"]()
    assert "- **`triton`** has priority" in declared
    assert (REFERENCE / "support.md").read_text("utf-8") == declared, "run: python tools/format_table.py"


def test_the_speed_ups_are_those_of_the_record():
    score = runpy.run_path(str(ROOT / "benchmarks" / "score.py"))
    cells = score["score_run"](ROOT / "docs" / "results" / "h100.csv")
    speedups = [cell.speedup for cell in cells]
    headline = f"**{geometric_mean(speedups):.2f}x**"
    page = (REFERENCE / "performance.md").read_text("utf-8")
    assert f"\n\n{score['markdown'](cells)}\n\n" in page and headline in page

    readme = " ".join((ROOT / "README.md").read_text("utf-8").split())
    losses = sum(one < 1 for one in speedups)
    spread = f"from {min(speedups):.2f}x to {max(speedups):.2f}x, " + (f"with {losses} loss" if losses else "so none")
    assert headline in readme and f"{len(cells)} cells" in readme and spread in readme


@pytest.mark.parametrize("peer", ["torch_grouped_mm", "sonic_moe", "liger"])
def test_the_training_speed_ups_are_those_of_the_record(peer):
    lines = (ROOT / "docs" / "results" / "train.csv").read_text("utf-8").splitlines()
    rows = csv.DictReader(line for line in lines if not line.startswith("#"))
    times = {(row["contender"], row["workload"], row["tokens"]): float(row["us"]) for row in rows}
    speedups = [us / times["ours", *cell] for (who, *cell), us in times.items() if who == peer]
    page = (REFERENCE / "performance.md").read_text("utf-8")
    assert f"**{geometric_mean(speedups):.2f}x**" in page and f"these {len(speedups)} cells" in page


def test_the_changelog_begins_with_this_release():
    assert (
        re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.MULTILINE)[0] == moe_dispatch.__version__
    )
