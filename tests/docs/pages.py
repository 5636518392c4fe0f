"""The README and the pages under docs/, as Markdown."""

import re
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]


@cache
def _tokens(path):
    return MarkdownIt("commonmark").enable("table").parse(path.read_text(encoding="utf-8"))


def blocks(page):
    """Each fenced block's language and text, the text padded so that its lines are the page's."""
    fences = (token for token in _tokens(ROOT / page) if token.type == "fence")
    return [(token.info, "\n" * (token.map[0] + 1) + token.content) for token in fences]


def links(page):
    inline = (child for token in _tokens(ROOT / page) for child in token.children or ())
    return [token.attrs[key] for token in inline for key in ("href", "src") if key in token.attrs]


def anchors(path):
    """The headings' anchors, as GitHub makes them."""
    tokens = _tokens(path)
    titles = (tokens[i + 1].content for i, t in enumerate(tokens) if t.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}
