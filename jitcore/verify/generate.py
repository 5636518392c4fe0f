"""Searching for inputs that the original accepts and that exercise it."""

import contextlib
import functools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from jitcore.runtime import Fault, Killed, RunError, Session, TimedOut
from jitcore.verify.axes import Axes, Kind, Plan
from jitcore.verify.flow import Flow
from jitcore.verify.interface import Feed, Input, counted, feed_text
from jitcore.verify.trial import Trial, Unverifiable, run_trial
from jitcore.verify.usage import Role, study, vocabulary
from jitcore.verify.values import Recipe, Style, make_feed, other_than_default

MOST_ELEMENTS = 1 << 26  # in one feed
_MOST_DEFAULT_ELEMENTS = 1 << 22
_SEARCH_SECONDS = 30  # for one feed
_MOST_MOVES = 24
_MOST_CRASHES = 8  # each costs a new process and another load
_MOST_FLAG_SETTINGS = 8

# No two kinds of axis share a size, so that mixing them up shows.
_FIRST = Plan(batch=2, length=7, image=(64, 96), past=5)
_SECOND = Plan(batch=3, length=12, image=(128, 64), past=9)
_SINGLE = Plan(batch=1, length=9, image=(96, 96), past=0)
_TYPICAL = Plan(batch=1, length=64, image=(224, 224), past=32, distinct=False)

_STYLES = (Style.USUAL, Style.POSITIVE, Style.SMALL, Style.ONES)
GIVE_SAMPLES = "give real samples with --data"


@dataclass(frozen=True)
class _Guess:
    plan: Plan
    sizes: dict[str, int]
    recipe: Recipe


@dataclass(frozen=True)
class _Found:
    guess: _Guess
    trial: Trial


class Search:
    """Makes feeds for one model, and tries them on a session of it."""

    def __init__(self, session: Session, inputs: list[Input], flow: Flow) -> None:
        self._session, self._flow = session, flow
        self._defaults = {spec.name: spec.default for spec in inputs if spec.default is not None}
        self._usages = study([spec for spec in inputs if spec.default is None], flow)
        strings = any(spec.dtype is not None and spec.dtype.kind == "O" for spec in inputs)
        self._words = vocabulary(flow) if strings else []
        self._axes = functools.cache(functools.partial(Axes, self._usages))
        self._flags = sum(usage.role is Role.FLAG for usage in self._usages)
        self._refusal: str | None = None
        self._faults: list[tuple[Fault, str]] = []
        self._silencers: Feed = {}
        self.notes: list[str] = []

    def typical_feed(self) -> Feed:
        """Return one sample of an everyday size."""
        return self._require(_TYPICAL, Recipe(0)).trial.feed

    def trials(self, *, stress: bool) -> list[Trial]:
        """Return feeds at several sizes. `stress` adds unusual values, to find faults."""
        first = self._silence(self._require(_FIRST, Recipe(0)))
        usual = first.guess.recipe
        all_off = (1 << self._flags) - 1
        second = self._find(_SECOND, replace(usual, seed=1, flags=all_off, optionals=False))
        found = [first, *filter(None, [second])]
        if first.guess.sizes:
            found += filter(None, [self._find(_SINGLE, replace(usual, seed=2), patient=False)])
        recipes = [
            replace(usual, seed=3 + flags, flags=flags)
            for flags in range(1, min(all_off, _MOST_FLAG_SETTINGS))
        ]
        guesses = [replace(first.guess, recipe=recipe) for recipe in recipes]
        if stress and self._usages:
            wide = replace(usual, seed=3, style=Style.WIDE)
            guesses.append(replace(first.guess, recipe=wide))
        extras = [self._try(guess) for guess in guesses]
        if stress:
            extras += [self._with_other_defaults(first), *self._with_uneven_axes(first)]
        found += [extra for extra in extras if extra and _quality(extra) >= _quality(first)]
        self._note_gaps(found)
        return [replace(f.trial, name=f"generated set {i}") for i, f in enumerate(found, 1)]

    def _require(self, plan: Plan, recipe: Recipe) -> _Found:
        if found := self._find(plan, recipe):
            return found
        if self._faults:
            fault, shapes = self._faults[-1]
            reason = f"the original does not run on generated inputs ({shapes}): {fault}"
            raise Unverifiable(reason, fault.remedy)
        if self._refusal is None:
            raise Unverifiable(
                f"the model's inputs have more than the {MOST_ELEMENTS:,} elements that are "
                "generated at most",
                GIVE_SAMPLES,
            )
        raise Unverifiable(
            f"the original refused every generated input: {self._refusal}",
            f"{GIVE_SAMPLES}, or valid shapes with --input-shape",
        )

    def _find(self, plan: Plan, recipe: Recipe, patient: bool = True) -> _Found | None:
        deadline = time.perf_counter() + (_SEARCH_SECONDS if patient else 1)
        for guess in self._guesses(plan, recipe):
            if found := self._try(guess):
                found = self._with_finite_outputs(found)
                return self._toward(plan, found) if patient and plan.distinct else found
            if time.perf_counter() > deadline:
                break
        return None

    def _guesses(self, plan: Plan, recipe: Recipe) -> Iterator[_Guess]:
        recipes = [recipe, *(replace(recipe, style=style) for style in _STYLES)]
        if self._flags or any(usage.spec.optional for usage in self._usages):
            flipped = recipe.flags ^ ((1 << self._flags) - 1)
            recipes += [replace(recipe, optionals=not recipe.optionals)]
            recipes += [replace(recipe, flags=flipped)]
        plans: dict[object, tuple[Plan, dict[str, int]]] = {}
        for fallback in plan.fallbacks(self._axes(plan.rank).cached):
            axes = self._axes(fallback.rank)
            sizes = axes.sizes(fallback)
            plans.setdefault(tuple(axes.layout(sizes, fallback).shapes.values()), (fallback, sizes))
        # The planned shapes with other values come before shapes that are ever less likely.
        likely, unlikely = list(plans.values())[:3], list(plans.values())[3:]
        for group in (likely, unlikely):
            for each in dict.fromkeys(recipes):
                yield from (_Guess(fallback, sizes, each) for fallback, sizes in group)

    def _try(self, guess: _Guess, changes: Feed | None = None) -> _Found | None:
        if self._has_given_up():
            return None
        layout = self._axes(guess.plan.rank).layout(guess.sizes, guess.plan)
        if sum(map(math.prod, layout.shapes.values())) > MOST_ELEMENTS:
            return None
        feed = make_feed(self._usages, layout, guess.recipe, self._words)
        feed |= self._silencers | (changes or {})
        try:
            return _Found(guess, run_trial(self._session, "", feed, self._flow.random_outputs))
        except Fault as error:
            # A copy, as the traceback would keep this search, and so its model, in memory.
            self._faults.append((type(error)(str(error)), feed_text(feed)))
        except RunError as error:
            self._refusal = self._refusal or f"{error} (with {feed_text(feed)})"
        return None

    def _has_given_up(self) -> bool:
        """Other values may get round a crash, such as a division. A hang is too dear to repeat."""
        stuck = any(isinstance(fault, TimedOut | Killed) for fault, _ in self._faults)
        return stuck or len(self._faults) >= _MOST_CRASHES

    def _with_finite_outputs(self, best: _Found) -> _Found:
        """NaN equals NaN whatever the model did, so look for values that give numbers."""
        guess = best.guess
        for style in _STYLES:
            if _quality(best) < 1 and style is not guess.recipe.style:
                other = self._try(replace(guess, recipe=replace(guess.recipe, style=style)))
                if other and _quality(other) > _quality(best):
                    best = other
        return best

    def _toward(self, plan: Plan, found: _Found) -> _Found:
        """A fallback changes many axes to suit one. Give the others their planned sizes back."""
        planned = self._axes(found.guess.plan.rank).sizes(plan)
        moves = [(name, size) for name, size in planned.items() if found.guess.sizes[name] != size]
        for name, size in moves[:_MOST_MOVES]:
            moved = self._try(replace(found.guess, sizes=found.guess.sizes | {name: size}))
            if moved and _quality(moved) >= _quality(found):
                found = moved
        return found

    def _with_uneven_axes(self, found: _Found) -> Iterator[_Found]:
        """Axes that had to agree may still broadcast, or hold the same elements in another form."""
        sizes = found.guess.sizes
        if len(set(sizes.values())) == len(sizes):
            return
        axes = self._axes(found.guess.plan.rank)
        tied = [name for name in sizes if list(sizes.values()).count(sizes[name]) > 1]
        moves = [{name: 1} for name in tied if sizes[name] > 1]
        for usage in self._usages:
            own = [name for name in axes.of_input(usage.spec.name) if name in tied]
            if len(own) > 1 and sizes[own[0]] != sizes[own[1]]:
                moves.append({own[0]: sizes[own[1]], own[1]: sizes[own[0]]})
        for move in moves[:_MOST_MOVES]:
            if moved := self._try(replace(found.guess, sizes=sizes | move)):
                yield moved

    def _with_other_defaults(self, found: _Found) -> _Found | None:
        changes, room = {}, _MOST_DEFAULT_ELEMENTS
        for name, tensor in sorted(self._defaults.items(), key=lambda item: item[1].size):
            if (room := room - tensor.size) >= 0 and not tensor.dtype.is_string():
                with contextlib.suppress(OSError):  # external data may have moved since
                    changes[name] = other_than_default(name, np.array(tensor.numpy()))
        return self._try(found.guess, changes) if changes else None

    def _silence(self, found: _Found) -> _Found:
        """Generative models take the strength of their noise as an input. Find it, and zero it."""
        if not found.trial.random:
            return found
        knobs = {
            usage.spec.name: found.trial.feed[usage.spec.name]
            for usage in self._usages
            if usage.only_multiplies and usage.spec.name in found.trial.feed
        }
        settings = [{name: np.zeros_like(value)} for name, value in knobs.items()]
        all_zero = {name: np.zeros_like(value) for name, value in knobs.items()}
        but_one = [
            all_zero | {name: np.eye(value.size, dtype=value.dtype)[i].reshape(value.shape)}
            for name, value in knobs.items()
            for i in range(value.size)
        ]
        for setting in [*but_one, *settings][:_MOST_MOVES]:
            quiet = self._try(found.guess, setting)
            if quiet and quiet.trial.random < found.trial.random and _quality(quiet) == 1:
                self._silencers = setting
                values = ", ".join(f"{name}={value.tolist()}" for name, value in setting.items())
                self.notes.append(f"The model's random operators were silenced with {values}.")
                return quiet
        return found

    def _note_gaps(self, found: list[_Found]) -> None:
        if self._faults:
            fault, shapes = self._faults[-1]
            self.notes.append(
                f"Some generated inputs were left out, as the original fails on them ({shapes}): "
                f"{fault}."
            )
        axes = self._axes(found[0].guess.plan.rank)
        stuck = [
            f"{name}={size}"
            for name, size in found[0].guess.sizes.items()
            if all(other.guess.sizes.get(name) == size for other in found)
            and name not in axes.demanded
            and axes.kinds[name] is not Kind.CHANNELS
        ]
        if stuck:
            rest = f" and {counted(len(stuck) - 4, 'other')}" if len(stuck) > 4 else ""
            self.notes.append(f"The original ran at one size only of {', '.join(stuck[:4])}{rest}.")
        for name in (usage.spec.name for usage in self._usages if usage.role is Role.FLAG):
            seen = {bool(np.all(f.trial.feed[name])) for f in found if name in f.trial.feed}
            if len(seen) == 1:
                self.notes.append(f"The original ran only with {name}={seen.pop()}.")


def _quality(found: _Found) -> float:
    """Return the mean share of finite elements in the outputs."""
    shares = [output.finite_share for output in found.trial.expected.values()]
    return sum(shares) / len(shares) if shares else 1
