"""One number for how far a result's outputs are from the original's."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jitcore.errors import InvalidValue
from jitcore.verify.outputs import Flat, Tally, flatten, padded, turned_non_finite
from jitcore.verify.scores import Scores

Metric = str | Callable[[dict[str, Any], dict[str, Any]], float]

_NEEDS = {
    "rel_l2": "an output of floats or narrow integers",
    "kl": "a float output with at least two classes on its last axis",
    "top1": "labels, or a float output with at least two classes on its last axis",
}


class Meter:
    """Sums the errors of batches. `every` also takes the named metrics other than `metric`."""

    def __init__(self, metric: Metric, *, every: bool) -> None:
        if not callable(metric) and metric not in tuple(_NEEDS):
            raise InvalidValue(
                f"unknown metric {metric!r}; choose one of {', '.join(_NEEDS)}, or give a function "
                "of the original's and the result's outputs"
            )
        self._metric = metric
        self.tallies: dict[str, Tally] = defaultdict(Tally)
        self.scores = Scores(kl=every or metric == "kl", top1=every or metric == "top1")
        self._total, self._samples = 0.0, 0

    def add(
        self,
        wanted: Mapping[str, Flat],
        got: Mapping[str, Flat],
        samples: int | None,
        *,
        skip: frozenset[str] = frozenset(),
        tally: bool = True,
    ) -> None:
        """Take in one batch. The named metrics leave out the outputs in `skip`."""
        compared = {name: want for name, want in wanted.items() if name not in skip}
        if tally:
            for name, want in compared.items():
                self.tallies[name].add(*padded(want, got[name]))
        self.scores.add(compared, got)
        if callable(self._metric):
            samples = samples or _leading_size(wanted)
            self._total += samples * _call(self._metric, wanted, got)
            self._samples += samples

    @property
    def named(self) -> dict[str, float | None]:
        errors = (tally.rel_l2 for tally in self.tallies.values())
        rel_l2 = max((error for error in errors if error is not None), default=None)
        return {"rel_l2": rel_l2, "kl": self.scores.kl, "top1": self.scores.top1}

    @property
    def error(self) -> float | None:
        if isinstance(self._metric, str):
            return self.named[self._metric]
        return self._total / self._samples if self._samples else None


def error_between(
    metric: Metric,
    wanted: Sequence[Mapping[str, Any]],
    got: Iterable[Mapping[str, Any]],
    counts: Sequence[int] | None = None,
) -> float:
    """Measure the outputs in `wanted` against those of the same names in `got`, batch by batch.

    The error is infinite where an output is lost, changes its type, or turns non-finite. A
    function's values are weighted by `counts`, the samples in each batch, which are otherwise read
    off the outputs' first axis.
    """
    meter = Meter(metric, every=False)
    for i, (want, have) in enumerate(zip(wanted, got, strict=True)):
        expected, actual = _flat(want), _flat(have)
        if any(_broken(output, actual.get(name)) for name, output in expected.items()):
            return math.inf
        meter.add(expected, actual, counts[i] if counts else None, tally=metric == "rel_l2")
    if meter.error is None:
        raise _does_not_apply(metric, [_flat(want) for want in wanted])
    return meter.error


def _flat(outputs: Mapping[str, Any]) -> dict[str, Flat]:
    return {name: flatten(value) for name, value in outputs.items()}


def _broken(want: Flat, got: Flat | None) -> bool:
    return got is None or want.kind != got.kind or bool(turned_non_finite(*padded(want, got)))


def _leading_size(outputs: Mapping[str, Flat]) -> int:
    sources = (output.source for output in outputs.values())
    sizes = (len(each) for each in sources if isinstance(each, list) or np.ndim(each))
    return max(1, min(sizes, default=1))


def _call(
    function: Callable[..., Any], wanted: Mapping[str, Flat], got: Mapping[str, Flat]
) -> float:
    # The original's outputs are used again, and the function may work in place.
    value = function(
        {name: copy.deepcopy(output.source) for name, output in wanted.items()},
        {name: output.source for name, output in got.items()},
    )
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise InvalidValue(
            f"the metric {getattr(function, '__name__', 'function')} returned {value!r:.80}; it "
            "must return one finite number for a batch, smaller for a better result"
        )
    return number


def _does_not_apply(metric: Metric, batches: list[dict[str, Flat]]) -> InvalidValue:
    if not batches:
        return InvalidValue("there are no outputs to compare; give at least one sample")
    meter = Meter(metric, every=True)
    for batch in batches:
        meter.add(batch, batch, None)
    others = [name for name, value in meter.named.items() if value is not None]
    forms = [f"{name!r} is {output.form:.60}" for name, output in batches[0].items()]
    found = ", ".join(forms[:3]) + (", ..." if forms[3:] else "")
    remedy = f"use {' or '.join(others)}" if others else "give samples that produce finite results"
    return InvalidValue(
        f"the metric {metric} applies to no output: it needs {_NEEDS[str(metric)]}, but "
        f"{found or 'none can be compared'}; {remedy}"
    )
