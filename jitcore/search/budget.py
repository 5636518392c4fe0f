"""The policy under an error budget: the smallest model that keeps within it."""

from collections.abc import Sequence

from jitcore.config import Config
from jitcore.search.choices import INT8, Candidates, Choices, Measure
from jitcore.search.steps import Step, after, longest_fit, steps_down, steps_to_integers


def smallest_within_budget(candidates: Candidates, measure: Measure, config: Config) -> Choices:
    assert config.max_error is not None
    budget, layers = config.max_error, candidates.layers

    def as_far_as_fits(start: Choices, steps: Sequence[Step], tolerance: float) -> Choices:
        exponent = candidates.exponent

        def used(count: int) -> float:
            error = measure(after(start, steps[:count])).error
            return min(max(error, 0) / budget, 1e6) ** exponent if budget else 2.0 * (error > 0)

        return after(start, steps[: longest_fit(steps, used, budget**exponent, tolerance)])

    # Integer activations were asked for, so they are the first to spend the budget. They are
    # measured with the other layers in int8, which leaves room to compress those too.
    floats: Choices = dict.fromkeys(layers)
    fast = as_far_as_fits(dict.fromkeys(layers, INT8), steps_to_integers(candidates.integer()), 0)
    integer = {name: scheme for name, scheme in fast.items() if scheme and scheme.activations}

    rest = candidates.weight_only([name for name in layers if name not in integer])
    steps = steps_down(rest, cost=lambda candidate: candidate.nbytes)
    negligible = sum(layer.nbytes for layer in layers.values()) / 2000
    choices = as_far_as_fits(floats | integer, steps, negligible)
    if any(choices.values()) and measure(choices).error > budget:
        return floats  # the integer layers fitted only while the others were in int8
    return choices
