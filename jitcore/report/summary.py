"""A report in words and columns, for `print`, for the command and for the page."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import median

from jitcore.report.measurements import Measurements, PassReport
from jitcore.report.next_steps import judges_scores, next_steps
from jitcore.support.text import change_in_size, columns, human_bytes, printable, shortened
from jitcore.verify import Latency, Verification

Line = tuple[str, str]
"""A label and its text."""

PASS_COLUMNS = ("pass", "removed", "modified", "saved", "seconds")

_QUOTED_OR_NUMBER = re.compile(r"'[^']*'|\d+(?:\.\d+)?")
_FEW_ALIKE = 2


def as_text(report: Measurements) -> str:
    pairs = [*headlines(report), *details(report), *(("Note", note) for note in notes(report))]
    lines = [f"{label:<10}{printable(text)}" for label, text in pairs]
    return "\n".join([*lines, "", *pass_table(report.passes)])


def headlines(report: Measurements) -> Iterator[Line]:
    """What matters most: size, error, verification, and what to try next."""
    check = report.verification
    yield "Size", change_in_size(report.bytes_before, report.bytes_after)
    if error := error_text(report):
        yield "Error", error
    if (budget := report.config.max_error) is not None and check.error is not None:
        plans = f", after trying {len(report.trials)} plans" if len(report.trials) > 1 else ""
        yield "Budget", f"{check.error:.3g} of {budget:g} by {metric_name(report)}{plans}"
    yield "Verified", verdict(check)
    if report.latency:
        yield "Latency", latency_text(report.latency)
    for number, step in enumerate(next_steps(report)):
        yield "" if number else "Next", step


def details(report: Measurements) -> Iterator[Line]:
    if report.nodes_before:
        yield "Nodes", f"{report.nodes_before:,} -> {report.nodes_after:,}"
    if report.tensors:
        yield "Weights", weights_text(report)


def notes(report: Measurements) -> list[str]:
    return grouped([*report.notes, *report.verification.notes])


def grouped(texts: Iterable[str]) -> list[str]:
    """A decoder has dozens of outputs, and may earn the same note for each."""
    alike = defaultdict(list)
    for text in texts:
        alike[_QUOTED_OR_NUMBER.sub("", text)].append(text)
    shown = []
    for group in alike.values():
        many = len(group) > _FEW_ALIKE
        shown += [f"{group[0]} ({len(group) - 1} more like this.)"] if many else group
    return shown


def error_text(report: Measurements) -> str | None:
    check, kind = report.verification, "lossless" if report.precision_preserved else "lossy"
    if figures := error_figures(report):
        return f"{', '.join(figures)} ({kind})"
    errors = [(item.error, item.name) for item in report.tensors if item.error is not None]
    if not errors:
        return f"none in the outputs ({kind})" if check.verified else None
    (worst, name), middle = max(errors), median(error for error, _ in errors)
    return (
        f"{middle:.3g} relative L2 in the median tensor, at most {worst:.3g} "
        f"({shortened(name, 50)})"
    )


def error_figures(report: Measurements) -> list[str]:
    """The errors of the outputs, each beginning with its number."""
    check, scores = report.verification, judges_scores(report)
    figures = [] if check.rel_l2 is None else [f"{check.rel_l2:.3g} relative L2"]
    if scores and check.kl is not None:
        figures.append(f"{check.kl:.3g} KL")
    changed = [share for item in check.outputs.values() if (share := item["mismatch"]) is not None]
    if scores and check.top1 is not None:
        figures.append(f"{check.top1:.1%} of top answers differ")
    elif changed:
        figures.append(f"{max(changed):.1%} of labels differ")
    return figures


def metric_name(report: Measurements) -> str:
    metric = report.config.metric
    return metric if isinstance(metric, str) else getattr(metric, "__name__", "a function")


def verdict(check: Verification) -> str:
    if check.verified:
        return f"yes, on {inputs_text(check)}"
    remedy = f" To verify, {check.remedy.rstrip('.')}." if check.remedy else ""
    return f"NOT VERIFIED: {(check.reason or '').rstrip('.')}.{remedy}"


def inputs_text(check: Verification) -> str:
    """Without the shapes of generated inputs, which the full report keeps."""
    return check.description.partition(" (")[0]


def latency_text(latency: Latency) -> str:
    times = f"{milliseconds(latency.before_ms)} -> {milliseconds(latency.after_ms)}"
    return f"{times} (speed-up {latency.speedup:.2f}x), {latency.description}"


def milliseconds(value: float) -> str:
    return f"{value:,.0f} ms" if value >= 100 else f"{value:.3g} ms"


def weights_text(report: Measurements) -> str:
    formats = Counter(tensor.format for tensor in report.tensors if tensor.reason is None)
    parts = [f"{count:,} to {name}" for name, count in formats.items()] or ["none compressed"]
    if calibrated := sum(tensor.calibrated for tensor in report.tensors):
        parts.append(f"{calibrated:,} calibrated")
    if integer := sum(tensor.activations is not None for tensor in report.tensors):
        parts.append(f"{integer:,} with 8-bit activations")
    kept: Counter[str] = Counter()
    for tensor in report.tensors:
        if tensor.reason is not None:
            kept[tensor.reason] += tensor.bytes_after
    if kept:
        count = len(report.tensors) - formats.total()
        parts.append(f"{count:,} left alone ({human_bytes(kept.total())})")
        if kept.total() > report.bytes_after / 5:
            parts.append(f"mostly as: {kept.most_common(1)[0][0]}")
    return ", ".join(parts)


def pass_cells(item: PassReport) -> tuple[str, ...]:
    counts = f"{item.operations_removed:,}", f"{item.operations_modified:,}"
    return item.name, *counts, human_bytes(item.size_reduction_bytes), f"{item.seconds:.2f}"


def pass_table(passes: Sequence[PassReport]) -> list[str]:
    ran = [pass_cells(item) for item in passes if item.applied]
    idle = defaultdict(list)
    for item in passes:
        if not item.applied:
            idle[item.reason].append(item.name)
    return [
        *(columns([PASS_COLUMNS, *ran], "<>>>>") if ran else []),
        *(printable(f"not run: {', '.join(names)} ({reason})") for reason, names in idle.items()),
    ]
