"""The sections on the graph: its operators, the passes, and its outputs."""

from collections.abc import Iterable

from jitcore.report.measurements import Measurements
from jitcore.report.page.markup import Child, Html, first_few, folded, name, section, table, tag
from jitcore.report.page.plots import bar_rows, bars, legend, with_figure
from jitcore.report.wording import PASS_COLUMNS, error_cells, idle_passes, pass_cells

_MOST_OPERATORS, _MOST_OUTPUTS = 14, 6


def operators(report: Measurements) -> Html | None:
    before, after = report.operators_before, report.operators_after
    counts = {op: (before.get(op, 0), after.get(op, 0)) for op in before | after}
    if not counts:
        return None
    order = sorted(counts, key=lambda op: -max(counts[op]))
    largest = max(counts[order[0]])

    def rows(ops: Iterable[str]) -> Html:
        return bar_rows("two tight", ("Operator", "Nodes"), map(row, ops))

    def row(op: str) -> tuple[Child, Child]:
        old, new = counts[op]
        figure = f"{old:,}" if old == new else f"{old:,} → {new:,}"
        return name(op), with_figure(bars(largest, before=old, after=new), figure)

    decoding = " Decoding compressed weights adds nodes." if _adds_nodes(report) else ""
    return section(
        "Operators",
        f"{report.nodes_before:,} nodes before and {report.nodes_after:,} after.{decoding}",
        legend(before="before", after="after"),
        first_few(order, _MOST_OPERATORS, rows),
    )


def outputs(report: Measurements) -> Html | None:
    check = report.verification
    if not check.verified:
        return None
    order = sorted(check.outputs, key=lambda output: -(check.outputs[output]["rel_l2"] or 0))
    headings, *cells = error_cells([check.outputs[output] for output in order])
    rows = [(name(output), *row) for output, row in zip(order, cells, strict=True)]
    alignments = "<" + ">" * len(headings)
    return section(
        "Outputs",
        f"Both models ran in onnxruntime, on {check.description}.",
        first_few(rows, _MOST_OUTPUTS, lambda part: table(("output", *headings), part, alignments)),
    )


def passes(report: Measurements) -> Html:
    ran = [pass_cells(item) for item in report.passes if item.applied]
    idle = idle_passes(report.passes)
    rules = [
        (name(rule), item.name, f"{count:,}")
        for item in report.passes
        for rule, count in item.rules.items()
    ]
    fired = table(("rule", "pass", "times"), rules, "<<>")
    return section(
        "Passes",
        None,
        table(PASS_COLUMNS, ran, "<>>>>") if ran else None,
        tag("p", "aside", f"Not run: {'; '.join(idle)}.") if idle else None,
        folded("The rules that fired", fired) if rules else None,
    )


def _adds_nodes(report: Measurements) -> bool:
    compression = (item for item in report.passes if item.name == "weight_compression")
    return any(item.nodes_after > item.nodes_before for item in compression)
