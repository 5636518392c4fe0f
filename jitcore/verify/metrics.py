"""One number for how far a result's outputs are from the original's."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, cast

import numpy as np

from jitcore.errors import InvalidValue
from jitcore.support.text import listed
from jitcore.verify.elements import ElementErrors
from jitcore.verify.outputs import Output, Outputs, as_outputs, breakage
from jitcore.verify.scores import ChangedAnswers, Divergence, answer_outputs, scored_outputs

MetricFunction = Callable[[dict[str, Any], dict[str, Any]], float]
Metric = str | MetricFunction


class OutputError(Protocol):
    """One output's error, summed over batches. The two may differ in shape, but not in kind."""

    def add(self, want: Output, got: Output) -> None: ...

    @property
    def value(self) -> float | None: ...


@dataclass(frozen=True)
class NamedMetric:
    """Its value is the worst error among the outputs that it applies to."""

    outputs: Callable[[Outputs], Iterable[str]]
    error: Callable[[], OutputError]
    needs: str  # for the message when it applies to none


# Config checks a metric's name without importing NumPy, so it lists these names too.
METRICS = {
    "rel_l2": NamedMetric(list, ElementErrors, "an output of floats or narrow integers"),
    "kl": NamedMetric(
        scored_outputs, Divergence, "a float output with at least two classes on its last axis"
    ),
    "top1": NamedMetric(
        answer_outputs,
        ChangedAnswers,
        "labels, or a float output with at least two classes on its last axis",
    ),
}


class Meter:
    """Sums some metrics over batches."""

    def __init__(self, *metrics: Metric) -> None:
        self._errors: dict[str, dict[str, OutputError]] = {  # by metric, then by output
            name: defaultdict(METRICS[name].error) for name in metrics if isinstance(name, str)
        }
        self._function = next(filter(callable, metrics), None)
        self._function_total, self._samples = 0.0, 0

    def add(
        self, wanted: Outputs, got: Outputs, samples: int | None = None, skip: Collection[str] = ()
    ) -> None:
        """Take in one batch of `samples`. The named metrics leave out the outputs in `skip`."""
        compared = {name: want for name, want in wanted.items() if name not in skip}
        for metric, errors in self._errors.items():
            for name in METRICS[metric].outputs(compared):
                errors[name].add(wanted[name], got[name])
        if self._function is not None:
            samples = samples or _leading_size(wanted)
            self._function_total += samples * _call(self._function, wanted, got)
            self._samples += samples

    def value(self, metric: Metric) -> float | None:
        """None if the metric applied to nothing. A function's is its mean over the samples."""
        if not isinstance(metric, str):
            return self._function_total / self._samples if self._samples else None
        values = (error.value for error in self._errors[metric].values())
        return max((value for value in values if value is not None), default=None)

    def element_errors(self, output: str) -> ElementErrors:
        """Return the sums behind one output's rel_l2, which later batches add to."""
        return cast(ElementErrors, self._errors["rel_l2"][output])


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
    meter = Meter(metric)
    batches = zip(map(as_outputs, wanted), map(as_outputs, got), strict=True)
    for i, (want, have) in enumerate(batches):
        if any(
            name not in have or breakage(want[name], have[name], any_shape=True) for name in want
        ):
            return math.inf
        meter.add(want, have, counts[i] if counts else None)
    if (error := meter.value(metric)) is None:
        raise _does_not_apply(metric, list(map(as_outputs, wanted)))
    return error


def _leading_size(outputs: Outputs) -> int:
    sources = (output.source for output in outputs.values())
    sizes = (len(each) for each in sources if isinstance(each, list) or np.ndim(each))
    return max(1, min(sizes, default=1))


def _call(function: Callable[..., Any], wanted: Outputs, got: Outputs) -> float:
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


def _does_not_apply(metric: Metric, batches: list[Outputs]) -> InvalidValue:
    if not batches:
        return InvalidValue("there are no outputs to compare; give at least one sample")
    meter = Meter(*METRICS)
    for batch in batches:
        meter.add(batch, batch)
    others = [name for name in METRICS if meter.value(name) is not None]
    forms = [f"{name!r} is {output.form:.60}" for name, output in batches[0].items()]
    remedy = f"use {' or '.join(others)}" if others else "give samples that produce finite results"
    return InvalidValue(
        f"the metric {metric} applies to no output: it needs {METRICS[str(metric)].needs}, but "
        f"{listed(forms, 3) or 'none can be compared'}; {remedy}"
    )
