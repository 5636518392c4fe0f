"""A report as one HTML page, with no script and nothing to fetch: cards, then sections."""

import json
import os
from collections.abc import Iterator
from functools import partial
from importlib import resources
from pathlib import Path

import onnx_ir as ir

from jitcore.config import Config
from jitcore.graph.stored import stored_tensors
from jitcore.io.hub import is_hub_address
from jitcore.report import wording
from jitcore.report.measurements import Measurements
from jitcore.report.next_steps import next_steps
from jitcore.report.page import graph, search, tensors
from jitcore.report.page.cards import cards
from jitcore.report.page.markup import Html, first_few, folded, name, section, tag, with_flags
from jitcore.report.result import Result
from jitcore.support.text import NOT_VERIFIED
from jitcore.support.version import __version__

_MOST_NOTES = 6
_HEAD = Html(
    '<meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)


def report_page(result: Result, model: str, output: Path) -> str:
    """The page names the files but not their folders, since it is made to be passed on."""
    report = result.report
    source = model if is_hub_address(model) else _last_part(model)
    style = resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    title = tag("title", "", f"{source}: jitcore report")
    body = tag(
        "main",
        "",
        _header(report, source, _last_part(output)),
        tag("div", "cards", cards(report)),
        _advice(report),
        search.budget_search(report),
        _tensors(result),
        graph.operators(report),
        graph.outputs(report),
        graph.passes(report),
        tag("footer", "", _settings(report.config), f"Measured by jitcore {__version__}."),
    )
    head = tag("head", "", _HEAD, title, tag("style", "", Html(style)))
    return f"<!doctype html>\n{tag('html', '', head, tag('body', '', body), lang='en')}\n"


def _last_part(path: str | Path) -> str:
    return Path(os.path.normpath(Path(path).absolute())).name


def _header(report: Measurements, source: str, output: str) -> Html:
    check, kind = report.verification, wording.lossy_or_lossless(report)
    if check.verified:
        css, word, rest = "good", "Verified", f" on {check.brief_description}"
    else:
        cause = wording.reason_and_remedy(check.reason, check.remedy, "verify")
        css, word, rest = "warning", NOT_VERIFIED, f": {cause}"
    return tag(
        "header",
        "",
        tag("p", "brand", tag("b", "", "jitcore"), f" · {kind} optimization"),
        tag("h1", "", name(source), tag("span", "", " → "), name(output)),
        tag("p", f"status {css}", tag("b", "", word), rest),
    )


def _advice(report: Measurements) -> Iterator[Html]:
    methods = (f"{cost.label} is the {cost.method}." for cost in wording.running_costs(report))
    notes = [*wording.all_notes(report), *methods]
    for title, texts in (("What to try next", next_steps(report)), ("Notes", notes)):
        if items := [tag("li", "", with_flags(text)) for text in texts]:
            yield section(title, None, first_few(items, _MOST_NOTES, partial(tag, "ul", "")))


def _tensors(result: Result) -> Html | None:
    if result.report.tensors:
        return tensors.compressed_tensors(
            result.report.tensors, wording.weights_text(result.report)
        )
    if isinstance(result.model, ir.Model):
        return tensors.unchanged_tensors(list(stored_tensors(result.model)))
    return None


def _settings(config: Config) -> Html | None:
    usual = Config().to_dict()
    chosen = {key: value for key, value in config.to_dict().items() if value != usual[key]}
    text = tag("code", "", json.dumps(chosen, ensure_ascii=False))
    return (
        folded("The settings that differ from the defaults, for --config", text) if chosen else None
    )
