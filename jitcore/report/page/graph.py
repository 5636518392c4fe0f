"""The sections on the graph: its operators, the passes, and its outputs."""

from collections.abc import Iterable

from jitcore.report.measurements import Measurements
from jitcore.report.page.markup import Child, Html, folded, name, section, table, tag
from jitcore.report.page.plots import bar_rows, bars, legend, measured
from jitcore.report.summary import PASS_COLUMNS, pass_cells

_MOST_OPERATORS, _MOST_OUTPUTS = 14, 6
_OUTPUT_FIGURES = {
    "rel_l2": ("relative L2", ".3g"),
    "max_abs_error": ("largest difference", ".3g"),
    "mismatch": ("changed", ".1%"),
}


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
        return name(op), measured(bars(largest, ("before", old), ("after", new)), figure)

    rest = order[_MOST_OPERATORS:]
    decoding = " Decoding compressed weights adds nodes." if _adds_nodes(report) else ""
    return section(
        "Operators",
        f"{report.nodes_before:,} nodes before and {report.nodes_after:,} after.{decoding}",
        legend(("before", "before"), ("after", "after")),
        rows(order[:_MOST_OPERATORS]),
        folded(f"{len(rest):,} more", rows(rest)) if rest else None,
    )


def outputs(report: Measurements) -> Html | None:
    check = report.verification
    if not check.verified:
        return None
    order = sorted(check.outputs.items(), key=lambda item: -(item[1]["rel_l2"] or 0))
    keys = [key for key in _OUTPUT_FIGURES if any(item[key] is not None for _, item in order)]
    header = ("output", *(_OUTPUT_FIGURES[key][0] for key in keys))
    rows = [(name(output), *(_figure(item[key], key) for key in keys)) for output, item in order]
    alignments, rest = "<" + ">" * len(keys), rows[_MOST_OUTPUTS:]
    return section(
        "Outputs",
        f"Both models ran in onnxruntime, on {check.description}.",
        table(header, rows[:_MOST_OUTPUTS], alignments),
        folded(f"{len(rest):,} more", table(header, rest, alignments)) if rest else None,
    )


def passes(report: Measurements) -> Html:
    ran = [pass_cells(item) for item in report.passes if item.applied]
    idle = [f"{item.name} ({item.reason})" for item in report.passes if not item.applied]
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
        tag("p", "aside", f"Not run: {', '.join(idle)}.") if idle else None,
        folded("The rules that fired", fired) if rules else None,
    )


def _figure(value: float | None, key: str) -> str:
    return "" if value is None else format(value, _OUTPUT_FIGURES[key][1])


def _adds_nodes(report: Measurements) -> bool:
    compression = (item for item in report.passes if item.name == "weight_compression")
    return any(item.nodes_after > item.nodes_before for item in compression)
