"""The terminal view of `inspect` and `compare`: labelled lines and tables."""

from collections.abc import Iterator, Mapping, Sequence

from jitcore.examine.comparison import ModelComparison
from jitcore.examine.contents import Contents, Port
from jitcore.report import wording
from jitcore.report.terminal import change_line, note_lines, under_one_label
from jitcore.support.text import (
    NOT_COMPARED,
    Line,
    bracketed,
    columns,
    counted,
    human_bytes,
    shortened,
)

_MOST_PORTS, _MOST_OPERATORS, _MOST_ROWS, _MOST_NAMES = 6, 12, 8, 3
_NAME_WIDTH = 36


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


def comparison_lines(comparison: ModelComparison) -> Iterator[Line]:
    a, b, found = comparison.a, comparison.b, comparison.found
    yield change_line(wording.size_change(a.bytes, b.bytes))
    yield "Error", error_text(comparison)
    if found.reason is None:
        yield "Compared", f"on {found.description}"
    if found.latency:
        yield change_line(wording.latency_change(found.latency))
    if a.format == b.format == "onnx":
        yield change_line(wording.node_change(a.nodes, b.nodes))
    for label, names in (("Only in A", found.only_in_a), ("Only in B", found.only_in_b)):
        if names:
            shown = ", ".join(shortened(name, _NAME_WIDTH) for name in names[:_MOST_NAMES])
            yield label, shown + _and_more(len(names) - _MOST_NAMES)
    yield from note_lines(found.notes)


def error_text(comparison: ModelComparison) -> str:
    found, kind = comparison.found, _compared_kind(comparison)
    if found.reason is not None:
        return f"{NOT_COMPARED}: {wording.reason_and_remedy(found.reason, found.remedy, 'compare')}"
    differences, parts = found.differences, []
    if partial := sum(item.problem is not None for item in differences):
        parts.append(f"{partial:,} of {counted(len(differences), kind)} {NOT_COMPARED} in full")
    if found.rel_l2 is not None:
        where = f" in the worst {'other ' * bool(partial)}{kind}" if len(differences) > 1 else ""
        parts.append(f"{found.rel_l2:.3g} relative L2{where}")
    if changed := [item.mismatch for item in differences if item.mismatch is not None]:
        parts.append(f"{max(changed):.1%} of discrete values differ")
    return "; ".join(parts)


def difference_table(comparison: ModelComparison) -> list[str]:
    """The worst outputs or tensors."""
    every = comparison.found.differences
    if not (shown := every[:_MOST_ROWS]):
        return []
    headings, *cells = wording.error_cells(list(map(vars, shown)))
    rows = [
        (shortened(item.name, _NAME_WIDTH), *figures, item.problem or "")
        for item, figures in zip(shown, cells, strict=True)
    ]
    header = (_compared_kind(comparison), *headings, "")
    return [*columns([header, *rows], f"<{'>' * len(headings)}<"), *_rest(every, shown)]


def _compared_kind(comparison: ModelComparison) -> str:
    return "output" if comparison.a.format == "onnx" else "tensor"


def _ports(label: str, ports: Sequence[Port]) -> list[Line]:
    shown = sorted(ports, key=lambda port: port.has_default)[:_MOST_PORTS]
    return under_one_label(label, [*map(_port_text, shown), *_rest(ports, shown)])


def _port_text(port: Port) -> str:
    dims = ("?" if dim is None else dim for dim in port.shape or ())
    shape = "" if port.shape is None else bracketed(dims)
    default = ", with a default" if port.has_default else ""
    return f"{shortened(port.name, 100)}: {port.type}{shape}{default}"


def _rest(every: Sequence[object], shown: Sequence[object]) -> list[str]:
    hidden = len(every) - len(shown)
    return [f"and {hidden:,} more; --json lists all"] if hidden else []


def _operators(counts: Mapping[str, int]) -> str:
    """Those outside the standard domain decide where a model runs, so they come first."""
    names = sorted(counts, key=lambda name: "." not in name)[:_MOST_OPERATORS]
    shown = ", ".join(f"{shortened(name, 50)} {counts[name]:,}" for name in names)
    return shown + _and_more(len(counts) - len(names))


def _and_more(count: int) -> str:
    return f" and {count:,} more" if count > 0 else ""
