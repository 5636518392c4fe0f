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

    def across(self, value: float) -> str:
        return f"{self.percent(value):.2f}%"

    def down(self, value: float) -> str:
        return f"{100 - self.percent(value):.2f}%"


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


def legend(**meanings: str) -> Html:
    """Here and below, a keyword is the CSS class of a mark."""
    keys = (tag("span", "", tag("i", css), text) for css, text in meanings.items())
    return tag("p", "legend", keys)


def bars(largest: float, **values: float) -> Html:
    """Thin horizontal bars, one below the other."""
    thickness, rects = 8 if len(values) == 1 else 6, []
    for i, (css, value) in enumerate(values.items()):
        if value > 0:
            top, width = i * (thickness + 2), f"{max(100 * value / largest, 0.4):.2f}%"
            rects.append(tag("rect", css, y=top, height=thickness, rx=2, width=width))
    return tag("svg", "bars", rects, height=len(values) * (thickness + 2) - 2, aria_hidden="true")


def plot(
    title: str, y: PlotAxis, x: PlotAxis | None, caption: str, height: int, *marks: Child
) -> Html:
    grid = []
    for tick in y.ticks:
        level = y.down(tick)
        grid.append(tag("line", "grid", x1=0, x2="100%", y1=level, y2=level))
        grid.append(tag("text", "tick end", y.label(tick), x=-8, y=level, dy=4))
    if x is not None:
        for i, tick in enumerate(x.ticks):
            css = "tick middle odd" if i % 2 else "tick middle"  # narrow windows drop the odd
            grid.append(tag("text", css, x.label(tick), x=x.across(tick), y="100%", dy=18))
    heading = f"{title}, on a logarithmic scale" if y.log else title
    drawing = tag("svg", "", grid, marks, height=height, role="img", aria_label=title)
    parts = tag("figcaption", "", heading), tag("div", "frame", drawing)
    return tag("figure", "with-ticks" if x else "", parts, caption and tag("p", "axis", caption))


def column_chart(y: PlotAxis, **series: Sequence[float]) -> Html:
    """A column for each value, each series as one path, which stays light with thousands."""
    count = max(map(len, series.values()))
    width = 0.8 if count <= 200 else 1

    def outline(values: Sequence[float]) -> str:
        heights = ((i, max(y.percent(value), 0.8)) for i, value in enumerate(values) if value > 0)
        return "".join(f"M{i} 100v-{height:.1f}h{width}V100z" for i, height in heights)

    paths = (tag("path", css, d=outline(values)) for css, values in series.items())
    return tag("svg", "", paths, viewBox=f"0 0 {count} 100", preserveAspectRatio="none")


def bar_rows(css: str, header: Sequence[str], rows: Iterable[Sequence[Child]]) -> Html:
    """A label, then cells of bars. In a narrow window the label goes above them."""
    head = tag("div", "row head", (tag("div", "", text) for text in header))
    body = (tag("div", "row", (tag("div", "", cell) for cell in row)) for row in rows)
    return tag("div", f"rows {css}", head, body)


def with_figure(drawing: Child, figure: Child) -> Html:
    return tag("div", "measured", drawing, tag("span", "", figure))
