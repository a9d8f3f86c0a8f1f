"""Runs each page's Python blocks in order, in one namespace and an empty folder, and follows its links.

A comment right above a block says what it takes for granted, or what it needs in order to run at all:

    <!-- given: small_layer process_group -->    functions of tests/support/given.py
    <!-- needs: gpu -->                          or download; without that, the block is only compiled
"""

import os
import re
import runpy
from pathlib import Path
from unittest import mock

import huggingface_hub.constants
import pytest
import torch

from tests.support import given
from tests.support.pages import broken_links, examples

ROOT = Path(__file__).parents[2]
PAGES = [str(page.relative_to(ROOT)) for page in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))]


@pytest.fixture
def run_page(request, monkeypatch, tmp_path):
    available = {"gpu": torch.cuda.is_available(), "download": request.config.getoption("--granite")}
    monkeypatch.chdir(tmp_path)

    def run(page):
        names = {"__name__": "__main__"}
        for example in examples(page):
            code = compile(example.code, str(page), "exec")
            if all(available[need] for need in example.needs):
                monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", "download" not in example.needs)
                for name in example.given:
                    names |= getattr(given, name)(request)
                exec(code, names)
        return names

    with mock.patch.dict(os.environ):
        yield run
    torch.set_default_device(None)


@pytest.mark.parametrize("page", [page for page in PAGES[1:] if any(examples(ROOT / page))])
def test_the_examples_run(page, run_page):
    run_page(ROOT / page)


def test_the_readme_gives_a_result_and_an_explanation(run_page, capsys):
    names = run_page(ROOT / "README.md")
    assert names["out"].shape == names["hidden"].shape and names["out"].isfinite().all() and names["out"].any()
    assert re.search("backend: (triton|cutlass_fp8)", capsys.readouterr().out)


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_somewhere(page):
    assert list(broken_links(ROOT / page)) == []


def test_a_wrong_example_and_wrong_links_are_found(run_page, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# `A`, b\n# A b\n\n| [1](#a-b) [2](page.md#a-b-1) | [3](#b) ![4](no.png) |\n|-|-|\n\n"
        "```python\nzero = 0\n```\n- ```python\n  1 / zero\n  ```\n"
    )
    assert list(broken_links(page)) == ["#b", "no.png"]
    with pytest.raises(ZeroDivisionError) as error:
        run_page(page)
    assert page.read_text().splitlines()[error.traceback[-1].lineno] == "  1 / zero"


def test_the_table_of_formats_is_what_the_backends_declare():
    table = runpy.run_path(str(ROOT / "tools" / "format_table.py"))["table"]()
    assert f"\n\n{table}\n\n" in (ROOT / "docs" / "formats.md").read_text("utf-8")
