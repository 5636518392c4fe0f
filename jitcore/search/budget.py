"""The arithmetic of a budget: in which order to give up precision, and where to stop."""

import bisect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from jitcore.compress.scheme import Scheme

_MAX_TRIALS = 9


@dataclass(frozen=True)
class Option:
    """A way to store a tensor, and the harm that it is expected to do. No scheme means float."""

    scheme: Scheme | None
    nbytes: int
    harm: float


@dataclass(frozen=True)
class Step:
    """Moving one tensor to its next cheaper scheme."""

    name: str
    scheme: Scheme | None
    gain: int
    harm: float


def cheapest_first(options: Mapping[str, Sequence[Option]]) -> list[Step]:
    """Every worthwhile step down from float, by harm for each byte saved."""
    steps = []
    for name, choices in options.items():
        current = max(choices, key=lambda option: option.nbytes)
        # Along the lower convex hull, so that a tensor's own steps come in their order.
        while smaller := [option for option in choices if option.nbytes < current.nbytes]:
            rates = [(o.harm - current.harm) / (current.nbytes - o.nbytes) for o in smaller]
            best = smaller[rates.index(min(rates))]
            harm = max(best.harm - current.harm, 0)
            steps.append(Step(name, best.scheme, current.nbytes - best.nbytes, harm))
            current = best
    return sorted(steps, key=lambda step: step.harm / step.gain)


def longest_fit(
    steps: Sequence[Step], excess: Callable[[int], float], allowed: float, enough: float
) -> int:
    """How many of the steps were measured to fit, given that none do.

    `excess(count)` is the measured harm of the first `count` over the harm that is `allowed`. The
    search ends when at most `enough` is left to gain.
    """
    gains = [0, *itertools.accumulate(step.gain for step in steps)]
    harms = [0.0, *itertools.accumulate(step.harm for step in steps)]
    fits, fails, guess = 0, len(steps) + 1, allowed
    for trial in range(2 * _MAX_TRIALS):
        is_close = gains[fails - 1] - gains[fits] <= (enough if fits else 0)
        if fails - fits == 1 or is_close or (fits and trial >= _MAX_TRIALS):
            break
        # Expected harm, corrected by the last measurement, finds the place in a few trials.
        # Bisection takes over where it does not.
        count = bisect.bisect_right(harms, guess) - 1
        if trial >= 4 or not math.isfinite(guess):
            count = (fits + fails) // 2
        count = min(max(count, fits + 1), fails - 1)
        measured = excess(count)
        fits, fails = (count, fails) if measured <= 1 else (fits, count)
        guess = harms[count] / measured if measured else math.inf
        guess *= 1.02 if measured <= 1 else 0.98
    return fits
