"""The difference between two values that should be alike, summed over batches."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from jitcore.verify.outputs import Flat, Tally, distance


@dataclass(frozen=True)
class Difference:
    """An output or tensor of A, against its counterpart in B. A figure that does not apply is None.

    `mismatch` is the share of integers or strings that changed. `problem` says what the figures
    leave out.
    """

    name: str
    name_in_b: str
    rel_l2: float | None = None
    max_abs_error: float | None = None
    mismatch: float | None = None
    kl: float | None = None
    top1: float | None = None
    problem: str | None = None


class Gauge:
    """Unlike verification, it refuses nothing: it notes what it cannot put a number on."""

    def __init__(self) -> None:
        self._tally = Tally()
        self._problem: str | None = None
        self._non_finite = 0

    def add(self, a: Flat, b: Flat) -> bool:
        """Return whether the two could be compared."""
        if not _alike(a, b):
            self.note(f"{a.form} in A, {b.form} in B")
            return False
        self._tally.add(a, b)
        if min(a.finite_share, b.finite_share) < 1:
            self._non_finite += int(np.count_nonzero(np.isinf(distance(a, b))))
        return True

    def note(self, problem: str) -> None:
        self._problem = self._problem or problem[:200]

    def difference(
        self, name: str, name_in_b: str, kl: float | None = None, top1: float | None = None
    ) -> Difference:
        problems = [self._problem]
        if self._non_finite:
            problems.append(f"{self._non_finite:,} elements differ by being NaN or infinite")
        problem = "; ".join(filter(None, problems)) or None
        if not (problem or self._tally.compared):
            problem = "empty, or without a finite value"
        if self._non_finite or not self._tally.compared:  # the rest alone would flatter
            return Difference(name, name_in_b, problem=problem)
        return Difference(
            name, name_in_b, **self._tally.to_dict(), kl=kl, top1=top1, problem=problem
        )


def worst_first(differences: Iterable[Difference]) -> list[Difference]:
    def badness(item: Difference) -> tuple[bool, float]:
        return item.problem is not None, item.rel_l2 or item.mismatch or 0

    return sorted(differences, key=badness, reverse=True)


def _alike(a: Flat, b: Flat) -> bool:
    """Of one shape and one family of types: float16 may stand for float32."""
    if a.form == b.form:
        return True
    arrays = all(isinstance(each.source, np.ndarray) for each in (a, b))
    return arrays and a.source.shape == b.source.shape and _family(a) == _family(b)


def _family(value: Flat) -> str:
    kind = value.values.dtype.kind
    return kind if kind in "cOU" else "float" if value.is_float else "integer"
