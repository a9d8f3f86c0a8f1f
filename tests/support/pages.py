"""The examples, links and anchors of a Markdown page."""

import re
from dataclasses import dataclass
from itertools import pairwise
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

NOTE = re.compile(r"<!-- (given|needs): (.+?) -->")


@dataclass
class Example:
    code: str  # after blank lines, so that a traceback gives the page's line numbers
    given: list[str]
    needs: list[str]


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def examples(page):
    """Each Python block, with the notes in the comments right above it."""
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


def anchors(page):
    """As GitHub makes them from the headings."""
    found = set()
    for opening, title in pairwise(tokens(page)):
        if opening.type == "heading_open":
            text = "".join(part.content for part in title.children)
            name = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            found.add(next(a for a in (name, *(f"{name}-{n}" for n in range(1, len(found) + 1))) if a not in found))
    return found


def broken_links(page):
    for part in (part for token in tokens(page) for part in token.children or ()):
        link = part.attrs.get("href") or part.attrs.get("src")
        if link and not (url := urlsplit(link)).scheme:
            target = page.parent / unquote(url.path) if url.path else page
            if not target.exists() or (url.fragment and target.suffix == ".md" and url.fragment not in anchors(target)):
                yield link
