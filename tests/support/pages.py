"""Finds the examples, code, links and anchors of a Markdown page."""

import re
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2].resolve()
PAGES = [str(page.relative_to(ROOT)) for page in sorted((*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")))]
NOTE = re.compile(r"<!-- (given|needs): (.+?) -->")


@dataclass
class Example:
    code: str  # after blank lines, so that a traceback gives the page's line numbers
    given: list[str]
    needs: list[str]


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def examples(page):
    """Yields each Python block, with the notes in the comments right above it."""
    notes = {"given": [], "needs": []}
    for token in tokens(page):
        if token.type == "html_block":
            for kind, names in NOTE.findall(token.content):
                notes[kind] += names.split()
            continue
        if token.type == "fence" and token.info.startswith("py"):
            yield Example("\n" * (token.map[0] + 1) + token.content, **notes)
        else:
            assert not any(notes.values()), f"{page}: no Python block follows {notes}"
        notes = {"given": [], "needs": []}


def blocks(page, language):
    return [token.content for token in tokens(page) if token.type == "fence" and token.info == language]


def inline_parts(page):
    return [part for token in tokens(page) for part in token.children or ()]


def code_spans(page):
    return [part.content for part in inline_parts(page) if part.type == "code_inline"]


def local_links(page):
    """Yields each link within the repository: its text, the file that it leads to, and its anchor."""
    for part in inline_parts(page):
        link = part.attrs.get("href") or part.attrs.get("src")
        if link and not (url := urlsplit(link)).scheme:
            yield link, (page.parent / unquote(url.path) if url.path else page).resolve(), url.fragment


def anchors(page):
    """Returns the anchors that GitHub makes from the headings."""
    found = set()
    for opening, title in pairwise(tokens(page)):
        if opening.type == "heading_open":
            text = "".join(part.content for part in title.children)
            name = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            found.add(next(a for a in (name, *(f"{name}-{n}" for n in range(1, len(found) + 1))) if a not in found))
    return found


def broken_links(page):
    for link, target, anchor in local_links(page):
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            yield link
