"""What a suite hands back: figures per contender, and the goals judged on them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

SUBJECT = "jitcore"
Figures = Mapping[str, Mapping[str, float]]  # by contender, then by the figure's name


@dataclass
class Entry:
    """One contender's line. `agrees` is None where its result was not compared."""

    name: str
    figures: dict[str, float] = field(default_factory=dict)
    agrees: bool | None = None
    skipped: str | None = None
    failed: str | None = None

    @property
    def faulty(self) -> bool:
        """Whether it crashed or computed something else, which voids its figures."""
        return self.failed is not None or self.agrees is False


@dataclass(frozen=True)
class Verdict:
    """A goal's outcome. `value` and `met` are None where a figure that it needs is missing."""

    goal: str
    relation: str
    bound: float
    value: float | None
    met: bool | None


@dataclass(frozen=True)
class Goal:
    """A bound on a number that `value` derives from a row's figures."""

    text: str
    value: Callable[[Figures], float]
    relation: Literal["at least", "at most"]
    bound: float

    def judge(self, entries: Iterable[Entry]) -> Verdict:
        """Hold the entries to this goal; a wrong result wins nothing, however fast it came."""
        figures = {entry.name: entry.figures for entry in entries if not entry.faulty}
        try:
            value = self.value(figures)
        except KeyError:
            return Verdict(self.text, self.relation, self.bound, None, None)
        met = value >= self.bound if self.relation == "at least" else value <= self.bound
        return Verdict(self.text, self.relation, self.bound, value, bool(met))


@dataclass(frozen=True)
class Result:
    """A measured row."""

    entries: list[Entry]
    verdicts: list[Verdict] = field(default_factory=list)


@dataclass(frozen=True)
class Row:
    """A piece of work. Nothing is allocated or imported until `measure` is called."""

    name: str
    measure: Callable[[], Result]


def faster(other: str, times: float, *, subject: str = SUBJECT) -> Goal:
    """The goal that `subject` is at least `times` as fast as `other`."""
    return Goal(
        f"{subject}: speed over {other}",
        lambda figures: figures[other]["seconds"] / figures[subject]["seconds"],
        "at least",
        times,
    )


def within(other: str, times: float, *, subject: str = SUBJECT) -> Goal:
    """The goal that `subject` takes at most `times` the time of `other`."""
    return Goal(
        f"{subject}: time over {other}",
        lambda figures: figures[subject]["seconds"] / figures[other]["seconds"],
        "at most",
        times,
    )
