"""What comparing two models finds: a difference for each output or tensor."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jitcore.findings import Finding
from jitcore.findings.examine import Unmeasured
from jitcore.verify import ElementErrors, Latency, Meter, Output, distance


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


@dataclass
class Observations:
    """`description` says what two models were compared on, or `reason` why they were not."""

    description: str | None = None
    reason: str | None = None
    remedy: str | None = None
    differences: list[Difference] = field(default_factory=list)
    only_in_a: list[str] = field(default_factory=list)
    only_in_b: list[str] = field(default_factory=list)
    latency: Latency | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        """Whether the figures cover all that was paired."""
        return self.reason is None and all(item.problem is None for item in self.differences)

    @property
    def rel_l2(self) -> float | None:
        """The worst over the outputs or tensors that have one."""
        errors = (item.rel_l2 for item in self.differences)
        return max((error for error in errors if error is not None), default=None)


class DifferenceSum:
    """Sums up one Difference. Where verification would raise, this records a problem."""

    def __init__(self, name: str, name_in_b: str, *, is_scores: bool = False) -> None:
        self._name, self._name_in_b = name, name_in_b
        self._errors = ElementErrors()
        self._metrics = ("kl", "top1") if is_scores else ()
        self._scores = Meter(*self._metrics)
        self._problem: Finding | None = None
        self._non_finite = 0

    def add(self, a: Output, b: Output) -> None:
        if not _alike(a, b):
            self.skip(Unmeasured.OTHER_FORM(a=a.form, b=b.form))
            return
        self._errors.add(a, b)
        self._scores.add({self._name: a}, {self._name: b})
        if min(a.finite_share, b.finite_share) < 1:
            self._non_finite += int(np.count_nonzero(np.isinf(distance(a, b))))

    def skip(self, problem: Finding) -> None:
        """Leave a batch out. The first problem is the one that is reported."""
        self._problem = self._problem or problem

    def result(self) -> Difference:
        found = Difference(self._name, self._name_in_b, problem=self._problem)
        if self._non_finite:  # figures of the finite elements alone would understate the error
            return replace(found, problem=Unmeasured.NON_FINITE(count=self._non_finite))
        if not self._errors.compared:
            return replace(found, problem=self._problem or Unmeasured.EMPTY())
        scores = {metric: self._scores.value(metric) for metric in self._metrics}
        figures: dict[str, Any] = self._errors.to_dict() | scores
        return replace(found, **figures)


def _alike(a: Output, b: Output) -> bool:
    """Of one shape and one family of types: float16 may stand for float32."""
    if a.form == b.form:
        return True
    arrays = all(isinstance(each.source, np.ndarray) for each in (a, b))
    return arrays and a.source.shape == b.source.shape and _family(a) == _family(b)


def _family(value: Output) -> str:
    kind = value.values.dtype.kind
    return kind if kind in "cOU" else "float" if value.is_float else "integer"
