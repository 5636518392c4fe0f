"""The policy without a budget: the requested scheme, but for the few layers that it hurts most."""

import itertools
from collections.abc import Mapping, Sequence

from jitcore.compress.scheme import Scheme
from jitcore.config import Config
from jitcore.search.choices import INT8, Candidates, Choices, Layer, Measure
from jitcore.search.steps import Step, after, steps_to_integers

# The smallest weights, up to this share of all elements, keep 8 bits. A small layer, such as a
# network's first, hurts as much as a large one and saves next to nothing.
_SMALL_SHARE = 0.02
# A layer keeps float activations if its share of the loss is this many times its share of the work.
_SENSITIVE = 2
# At most this share of the work stays in float. A float layer between static ones slows them too.
_FLOAT_WORK = {"dynamic": 0.35, "static": 0.1}
_NEGLIGIBLE_LOSS = 0.02**2
# Float layers cost time, so together they must cut the measured error to this share.
_WORTH_IT = 0.9


def as_requested(candidates: Candidates, measure: Measure, config: Config) -> Choices:
    layers, weight_only = candidates.layers, Scheme.of(config)
    choices: Choices = {
        name: weight_only if layer.requested.activations else layer.requested
        for name, layer in layers.items()
    }
    if weight_only.bits <= 4 and candidates.calibrated:
        tied = [name for name, layer in layers.items() if layer.tied]  # their error counts twice
        spared = [*tied, *_smallest(layers)]
        choices |= {name: INT8 for name in spared if choices[name] == weight_only}

    steps = steps_to_integers(candidates.integer())
    fast = after(choices, steps)
    careful = after(choices, _without_sensitive(steps, config.activations or "dynamic"))
    if careful != fast and measure(careful).error < _WORTH_IT * measure(fast).error:
        return careful
    return fast


def _smallest(layers: Mapping[str, Layer]) -> list[str]:
    names = sorted(layers, key=lambda name: layers[name].elements)
    totals = list(itertools.accumulate(layers[name].elements for name in names))
    return [
        name
        for name, total in zip(names, totals, strict=True)
        if total <= _SMALL_SHARE * totals[-1]
    ]


def _without_sensitive(steps: Sequence[Step], mode: str) -> list[Step]:
    """Drop the last steps, for as long as each causes far more than its share of the loss."""
    kept, work = list(steps), sum(step.gain for step in steps)
    spare = work * _FLOAT_WORK[mode]
    while kept and kept[-1].gain <= spare:
        loss, worst = sum(step.loss for step in kept), kept[-1]
        if loss < _NEGLIGIBLE_LOSS or worst.loss / loss < _SENSITIVE * worst.gain / work:
            break
        spare -= kept.pop().gain
    return kept
