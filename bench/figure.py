"""The README's figure: a few measured rows as bars, in SVG."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from xml.sax.saxutils import escape

from bench import render
from bench.results import SUBJECT, Entry

WIDTH, MARGIN, GAP = 880, 20, 80
LABEL_WIDTH, VALUE_WIDTH = 172, 90
LINE, BAR, HEADING = 22, 14, 42
# The figure has a ground of its own, since a page's theme need not be the one that it can see.
STYLE = """
svg { font: 13px system-ui, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.ground { fill: #ffffff } .peer { fill: #8c959f } .ours { fill: #0969da }
.strong { font-weight: 600 } .faint { fill: #59636e; font-size: 12px }
@media (prefers-color-scheme: dark) {
  svg { fill: #e6edf3 } .ground { fill: #0d1117 } .peer { fill: #6e7681 } .ours { fill: #4493f8 }
  .faint { fill: #9198a1 }
}
"""
Measured = Mapping[str, float]


class NothingToDraw(Exception):
    """A row of the figure has no sound result."""


def _size(figures: Measured) -> tuple[float, str]:
    error = f", error {figures['rel_l2']:#.2g}" if "rel_l2" in figures else ""
    size = render.number(figures["bytes"] / 1e6)
    return figures["bytes"], f"{size} MB{error}, {render.duration(figures['seconds'])}"


def _time(figures: Measured) -> tuple[float, str]:
    return figures["seconds"], render.duration(figures["seconds"])


@dataclass(frozen=True)
class Panel:
    """One row of a suite. `bar` gives a contender's length and its text."""

    suite: str
    row: str
    title: str
    subtitle: str
    bar: Callable[[Measured], tuple[float, str]]


COLUMNS = (
    (
        Panel(
            "models",
            "minilm, mobile preset, latency at batch 1",
            "all-MiniLM-L6-v2, --preset mobile",
            "file size, relative L2 error on real sentences, latency",
            _size,
        ),
        Panel(
            "models",
            "resnet50, mobile preset, latency at batch 1",
            "ResNet-50, --preset mobile",
            "file size, relative L2 error on real images, latency",
            _size,
        ),
    ),
    (
        Panel(
            "kernels",
            "int4, blocks of 32 down columns, 256 MB",
            "Quantizing 256 MB to int4 blocks",
            "median time",
            _time,
        ),
        Panel(
            "images",
            "8x1080x1920x3, NHWC to NCHW, normalized, float32",
            "Eight 1080p frames to normalized NCHW floats",
            "median time",
            _time,
        ),
    ),
)
ROWS = {(panel.suite, panel.row) for column in COLUMNS for panel in column}


def draw(document: Mapping[str, Any]) -> str:
    """The SVG for what `python -m bench --json` prints."""
    width = (WIDTH - 2 * MARGIN - GAP * (len(COLUMNS) - 1)) // len(COLUMNS)
    parts, top = [], MARGIN
    for panels in zip(*COLUMNS, strict=True):
        entries = [_entries(document, panel) for panel in panels]
        for index, (panel, shown) in enumerate(zip(panels, entries, strict=True)):
            left = MARGIN + index * (width + GAP)
            parts += [f'<g transform="translate({left} {top})">', *_panel(panel, shown, width)]
            parts.append("</g>")
        top += HEADING + LINE * max(map(len, entries)) + MARGIN
    facts = document["machine"]
    caption = f"Shorter is better. One run on {facts['cores']} cores: {facts['cpu']}."
    height = top + 2 * MARGIN - 8
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        f'viewBox="0 0 {WIDTH} {height}" role="img">',
        "<title>jitcore beside its peers</title>",
        f"<style>{STYLE}</style>",
        f'<rect class="ground" width="{WIDTH}" height="{height}" rx="6"/>',
        *parts,
        _text(MARGIN, top + 12, caption, "faint"),
        "</svg>",
    ]
    return "\n".join(lines) + "\n"


def _entries(document: Mapping[str, Any], panel: Panel) -> list[Entry]:
    """Every contender that ran, so that none is left out for being faster."""
    rows = (r for r in document["rows"] if (r["suite"], r["name"]) == (panel.suite, panel.row))
    entries = [Entry(**entry) for row in rows for entry in row["entries"]]
    where = f"{panel.suite}: {panel.row}"
    if faulty := [entry.name for entry in entries if entry.faulty]:
        raise NothingToDraw(f"{', '.join(faulty)} failed or disagreed in '{where}'")
    shown = [entry for entry in entries if entry.figures]
    if SUBJECT not in [entry.name for entry in shown]:
        cause = next((entry.skipped for entry in entries if entry.skipped), "it was not run")
        raise NothingToDraw(f"there is no result for '{where}': {cause}")
    return shown


def _panel(panel: Panel, entries: list[Entry], width: int) -> Iterator[str]:
    yield _text(0, 13, panel.title, "strong")
    yield _text(0, 30, panel.subtitle, "faint")
    bars = sorted(((*panel.bar(entry.figures), entry.name) for entry in entries), reverse=True)
    scale = (width - LABEL_WIDTH - VALUE_WIDTH) / bars[0][0]
    for index, (value, text, name) in enumerate(bars):
        y, length, ours = HEADING + index * LINE, value * scale, name.startswith(SUBJECT)
        weight = "strong" if ours else ""
        yield _text(0, y + BAR - 3, name, weight)
        yield (
            f'<rect class="{"ours" if ours else "peer"}" x="{LABEL_WIDTH}" y="{y}" '
            f'width="{length:.1f}" height="{BAR}"/>'
        )
        yield _text(round(LABEL_WIDTH + length + 6), y + BAR - 3, text, weight)


def _text(x: int, y: int, text: str, style: str) -> str:
    return f'<text x="{x}" y="{y}" class="{style}">{escape(text)}</text>'
