"""The arithmetic that policies share: in which order to give up precision, and where to stop."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from jitcore.compress.scheme import Scheme
from jitcore.search.choices import Candidate, Choices

_MAX_TRIALS = 9


@dataclass(frozen=True)
class Step:
    """Moving one layer to a cheaper scheme. `gain` is in the unit of the policy's objective."""

    name: str
    scheme: Scheme | None
    gain: float
    loss: float


def after(start: Choices, steps: Iterable[Step]) -> Choices:
    return start | {step.name: step.scheme for step in steps}


def best_first(steps: Iterable[Step]) -> list[Step]:
    return sorted(steps, key=lambda step: step.loss / step.gain)


def steps_down(
    candidates: Mapping[str, Sequence[Candidate]], cost: Callable[[Candidate], float]
) -> list[Step]:
    """Every worthwhile step from each layer's costliest candidate to its cheapest, best first."""
    steps = []
    for name, listed in candidates.items():
        current = max(listed, key=cost)
        # Follow the lower convex hull, so that sorting keeps a layer's own steps in order.
        while cheaper := [item for item in listed if cost(item) < cost(current)]:
            rates = [(item.loss - current.loss) / (cost(current) - cost(item)) for item in cheaper]
            best = cheaper[rates.index(min(rates))]
            loss = max(best.loss - current.loss, 0)
            steps.append(Step(name, best.scheme, cost(current) - cost(best), loss))
            current = best
    return best_first(steps)


def steps_to_integers(candidates: Mapping[str, Candidate]) -> list[Step]:
    """A step for each layer that can multiply integers, best first."""
    return best_first(
        Step(name, item.scheme, item.integer_products, item.loss)
        for name, item in candidates.items()
    )


def longest_fit(
    steps: Sequence[Step], used: Callable[[int], float], allowed: float, tolerance: float
) -> int:
    """How many of the steps were measured to keep within the `allowed` loss. It may be none.

    `used(count)` measures the first `count` steps, and returns their loss as a share of `allowed`.
    The search ends once the steps that are still in doubt would gain at most `tolerance`.
    """
    gains = [0, *itertools.accumulate(step.gain for step in steps)]
    losses = [0.0, *itertools.accumulate(step.loss for step in steps)]
    fits, fails, guess = 0, len(steps) + 1, allowed
    for trial in range(2 * _MAX_TRIALS):
        is_close = gains[fails - 1] - gains[fits] <= (tolerance if fits else 0)
        if fails - fits == 1 or is_close or (fits and trial >= _MAX_TRIALS):
            break
        # The expected loss, scaled by the last measurement, finds the place in a few trials.
        # Bisection takes over where it does not.
        count = bisect.bisect_right(losses, guess) - 1
        if trial >= 4 or not math.isfinite(guess):
            count = (fits + fails) // 2
        count = min(max(count, fits + 1), fails - 1)
        measured = used(count)
        fits, fails = (count, fails) if measured <= 1 else (fits, count)
        guess = losses[count] / measured if measured else math.inf
        guess *= 1.02 if measured <= 1 else 0.98  # aim just past the limit, to close in on it
    return fits
