"""Making up feeds for a model, and listing what else to try if it refuses one."""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jitcore.graph.dataflow import DataFlow
from jitcore.samples.axes import AxisKind, AxisSizes, DynamicAxes
from jitcore.samples.inputs import Feed, Input
from jitcore.samples.roles import InputRole, input_traits, vocabulary
from jitcore.samples.values import Filling, Spread, make_feed, other_than_default

MOST_ELEMENTS = 1 << 26  # in one feed
_MOST_DEFAULT_ELEMENTS = 1 << 22
_LIKELY_SHAPES = 3

FALLBACK_SPREADS = (Spread.USUAL, Spread.POSITIVE, Spread.SMALL, Spread.ONES)


@dataclass(frozen=True)
class Guess:
    """All that decides a generated feed."""

    by_kind: AxisSizes
    sizes: dict[str, int]  # by axis name; at first they follow from `by_kind`
    filling: Filling

    def resized(self, sizes: dict[str, int]) -> "Guess":
        return replace(self, sizes=self.sizes | sizes)

    def refilled(self, **changes: Any) -> "Guess":
        return replace(self, filling=replace(self.filling, **changes))


class FeedGenerator:
    """It reads the graph, and runs nothing. The same guess always gives the same feed."""

    def __init__(self, inputs: list[Input], flow: DataFlow) -> None:
        self._defaults = {spec.name: spec.default for spec in inputs if spec.default is not None}
        self.inputs = input_traits([spec for spec in inputs if spec.default is None], flow)
        self.flags = [each.spec.name for each in self.inputs if each.role is InputRole.FLAG]
        self.all_flags_off = (1 << len(self.flags)) - 1
        strings = any(spec.dtype is not None and spec.dtype.kind == "O" for spec in inputs)
        self._words = vocabulary(flow) if strings else []
        self._axes = functools.cache(functools.partial(DynamicAxes, self.inputs))  # by rank

    def feed(self, guess: Guess) -> Feed | None:
        """None if it would have more than `MOST_ELEMENTS`."""
        shapes = self._axes(guess.by_kind.rank).shapes(guess.sizes, guess.by_kind)
        if sum(map(math.prod, shapes.by_input.values())) > MOST_ELEMENTS:
            return None
        return make_feed(self.inputs, shapes, guess.filling, self._words)

    def guesses(self, wanted: AxisSizes, filling: Filling) -> Iterator[Guess]:
        """Yield what was asked for, then other shapes and values, the likeliest to run first."""
        fillings = [filling, *(replace(filling, spread=spread) for spread in FALLBACK_SPREADS)]
        if self.flags or any(each.spec.optional for each in self.inputs):
            fillings.append(replace(filling, optionals=not filling.optionals))
            fillings.append(replace(filling, flags=filling.flags ^ self.all_flags_off))
        by_shapes: dict[object, Guess] = {}
        for fallback in wanted.fallbacks(self._axes(wanted.rank).has_cache):
            axes = self._axes(fallback.rank)
            guess = Guess(fallback, axes.sizes(fallback), filling)
            shapes = axes.shapes(guess.sizes, fallback)
            by_shapes.setdefault(tuple(shapes.by_input.values()), guess)
        distinct = list(by_shapes.values())
        # Likely shapes are tried with every filling before any unlikely shape is.
        for group in (distinct[:_LIKELY_SHAPES], distinct[_LIKELY_SHAPES:]):
            for each in dict.fromkeys(fillings):
                yield from (replace(guess, filling=each) for guess in group)

    def departures(self, guess: Guess, wanted: AxisSizes) -> dict[str, int]:
        """Return the wanted size of each axis that has another size in `guess`."""
        sizes = self._axes(guess.by_kind.rank).sizes(wanted)
        return {name: size for name, size in sizes.items() if guess.sizes[name] != size}

    def uneven(self, guess: Guess) -> list[Guess]:
        """Vary axes of equal size: a model that needs them equal may still broadcast, or reshape.

        Each is set to 1 in turn, and then two axes of one input swap their sizes.
        """
        sizes, axes = guess.sizes, self._axes(guess.by_kind.rank)
        tied = [name for name in sizes if list(sizes.values()).count(sizes[name]) > 1]
        changes = [{name: 1} for name in tied if sizes[name] > 1]
        for each in self.inputs:
            own = [name for name in axes.of_input(each.spec.name) if name in tied]
            if len(own) > 1 and sizes[own[0]] != sizes[own[1]]:
                changes.append({own[0]: sizes[own[1]], own[1]: sizes[own[0]]})
        return [guess.resized(change) for change in changes]

    def unvaried(self, guesses: list[Guess]) -> dict[str, int]:
        """Return the axes that have one size in all guesses, though no weight dictates it."""
        axes = self._axes(guesses[0].by_kind.rank)
        return {
            name: size
            for name, size in guesses[0].sizes.items()
            if all(guess.sizes.get(name) == size for guess in guesses)
            and name not in axes.demanded
            and axes.kinds[name] is not AxisKind.CHANNELS
        }

    def other_defaults(self) -> Feed:
        """Return new values for inputs that have a default, the smallest first, within a limit."""
        changes, room = {}, _MOST_DEFAULT_ELEMENTS
        for name, tensor in sorted(self._defaults.items(), key=lambda item: item[1].size):
            if (room := room - tensor.size) >= 0 and not tensor.dtype.is_string():
                with contextlib.suppress(OSError):  # external data may have moved since
                    changes[name] = other_than_default(name, np.array(tensor.numpy()))
        return changes

    def noise_free_settings(self, feed: Feed) -> list[Feed]:
        """Generative models take the strength of their noise as an input. List ways to zero it."""
        zeros = {
            each.spec.name: np.zeros_like(feed[each.spec.name])
            for each in self.inputs
            if each.only_multiplies and each.spec.name in feed
        }
        # One of the factors may scale the signal, and has to stay.
        all_but_one = [
            zeros | {name: np.eye(zero.size, dtype=zero.dtype)[i].reshape(zero.shape)}
            for name, zero in zeros.items()
            for i in range(zero.size)
        ]
        return [*all_but_one, *({name: zero} for name, zero in zeros.items())]
