"""The cards at the top of the page, one for each headline figure."""

from collections.abc import Iterator

from jitcore.report import wording
from jitcore.report.measurements import Measurements, tensor_errors
from jitcore.report.page.markup import Child, Html, tag
from jitcore.report.page.plots import bars, before_and_after


def cards(report: Measurements) -> Iterator[Html]:
    yield _change_card(wording.size_change(report.bytes_before, report.bytes_after))
    yield _error_card(report)
    yield from map(_change_card, wording.running_costs(report))
    if report.nodes_before:
        yield _change_card(wording.node_change(report.nodes_before, report.nodes_after))
    else:
        count = len(report.tensors)
        done = sum(tensor.reason is None for tensor in report.tensors)
        drawing = before_and_after(count, count, done)
        yield _card("Compressed", f"{done:,}", f"of {count:,} tensors", drawing)


def _change_card(change: wording.Change) -> Html:
    before, after = change.before, change.after
    detail = ", ".join(filter(None, (f"from {change.show(before)}", change.ratio)))
    drawing = before_and_after(max(before, after), before, after)
    return _card(change.label, change.show(after), detail, drawing)


def _error_card(report: Measurements) -> Html:
    budget, error = report.config.max_error, report.verification.error
    if budget is not None and error is not None:
        detail = f"of a budget of {budget:g}, by {wording.metric_name(report)}"
        used = bars(max(budget, error), ("before", budget), ("error", error))
        return _card("Error", f"{error:.3g}", detail, used)
    if figures := wording.output_errors(report):
        first, *others = figures
        return _card("Error", first.number, ", ".join([first.meaning, *map(str, others)]))
    if errors := tensor_errors(report):
        detail = f"relative L2 in the median tensor, at most {errors.worst:.3g}"
        return _card("Error of the weights", f"{errors.median:.3g}", detail)
    return _card("Error", "?", "not measured")


def _card(label: str, figure: str, detail: str, drawing: Child = None) -> Html:
    return tag(
        "div", "card", tag("h2", "", label), tag("b", "", figure), tag("p", "", detail), drawing
    )
