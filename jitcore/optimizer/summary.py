"""A report in words and columns, for `print` and for the command."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median

from jitcore.optimizer.report import PassReport, Report
from jitcore.text import human_bytes, printable

_PASS_COLUMNS = ("pass", "removed", "modified", "saved", "seconds")


def as_text(report: Report) -> str:
    lines = [f"{label:<10}{printable(text)}" for label, text in headlines(report)]
    return "\n".join([*lines, "", *pass_table(report.passes)])


def headlines(report: Report) -> Iterator[tuple[str, str]]:
    """Labelled lines, those that matter most first."""
    before, after, check = report.bytes_before, report.bytes_after, report.verification
    share = f" ({after / before:.3f} of the original)" if before else ""
    yield "Size", f"{human_bytes(before)} -> {human_bytes(after)}{share}"
    if check.rel_l2 is not None:
        kind = "lossless" if report.precision_preserved else "lossy"
        figures = [f"{check.rel_l2:.3g} relative L2"]
        figures += [] if check.kl is None else [f"{check.kl:.3g} KL"]
        figures += [] if check.top1 is None else [f"{check.top1:.1%} of top answers differ"]
        yield "Error", f"{', '.join(figures)} ({kind})"
    if (budget := report.config.max_error) is not None and check.error is not None:
        metric = report.config.to_dict()["metric"]
        yield "Budget", f"{check.error:.3g} of {budget:g} by {metric}"
    if check.verified:
        yield "Verified", f"yes, {check.description}"
    else:
        remedy = f" To verify, {check.remedy.rstrip('.')}." if check.remedy else ""
        yield "Verified", f"NOT VERIFIED: {(check.reason or '').rstrip('.')}.{remedy}"
    if latency := report.latency:
        times = f"{latency.before_ms:.3g} ms -> {latency.after_ms:.3g} ms"
        yield "Latency", f"{times} (speed-up {latency.speedup:.2f}x), {latency.description}"
    if report.nodes_before:
        yield "Nodes", f"{report.nodes_before:,} -> {report.nodes_after:,}"
    if report.tensors:
        yield "Weights", _weights(report)
    errors = [(item.error, item.name) for item in report.tensors if item.error is not None]
    if errors and not report.nodes_before:  # without a graph, there is no other error to show
        (worst, name), middle = max(errors), median(error for error, _ in errors)
        yield "Tensors", f"{middle:.3g} relative L2 in the median, at most {worst:.3g} ({name})"
    for note in (*report.notes, *check.notes):
        yield "Note", note


def _weights(report: Report) -> str:
    formats = Counter(tensor.format for tensor in report.tensors if tensor.reason is None)
    parts = [f"{count} to {name}" for name, count in formats.items()] or ["none compressed"]
    if calibrated := sum(tensor.calibrated for tensor in report.tensors):
        parts.append(f"{calibrated} calibrated")
    if integer := sum(tensor.activations is not None for tensor in report.tensors):
        parts.append(f"{integer} with 8-bit activations")
    kept: Counter[str] = Counter()
    for tensor in report.tensors:
        if tensor.reason is not None:
            kept[tensor.reason] += tensor.bytes_after
    if kept:
        count = len(report.tensors) - formats.total()
        parts.append(f"{count} left alone ({human_bytes(kept.total())})")
        if kept.total() > report.bytes_after / 5:
            parts.append(f"mostly as: {kept.most_common(1)[0][0]}")
    return ", ".join(parts)


def pass_table(passes: Sequence[PassReport]) -> list[str]:
    width = max(len(printable(item.name)) for item in passes)

    def row(name: str, *cells: str) -> str:
        return f"{printable(name):<{width}}" + "".join(f"{cell:>11}" for cell in cells)

    lines = [row(*_PASS_COLUMNS)]
    for item in passes:
        if item.applied:
            counts = f"{item.operations_removed:,}", f"{item.operations_modified:,}"
            saved = human_bytes(item.size_reduction_bytes)
            lines.append(row(item.name, *counts, saved, f"{item.seconds:.2f}"))
        else:
            lines.append(f"{row(item.name)}    not run: {printable(item.reason or '')}")
    return lines
