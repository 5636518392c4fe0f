"""The section on tensors: their bytes and, after compression, their errors."""

from collections.abc import Iterator, Sequence

from jitcore.compress import TensorReport
from jitcore.graph.stored import StoredTensor
from jitcore.report.measurements import left_alone
from jitcore.report.page.markup import Child, Html, folded, name, section, table, tag
from jitcore.report.page.plots import (
    bar_rows,
    bars,
    before_and_after,
    bytes_label,
    column_chart,
    fitting_axis,
    legend,
    plot,
    with_figure,
)
from jitcore.support.text import bracketed, counted, human_bytes

_LARGEST, _WORST = 8, 4
_MOST_LISTED = 5000


def compressed_tensors(tensors: Sequence[TensorReport], lead: str) -> Html:
    done = [tensor for tensor in tensors if tensor.reason is None]
    by_size = sorted(tensors, key=lambda tensor: -tensor.bytes_before)
    largest = by_size[:_LARGEST]
    worst = sorted(done, key=lambda tensor: -(tensor.error or 0))[:_WORST]
    most_error = max((tensor.error or 0 for tensor in done), default=0)
    is_long = len(tensors) > _LARGEST
    return section(
        "Tensors",
        f"Of {counted(len(tensors), 'tensor')}: {lead}.",
        legend(
            ("before", "bytes before"), ("after", "bytes after"), ("error", "relative L2 error")
        ),
        _overview(done) if len(done) > _LARGEST else None,
        _rows(f"The {_LARGEST} largest" if is_long else "Tensor", largest, most_error),
        _rows("The largest errors", worst, most_error) if set(worst) - set(largest) else None,
        _left_alone(tensors),
        _listing(by_size) if is_long else None,
    )


def unchanged_tensors(tensors: Sequence[StoredTensor]) -> Html | None:
    by_size = sorted(tensors, key=lambda tensor: -tensor.bytes)
    if not (total := sum(tensor.bytes for tensor in tensors)):
        return None
    rows = (
        (
            _label(tensor.name, f"{tensor.dtype}{bracketed(tensor.shape)}"),
            with_figure(bars(by_size[0].bytes, ("after", tensor.bytes)), human_bytes(tensor.bytes)),
        )
        for tensor in by_size[:_LARGEST]
    )
    listed = (
        (name(tensor.name), tensor.dtype, bracketed(tensor.shape), human_bytes(tensor.bytes))
        for tensor in by_size[:_MOST_LISTED]
    )
    is_long = len(tensors) > _LARGEST
    return section(
        "Tensors",
        f"The result holds {human_bytes(total)} in tensors. None was compressed.",
        bar_rows("two", (f"The {_LARGEST} largest" if is_long else "Tensor", "Bytes"), rows),
        folded(_all(len(tensors)), table(("tensor", "type", "shape", "bytes"), listed, "<<<>"))
        if is_long
        else None,
    )


def _overview(done: Sequence[TensorReport]) -> Iterator[Html]:
    before, after = [t.bytes_before for t in done], [t.bytes_after for t in done]
    errors = [tensor.error or 0 for tensor in done]
    sizes = fitting_axis([*before, *after], bytes_label)
    yield plot(
        "Bytes", sizes, None, "", 120, column_chart(sizes, ("before", before), ("after", after))
    )
    scale = fitting_axis(errors, "{:.3g}".format)
    order = f"the {len(done):,} compressed tensors, in the model's order"
    yield plot("Error", scale, None, order, 96, column_chart(scale, ("error", errors)))


def _rows(title: str, tensors: Sequence[TensorReport], most_error: float) -> Html:
    most_bytes = max(tensor.bytes_before for tensor in tensors)

    def row(tensor: TensorReport) -> tuple[Child, ...]:
        before, after = tensor.bytes_before, tensor.bytes_after
        sizes = " → ".join(dict.fromkeys(map(human_bytes, (before, after))))
        return (
            _label(tensor.name, _storage(tensor)),
            with_figure(before_and_after(most_bytes, before, after), sizes),
            with_figure(bars(most_error, ("error", tensor.error or 0)), _error(tensor)),
        )

    return bar_rows("three", (title, "Bytes", "Error"), map(row, tensors))


def _left_alone(tensors: Sequence[TensorReport]) -> Html | None:
    rows = [(why, f"{count:,}", human_bytes(size)) for why, count, size in left_alone(tensors)]
    listed = table(("reason", "tensors", "bytes"), rows, "<>>")
    return folded("Why some were left alone", listed) if rows else None


def _listing(tensors: Sequence[TensorReport]) -> Html:
    rows = (
        (
            name(t.name),
            _storage(t),
            human_bytes(t.bytes_before),
            human_bytes(t.bytes_after),
            _error(t),
        )
        for t in tensors[:_MOST_LISTED]
    )
    header = ("tensor", "stored as", "before", "after", "error")
    return folded(_all(len(tensors)), table(header, rows, "<<>>>"))


def _all(count: int) -> str:
    if count > _MOST_LISTED:
        return f"The {_MOST_LISTED:,} largest of {count:,} tensors"
    return f"All {count:,} tensors"


def _label(text: str, detail: str) -> Child:
    return name(text), tag("small", "", detail)


def _storage(tensor: TensorReport) -> str:
    if tensor.reason is not None:
        return f"{tensor.format}, left alone: {tensor.reason}"
    scales = tensor.granularity and f"per {tensor.granularity}"
    parts = (
        tensor.format,
        f"blocks of {tensor.block_size}" if tensor.block_size else scales,
        tensor.activations and f"{tensor.activations} activations",
        "calibrated" * tensor.calibrated,
    )
    return ", ".join(filter(None, parts))


def _error(tensor: TensorReport) -> str:
    return "" if tensor.error is None else f"{tensor.error:.3g}"
