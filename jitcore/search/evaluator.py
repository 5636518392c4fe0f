"""Measuring a set of choices, by building the compressed model and running it as users would."""

import dataclasses
import math

from jitcore.compress.graphs import compress_weights, raise_opset_for
from jitcore.compress.recording import loaded
from jitcore.compress.rounder import Rounder
from jitcore.compress.scheme import Scheme
from jitcore.config import Config
from jitcore.graph.editor import Editor
from jitcore.io.models import serialized_size
from jitcore.passes.spec import Recipe
from jitcore.runtime import RunError, TimedOut
from jitcore.search.calibration import Problem
from jitcore.search.choices import Choices, Trial


class Evaluator:
    """Builds each model from a copy of the problem's, and remembers what it measured."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._plain = Rounder(cache={})
        self._trials: dict[tuple[object, ...], Trial] = {}

    @property
    def trials(self) -> tuple[Trial, ...]:
        """Those of the models that ran, in the order in which they were tried."""
        return tuple(trial for trial in self._trials.values() if math.isfinite(trial.error))

    def recipe(self, choices: Choices, *, plain: bool = False) -> Recipe:
        """How to make these choices without a search. `plain` rounds without calibration."""
        given = self._problem.recipe
        return Recipe(self._settings(choices), self._plain if plain else given.rounder, given.grids)

    def measure(self, choices: Choices, *, plain: bool = False) -> Trial:
        key = (plain, *choices.items())
        if key not in self._trials:
            self._problem.progress("trying plans", len(self._trials), len(self._trials) + 2)
            built = self._build(self.recipe(choices, plain=plain))
            error = self._error(built)
            self._trials[key] = Trial(serialized_size(built.model), error)
        return self._trials[key]

    def _settings(self, choices: Choices) -> Config:
        config, plans = self._problem.recipe.config, self._problem.plans
        is_as_planned = all(scheme == plans[name].scheme for name, scheme in choices.items())
        if config.max_error is None and is_as_planned:
            return config
        chosen = {name: Scheme.as_override(scheme) for name, scheme in choices.items()}
        overrides = {**config.overrides, **chosen}
        # A replay needs the metric too, to choose between plain and calibrated rounding as this
        # run did. A function cannot be saved.
        metric = "rel_l2" if callable(config.metric) else config.metric
        return dataclasses.replace(config, max_error=None, metric=metric, overrides=overrides)

    def _build(self, recipe: Recipe) -> Editor:
        editor = self._problem.editor.copy()
        raise_opset_for(editor, recipe.config)
        compress_weights(editor, recipe.config, recipe.rounder, recipe.grids, lambda *_: None)
        editor.finish()
        return editor

    def _error(self, built: Editor) -> float:
        with loaded(built) as session:
            try:
                return self._problem.reference.error(session)
            except TimedOut:
                raise  # every further trial might take as long
            except RunError:  # rounding moved an index out of range, say
                return math.inf
