"""Inline SVG. Places are percentages, so a plot fits any width while its text keeps its size."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from jitcore.report.page.markup import Child, Html, tag
from jitcore.support.text import human_bytes

bytes_label = partial(human_bytes, spec=".5g")  # enough digits to tell close ticks apart

_TICKS = 4
_LOG_BEYOND = 50  # the ratio of values that a linear axis no longer tells apart


@dataclass(frozen=True)
class PlotAxis:
    """An axis, which runs from its first tick to its last."""

    ticks: Sequence[float]
    label: Callable[[float], str]
    log: bool = False

    def percent(self, value: float) -> float:
        low, high = self.ticks[0], self.ticks[-1]
        value = min(max(value, low), high)
        if self.log:
            return 100 * (math.log(value) - math.log(low)) / (math.log(high) - math.log(low))
        return 100 * (value - low) / (high - low)


def linear_axis(values: Iterable[float], label: Callable[[float], str], *, zero: bool) -> PlotAxis:
    values = list(values)
    low, high = min([*values, 0] if zero else values), max(values)
    span = max(high - low, abs(high) / 200) or 1
    unit = 10.0 ** math.floor(math.log10(span / _TICKS))
    step = next(unit * each for each in (1, 2, 5, 10) if unit * each * (_TICKS + 1) >= span)
    first = math.floor(low / step)
    last = max(math.ceil(high / step), first + 1)
    return PlotAxis([step * count for count in range(first, last + 1)], label)


def fitting_axis(values: Iterable[float], label: Callable[[float], str]) -> PlotAxis:
    """Logarithmic where the values call for it. Zero then lies on its lower edge."""
    values = list(values)
    positive = [value for value in values if value > 0]
    if not positive or max(positive) < _LOG_BEYOND * min(positive):
        return linear_axis(values, label, zero=True)
    has_zero = len(positive) < len(values)
    low = max(math.floor(math.log10(min(positive))) - has_zero, -300)
    high = min(math.ceil(math.log10(max(positive))), 300)
    step = math.ceil((high - low) / (_TICKS + 1))
    ticks = [10.0**power for power in range(high, low - step, -step) if power > -320][::-1]
    return PlotAxis(ticks, lambda v: label(0 if has_zero and v == ticks[0] else v), log=True)


def legend(*entries: tuple[str, str]) -> Html:
    """Each entry is the class of a mark, and its meaning."""
    keys = (tag("span", "", tag("i", css), text) for css, text in entries)
    return tag("p", "legend", keys)


def bars(largest: float, *values: tuple[str, float]) -> Html:
    """Thin horizontal bars, one below the other. Each value comes with its class."""
    thickness = 8 if len(values) == 1 else 6
    rects = (
        tag(
            "rect",
            css,
            y=i * (thickness + 2),
            height=thickness,
            rx=2,
            width=f"{max(100 * value / largest, 0.4):.2f}%",
        )
        for i, (css, value) in enumerate(values)
        if value > 0
    )
    return tag("svg", "bars", rects, height=len(values) * (thickness + 2) - 2, aria_hidden="true")


def before_and_after(largest: float, before: float, after: float) -> Html:
    return bars(largest, ("before", before), ("after", after))


def plot(
    title: str, y: PlotAxis, x: PlotAxis | None, caption: str, height: int, *marks: Child
) -> Html:
    grid = []
    for tick in y.ticks:
        level = down(y, tick)
        grid.append(tag("line", "grid", x1=0, x2="100%", y1=level, y2=level))
        grid.append(tag("text", "tick end", y.label(tick), x=-8, y=level, dy=4))
    if x is not None:
        for i, tick in enumerate(x.ticks):
            css = "tick middle odd" if i % 2 else "tick middle"  # narrow windows drop the odd
            grid.append(tag("text", css, x.label(tick), x=across(x, tick), y="100%", dy=18))
    heading = f"{title}, on a logarithmic scale" if y.log else title
    return tag(
        "figure",
        "with-ticks" if x else "",
        tag("figcaption", "", heading),
        tag(
            "div", "frame", tag("svg", "", grid, marks, height=height, role="img", aria_label=title)
        ),
        caption and tag("p", "axis", caption),
    )


def column_chart(y: PlotAxis, *series: tuple[str, Sequence[float]]) -> Html:
    """A column for each value, each series as one path, which stays light with thousands."""
    count = len(series[0][1])
    width = 0.8 if count <= 200 else 1
    paths = (
        tag(
            "path",
            css,
            d="".join(
                f"M{i} 100v-{max(y.percent(value), 0.8):.1f}h{width}V100z"
                for i, value in enumerate(values)
                if value > 0
            ),
        )
        for css, values in series
    )
    return tag("svg", "", paths, viewBox=f"0 0 {count} 100", preserveAspectRatio="none")


def across(x: PlotAxis, value: float) -> str:
    return f"{x.percent(value):.2f}%"


def down(y: PlotAxis, value: float) -> str:
    return f"{100 - y.percent(value):.2f}%"


def bar_rows(css: str, header: Sequence[str], rows: Iterable[Sequence[Child]]) -> Html:
    """A label, then cells of bars. In a narrow window the label goes above them."""
    head = tag("div", "row head", (tag("div", "", text) for text in header))
    body = (tag("div", "row", (tag("div", "", cell) for cell in row)) for row in rows)
    return tag("div", f"rows {css}", head, body)


def with_figure(drawing: Child, figure: Child) -> Html:
    return tag("div", "measured", drawing, tag("span", "", figure))
