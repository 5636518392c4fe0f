"""The contents of a model and the comparison of two, as labelled lines and tables."""

from collections.abc import Iterator, Mapping, Sequence

from jitcore.examine.comparison import Comparison
from jitcore.examine.contents import Contents, Port
from jitcore.examine.differences import Difference
from jitcore.examine.findings import Findings
from jitcore.report.summary import Line, grouped, latency_text
from jitcore.support.text import bracketed, change_in_size, columns, counted, human_bytes, shortened

_MOST_PORTS, _MOST_OPERATORS, _MOST_ROWS, _MOST_NAMES = 6, 12, 8, 3
_NAME_WIDTH = 36
_FIGURES = {
    "rel_l2": ("rel. L2", ".3g"),
    "max_abs_error": ("max abs", ".3g"),
    "mismatch": ("changed", ".1%"),
    "kl": ("KL", ".3g"),
    "top1": ("top-1 diff", ".1%"),
}


def contents_lines(contents: Contents) -> Iterator[Line]:
    if contents.format == "safetensors":
        yield "Format", f"safetensors, {counted(contents.shards, 'file')}"
    else:
        maker = f", from {shortened(contents.producer, 50)}" if contents.producer else ""
        yield "Format", f"ONNX, IR version {contents.ir_version}{maker}"
        yield "Opsets", ", ".join(f"{domain} {n}" for domain, n in contents.opsets.items())
    in_tensors = sum(contents.bytes_by_type.values())
    tensors = f"{human_bytes(in_tensors)} in {counted(len(contents.tensors), 'tensor')}"
    yield "Size", f"{human_bytes(contents.bytes)}, with {tensors}"
    if in_tensors:
        sizes = contents.bytes_by_type.items()
        yield "Types", ", ".join(f"{name} {human_bytes(size)}" for name, size in sizes)
    yield from _ports("Inputs", contents.inputs)
    yield from _ports("Outputs", contents.outputs)
    if contents.nodes:
        functions = f", and {counted(contents.functions, 'function')}" * bool(contents.functions)
        yield "Nodes", f"{contents.nodes:,}{functions}"
        yield "Operators", _operators(contents.operators)


def largest_tensors(contents: Contents) -> list[str]:
    rows = [
        (
            shortened(tensor.name, _NAME_WIDTH),
            tensor.dtype,
            bracketed(tensor.shape),
            human_bytes(tensor.bytes),
            f"{tensor.bytes / contents.bytes:.1%}",
        )
        for tensor in contents.tensors[:_MOST_ROWS]
    ]
    header = ("largest tensors", "type", "shape", "bytes", "share")
    return columns([header, *rows], "<<<>>") if rows else []


def comparison_lines(comparison: Comparison) -> Iterator[Line]:
    a, b, found = comparison.a, comparison.b, comparison.findings
    yield "Size", change_in_size(a.bytes, b.bytes)
    yield "Error", error_text(comparison)
    if found.reason is None:
        yield "Compared", f"on {found.description}"
    if found.latency:
        yield "Latency", latency_text(found.latency)
    if a.format == b.format == "onnx":
        yield "Nodes", f"{a.nodes:,} -> {b.nodes:,}"
    for label, names in (("Only in A", found.only_in_a), ("Only in B", found.only_in_b)):
        if names:
            shown = ", ".join(shortened(name, _NAME_WIDTH) for name in names[:_MOST_NAMES])
            yield label, shown + _and_more(len(names) - _MOST_NAMES)
    for note in grouped(found.notes):
        yield "Note", note


def error_text(comparison: Comparison) -> str:
    found = comparison.findings
    if found.reason is None:
        return _error(found, "output" if comparison.a.format == "onnx" else "tensor")
    remedy = f" To compare, {found.remedy}." if found.remedy else ""
    return f"NOT COMPARED: {found.reason.rstrip('.')}.{remedy}"


def difference_table(comparison: Comparison) -> list[str]:
    """The worst, with only the columns that apply to them."""
    every = comparison.findings.differences
    shown = every[:_MOST_ROWS]
    if not shown:
        return []
    keys = [key for key in _FIGURES if any(getattr(item, key) is not None for item in shown)]
    kind = "output" if comparison.a.format == "onnx" else "tensor"
    header = [kind, *(_FIGURES[key][0] for key in keys), ""]
    rows = [
        [
            shortened(item.name, _NAME_WIDTH),
            *(_figure(item, key) for key in keys),
            item.problem or "",
        ]
        for item in shown
    ]
    lines = columns([header, *rows], f"<{'>' * len(keys)}<")
    hidden = len(every) - len(shown)
    return [*lines, f"and {hidden:,} more; --json lists all"] if hidden else lines


def _error(found: Findings, kind: str) -> str:
    differences, parts = found.differences, []
    if unfit := sum(item.problem is not None for item in differences):
        parts.append(f"{unfit:,} of {counted(len(differences), kind)} NOT COMPARED in full")
    if found.rel_l2 is not None:
        where = f" in the worst {'other ' * bool(unfit)}{kind}" if len(differences) > 1 else ""
        parts.append(f"{found.rel_l2:.3g} relative L2{where}")
    if changed := [item.mismatch for item in differences if item.mismatch is not None]:
        parts.append(f"{max(changed):.1%} of discrete values differ")
    return "; ".join(parts)


def _figure(item: Difference, key: str) -> str:
    value = getattr(item, key)
    return "-" if value is None else format(value, _FIGURES[key][1])


def _ports(label: str, ports: Sequence[Port]) -> Iterator[Line]:
    shown = sorted(ports, key=lambda port: port.has_default)[:_MOST_PORTS]
    for number, port in enumerate(shown):
        dims = ("?" if dim is None else dim for dim in port.shape or ())
        shape = "" if port.shape is None else bracketed(dims)
        default = ", with a default" * port.has_default
        yield "" if number else label, f"{shortened(port.name, 100)}: {port.type}{shape}{default}"
    if len(ports) > len(shown):
        yield "", f"and {len(ports) - len(shown):,} more; --json lists all"


def _operators(counts: Mapping[str, int]) -> str:
    """Those outside the standard domain decide where a model runs, so they come first."""
    names = sorted(counts, key=lambda name: "." not in name)[:_MOST_OPERATORS]
    shown = ", ".join(f"{shortened(name, 50)} {counts[name]:,}" for name in names)
    return shown + _and_more(len(counts) - len(names))


def _and_more(count: int) -> str:
    return f" and {count:,} more" if count > 0 else ""
