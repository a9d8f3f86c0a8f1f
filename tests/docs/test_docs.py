"""Runs each page's Python blocks in order, in one namespace and an empty folder, and follows its links.

A comment right above a block says what it takes for granted, or what it needs in order to run at all:

    <!-- given: small_layer process_group -->    functions of tests/support/given.py
    <!-- needs: gpu -->                          or download; without that, the block is only compiled
"""

import os
from unittest import mock

import huggingface_hub.constants
import pytest
import torch
from transformers import conversion_mapping

import moe_dispatch
from tests.support import given
from tests.support.pages import PAGES, ROOT, broken_links, examples, local_links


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


@pytest.mark.parametrize("page", [page for page in PAGES if page != "README.md" and any(examples(ROOT / page))])
def test_the_examples_run(page, run_page, monkeypatch):
    # An example registers a mapping, which would outlast it.
    conversion_mapping.get_checkpoint_conversion_mapping("granitemoe")
    known = conversion_mapping._checkpoint_conversion_mapping_cache
    monkeypatch.setattr(conversion_mapping, "_checkpoint_conversion_mapping_cache", dict(known))
    run_page(ROOT / page)


def test_the_readme_prints_the_result_of_its_layer(run_page, capsys):
    names = run_page(ROOT / "README.md")
    out, floats = names["out"], (names["w13"].float(), names["w2"].float())
    truth = moe_dispatch.run(names["hidden"].float(), floats, names["topk"], backend="torch")
    assert (out - truth).norm() < 0.1 * truth.norm()  # fp8 itself costs about 0.06.
    assert capsys.readouterr().out == f"torch.Size([64, 512]) {out[0, :4]}\n"


def test_the_readme_leads_to_every_page():
    linked = {target for _, target, _ in local_links(ROOT / "README.md")}
    assert [page for page in PAGES if ROOT / page not in linked] == ["README.md"]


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
