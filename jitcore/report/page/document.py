"""The whole page: the headline figures, then a section for each thing that was measured."""

import json
import os
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from statistics import median

import onnx_ir as ir

import jitcore
from jitcore.config import Config
from jitcore.graph.stored import stored_tensors
from jitcore.io.hub import is_hub_address
from jitcore.report import summary
from jitcore.report.measurements import Measurements
from jitcore.report.next_steps import next_steps
from jitcore.report.page import graph, search, tensors
from jitcore.report.page.markup import Child, Html, folded, name, section, tag, with_flags
from jitcore.report.page.plots import bars
from jitcore.report.result import Result
from jitcore.support.text import human_bytes, size_ratio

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
        tag("div", "cards", _cards(report)),
        _advice(report),
        search.budget_search(report),
        _tensors(result),
        graph.operators(report),
        graph.outputs(report),
        graph.passes(report),
        tag("footer", "", _settings(report.config), f"Measured by jitcore {jitcore.__version__}."),
    )
    head = tag("head", "", _HEAD, title, tag("style", "", Html(style)))
    return f"<!doctype html>\n{tag('html', '', head, tag('body', '', body), lang='en')}\n"


def _last_part(path: str | Path) -> str:
    return Path(os.path.normpath(Path(path).absolute())).name


def _header(report: Measurements, source: str, output: str) -> Html:
    check = report.verification
    kind = "lossless" if report.precision_preserved else "lossy"
    if check.verified:
        status = tag(
            "p", "status good", tag("b", "", "Verified"), " on ", summary.inputs_text(check)
        )
    else:
        word, _, cause = summary.verdict(check).partition(":")
        status = tag("p", "status warning", tag("b", "", word), f":{cause}")
    return tag(
        "header",
        "",
        tag("p", "brand", tag("b", "", "jitcore"), f" · {kind} optimization"),
        tag("h1", "", name(source), tag("span", "", " → "), name(output)),
        status,
    )


def _cards(report: Measurements) -> Iterator[Html]:
    before, after = report.bytes_before, report.bytes_after
    sizes = f"from {human_bytes(before)}, {size_ratio(before, after)}"
    yield _card("Size", human_bytes(after), sizes, _pair(before, after))
    yield from _error_card(report)
    if latency := report.latency:
        before_ms, after_ms = map(summary.milliseconds, (latency.before_ms, latency.after_ms))
        times = f"from {before_ms}, {latency.speedup:.2f}x the speed"
        yield _card("Latency", after_ms, times, _pair(latency.before_ms, latency.after_ms))
    if report.nodes_before:
        nodes = report.nodes_before, report.nodes_after
        yield _card("Nodes", f"{nodes[1]:,}", f"from {nodes[0]:,}", _pair(*nodes))
    else:
        count = len(report.tensors)
        done = sum(tensor.reason is None for tensor in report.tensors)
        yield _card("Compressed", f"{done:,}", f"of {count:,} tensors", _pair(count, done))


def _error_card(report: Measurements) -> Iterator[Html]:
    budget, error = report.config.max_error, report.verification.error
    errors = [tensor.error for tensor in report.tensors if tensor.error is not None]
    if budget is not None and error is not None:
        detail = f"of a budget of {budget:g}, by {summary.metric_name(report)}"
        used = bars(max(budget, error), ("before", budget), ("error", error))
        yield _card("Error", f"{error:.3g}", detail, used)
    elif figures := summary.error_figures(report):
        number, _, unit = figures[0].partition(" ")
        yield _card("Error", number, ", ".join([unit, *figures[1:]]))
    elif errors:
        detail = f"relative L2 in the median tensor, at most {max(errors):.3g}"
        yield _card("Error of the weights", f"{median(errors):.3g}", detail)
    else:
        yield _card("Error", "?", "not measured")


def _card(label: str, figure: str, detail: str, drawing: Child = None) -> Html:
    return tag(
        "div", "card", tag("h2", "", label), tag("b", "", figure), tag("p", "", detail), drawing
    )


def _pair(before: float, after: float) -> Html:
    return bars(max(before, after), ("before", before), ("after", after))


def _advice(report: Measurements) -> Iterator[Html]:
    notes = [*report.notes, *report.verification.notes]
    notes += [f"Latency is the {report.latency.description}."] if report.latency else []
    for title, texts in (("What to try next", next_steps(report)), ("Notes", notes)):
        items = [tag("li", "", with_flags(text)) for text in texts]
        if items:
            listed = tag("ul", "", items[:_MOST_NOTES])
            rest = items[_MOST_NOTES:]
            more = folded(f"{len(rest):,} more", tag("ul", "", rest)) if rest else None
            yield section(title, None, listed, more)


def _tensors(result: Result) -> Html | None:
    if result.report.tensors:
        return tensors.compressed_tensors(
            result.report.tensors, summary.weights_text(result.report)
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
