"""Using samples to decide how each weight is stored, and to round it well.

Calibration sees one part of the samples. Every decision is made on the other part, by running a
real compressed model as users would.
"""

import dataclasses
import functools
import math
import statistics
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from jitcore.compress.activations import Grid, find_grids, on_grid
from jitcore.compress.calibration import Calibration
from jitcore.compress.encodings import Plan
from jitcore.compress.graphs import compress_weights, opset_ceiling, raise_opset_for
from jitcore.compress.planning import Planner
from jitcore.compress.recording import Feed, loaded
from jitcore.compress.rounder import Rounder, checked_values, weighted_error
from jitcore.compress.scheme import Scheme
from jitcore.compress.weights import NotAWeight
from jitcore.config import Config, needs_samples
from jitcore.errors import UnsupportedOperation
from jitcore.graph.editor import Editor
from jitcore.graph.nodes import is_op, operand
from jitcore.graph.opsets import obstacle
from jitcore.io.atomic import reporting, staging_folder
from jitcore.io.models import copy_model, serialized_size
from jitcore.io.spill import scratch_folder
from jitcore.passes.workspace import Trial, Tuning, Workspace
from jitcore.runtime import Fault, RunError, Session, TimedOut
from jitcore.search.budget import Option, Step, cheapest_first, longest_fit
from jitcore.search.sensitivity import input_harms, weight_harms
from jitcore.verify import Metric, Samples, error_between

Choices = Mapping[str, Scheme | None]

INT8 = Scheme("int8", "channel", None)
_FINE_INT8 = Scheme("int8", "block", 32, half_scales=True)
_INT4 = [Scheme("int4", "block", size, half_scales=True) for size in (32, 16, 64, 128)]
_PROBED_SAMPLES = 4
# A small layer, such as a network's first, hurts as much as a large one and saves next to nothing.
_SMALL_SHARE = 0.02
# Without a budget, layers stay in float while each does this many times its share of the harm...
_BADLY_HURT = 2
# ...up to this share of the work. Static layers also lose the gain of their neighbours.
_FLOAT_WORK = {"dynamic": 0.35, "static": 0.1}
_WORTH_IT = 0.9
_HARMLESS = 0.02**2


def tune(samples: Samples, model: ir.Model, config: Config, workspace: Workspace) -> Tuning:
    """Return the settings and the rounding for the real run. `model` is not changed."""
    try:
        return _Tuner(samples, model, config, workspace).tune()
    except RunError as error:
        if needs_samples(config):
            remedy = f"; {error.remedy}" if isinstance(error, Fault) else ""
            raise UnsupportedOperation(
                "These settings need to run the model on the samples, which failed: "
                f"{error}{remedy}"
            ) from error
        workspace.note(f"The weights were rounded without calibration: {error}")
        return Tuning(config)


class _Tuner:
    def __init__(
        self, samples: Samples, model: ir.Model, config: Config, workspace: Workspace
    ) -> None:
        self._model, self._config, self._workspace = model, config, workspace
        parts = samples.split(model)
        self._seen, self._unseen = parts or (samples, samples)
        self._calibrates = parts is not None
        self._grids: dict[str, Grid] = {}
        self._trials: list[Trial] = []
        self._editor = editor = Editor(model)
        self._plans = _plans_by_name(editor, config)
        # A replay watches the values that its search did, since others give other statistics.
        searched = dataclasses.replace(config, overrides={})
        self._watched = _plans_by_name(editor, searched) if config.overrides else self._plans
        self._rounder = Rounder(memory={})
        self._errors: dict[tuple[object, ...], float] = {}

    def tune(self) -> Tuning:
        config = self._config
        if not self._plans:
            return Tuning(config)
        exact = self._workspace.exact  # an earlier lossy pass has spent some of the budget
        with loaded(self._model if exact is None else exact) as session:
            self._wanted = _repeatable_outputs(session, self._unseen.batches)
        self._metric = config.metric
        if config.max_error is None and config.metric == "rel_l2":
            self._metric = self._first_to_apply("rel_l2", "top1")
        elif not self._wanted[0]:
            raise RunError("all its outputs are random; give samples that switch the noise off")
        else:
            error_between(config.metric, self._wanted, self._wanted)  # refuses an unfit metric
        self._can_measure = bool(self._wanted[0]) and (
            callable(self._metric) or self._applies(self._metric)
        )
        if not self._can_measure:
            self._workspace.note(
                "The weights were rounded without calibration: the outputs are random, or hold "
                "nothing to measure."
            )
        with staging_folder(None, scratch_folder(self._model)) as folder:
            if self._calibrates and self._can_measure and self._gains_from_calibration():
                self._rounder.calibration = calibration = Calibration(folder)
                plans, feeds = list(self._watched.values()), self._seen.batches
                with reporting(folder.parent):
                    calibration.gather(self._model, plans, feeds, self._progress("calibration"))
            self._find_grids()
            choices = self._choose()
            is_calibrated = bool(self._rounder.calibration)
            # Few or odd samples can mislead, so calibration has to prove itself.
            plain = Rounder(memory={})
            if is_calibrated and self._error(choices, plain) < self._error(choices, self._rounder):
                self._workspace.note("Plain rounding did better than calibration, and was used.")
                self._rounder = plain
            self._rounder.calibration = None  # all that is needed is in its memory by now
        held_out = self._unseen if self._calibrates else None
        return Tuning(self._settings(choices), self._rounder, self._grids, held_out, self._trials)

    def _gains_from_calibration(self) -> bool:
        """At 16 bits there is no error left to compensate."""
        return any(plan.scheme.bits <= 8 for plan in self._plans.values())

    def _applies(self, metric: str) -> bool:
        with suppress(ValueError):
            error_between(metric, self._wanted, self._wanted)
            return True
        return False

    def _first_to_apply(self, *metrics: str) -> Metric:
        return next(filter(self._applies, metrics), self._config.metric)

    def _progress(self, stage: str) -> functools.partial[None]:
        return functools.partial(self._workspace.progress, stage)

    def _settings(self, choices: Choices) -> Config:
        """A config that makes these choices without a search."""
        is_as_planned = all(scheme == self._plans[name].scheme for name, scheme in choices.items())
        if self._config.max_error is None and is_as_planned:
            return self._config
        chosen = {name: Scheme.as_override(scheme) for name, scheme in choices.items()}
        overrides = {**self._config.overrides, **chosen}
        # The metric chooses between plain and calibrated rounding. A function cannot be saved.
        metric = "rel_l2" if callable(self._config.metric) else self._config.metric
        return dataclasses.replace(self._config, max_error=None, metric=metric, overrides=overrides)

    def _error(self, choices: Choices, rounder: Rounder) -> float:
        """Build the model and measure it."""
        key = (id(rounder), *choices.items())
        if key not in self._errors:
            self._workspace.progress("trying plans", len(self._errors), len(self._errors) + 2)
            settings, model = self._settings(choices), copy_model(self._model)
            editor = Editor(model)
            raise_opset_for(editor, settings)
            compress_weights(editor, settings, rounder, self._grids, lambda *_: None)
            editor.finish()
            with loaded(model) as session:
                try:
                    got = map(session.run, self._unseen.batches)
                    error = error_between(self._metric, self._wanted, got, self._unseen.counts)
                except TimedOut:
                    raise  # every further plan might take as long
                except RunError:  # rounding moved an index out of range, say
                    error = math.inf
            self._errors[key] = error
            if math.isfinite(error):
                self._trials.append(Trial(serialized_size(model), error))
        return self._errors[key]

    def _find_grids(self) -> None:
        static = [
            p.product.node
            for p in (*self._watched.values(), *self._plans.values())
            if p.product and p.scheme.activations == "static"
        ]
        if static:
            values = on_grid(self._model, {node for node in static if is_op(node, "Conv")})
            names = {value.name or "" for value in (*values, *(operand(n, 0) for n in static))}
            self._grids = find_grids(self._model, names, self._seen.batches)

    def _choose(self) -> Choices:
        config = self._config
        free = {name: plan for name, plan in self._plans.items() if name not in config.overrides}
        choices: dict[str, Scheme | None] = {name: plan.scheme for name, plan in free.items()}
        integer = self._integer_layers([plan for plan in free.values() if plan.scheme.activations])
        if config.max_error is None:
            floating = Scheme.of(config)
            choices = {name: floating if s and s.activations else s for name, s in choices.items()}
            if floating.bits <= 4 and self._calibrates:
                # A table that is both looked up and multiplied puts its error in twice.
                tied = [name for name, p in free.items() if p.lookups and (p.product or p.others)]
                spared = [*tied, *_smallest(free, _SMALL_SHARE)]
                choices |= {name: INT8 for name in spared if choices[name] == floating}
            careful = choices | {step.name: step.scheme for step in integer}
            all_fast = choices | {n: p.scheme for n, p in free.items() if p.scheme.activations}
            return careful if careful == all_fast or self._pays(careful, all_fast) else all_fast
        # Speed was asked for, so it has the first call on the budget, beside int8 weights.
        fast = self._within_budget(dict.fromkeys(free, INT8), integer, 0) if integer else {}
        choices = {name: s if (s := fast.get(name)) and s.activations else None for name in free}
        rest = [plan for name, plan in free.items() if choices[name] is None]
        steps = cheapest_first(self._options(rest))
        enough = sum(plan.tensor.nbytes for plan in free.values()) / 2000
        choices = self._within_budget(choices, steps, enough)
        if any(choices.values()) and self._error(choices, self._rounder) > config.max_error:
            choices = dict.fromkeys(free)  # the integer layers fitted only beside int8 weights
        if free and not any(choices.values()):
            self._workspace.note(
                f"Nothing lossy kept within the budget of {config.max_error:g}, so the weights "
                "stay in float."
            )
        return choices

    def _pays(self, careful: Choices, fast: Choices) -> bool:
        """Layers in float cost time, so they have to lower the real model's error too."""
        return self._error(careful, self._rounder) < _WORTH_IT * self._error(fast, self._rounder)

    def _within_budget(
        self, start: Choices, steps: Sequence[Step], enough: float
    ) -> dict[str, Scheme | None]:
        budget, power = self._config.max_error or 0, 2 if self._probed_metric == "rel_l2" else 1

        def after(count: int) -> dict[str, Scheme | None]:
            return {**start, **{step.name: step.scheme for step in steps[:count]}}

        def excess(count: int) -> float:
            error = self._error(after(count), self._rounder)
            return min(max(error, 0) / budget, 1e6) ** power if budget else 2.0 * (error > 0)

        return after(longest_fit(steps, excess, budget**power, enough))

    @functools.cached_property
    def _probed_metric(self) -> Metric:
        """One tensor seldom turns an answer, so its harm is measured on a smooth metric."""
        smooth = ["kl"] if self._config.metric in ("kl", "top1") else []
        return self._first_to_apply(*smooth, "rel_l2", "top1")

    @property
    def _probe_feeds(self) -> Sequence[Feed]:
        return self._unseen.head(self._model, _PROBED_SAMPLES).batches

    def _integer_layers(self, plans: Sequence[Plan]) -> list[Step]:
        """The layers that are not badly hurt by 8-bit inputs, those that gain most first."""
        if not plans:
            return []
        progress, harms = self._progress("measuring layers"), {}
        if self._can_measure:
            harms = input_harms(
                self._model, plans, self._grids, self._probe_feeds, self._probed_metric, progress
            )
        steps = [
            Step(name, plan.scheme, _work(plan, self._editor), harms.get(name, 0))
            for plan in plans
            if (name := plan.value.name or "")
        ]
        steps.sort(key=lambda step: step.harm / step.gain)
        work = sum(step.gain for step in steps)
        spare = work * _FLOAT_WORK[self._config.activations or "dynamic"]
        while self._config.max_error is None and steps[-1].gain <= spare:
            harm, worst = sum(step.harm for step in steps), steps[-1]
            if harm < _HARMLESS or worst.harm / harm < _BADLY_HURT * worst.gain / work:
                break
            spare -= steps.pop().gain
        return steps

    def _schemes(self) -> list[Scheme]:
        """What a budget chooses from, beside float. The first is the one that is probed."""
        config, wide = self._config, [INT8, _FINE_INT8]
        if config.weights not in (None, "int8", "int4"):
            named = Scheme.of(config)
            return [named, *wide] if named.bits < 8 else [named]
        can_pack = opset_ceiling(self._editor, config) >= 21 and not obstacle(self._editor, 21)
        narrow = _INT4 if can_pack and config.weights != "int8" else []
        if (size := config.block_size) is not None:
            narrow = [dataclasses.replace(scheme, block_size=size) for scheme in narrow[:1]]
        return [*narrow, *wide]

    def _options(self, plans: Sequence[Plan]) -> dict[str, list[Option]]:
        """A tensor's harm is measured for one scheme, and scaled to others by their noise."""
        schemes = self._schemes()
        probed = []
        for plan in plans:
            with suppress(NotAWeight):  # beyond the range of float16, say
                self._rounder.round(tried := dataclasses.replace(plan, scheme=schemes[0]))
                probed.append(tried)
        progress = self._progress("measuring weights")
        harms = weight_harms(
            self._model, probed, self._rounder, self._probe_feeds, self._probed_metric, progress
        )
        typical = statistics.median(harms.values() or [0]) or 1e-4
        options = {}
        for plan in probed:
            name, noises = plan.value.name or "", self._noises(plan, schemes)
            # A weight that these samples hardly used is not harmless on all others.
            harm = max(harms.get(name, typical), typical / 100) / (noises[0] or 1)
            sizes = (scheme.nbytes(plan.layout.rows, plan.layout.columns) for scheme in schemes)
            options[name] = [Option(None, plan.tensor.nbytes, 0)]
            options[name] += map(Option, schemes, sizes, (harm * noise for noise in noises))
        return options

    def _noises(self, plan: Plan, schemes: Sequence[Scheme]) -> list[float]:
        calibration = self._rounder.calibration
        moments = calibration.moments(plan.value.name, correlations=False) if calibration else None
        importance = moments[0].importance if moments and len(moments) == 1 else None
        matrix = plan.layout.matrix(plan.tensor.numpy())
        return [weighted_error(matrix, scheme, importance) for scheme in schemes]


def _repeatable_outputs(session: Session, feeds: Sequence[Feed]) -> list[Feed]:
    """An output that changes from run to run says nothing about rounding."""
    wanted, again = list(map(session.run, feeds)), session.run(feeds[0])
    random = [
        name
        for name, value in wanted[0].items()
        if isinstance(value, np.ndarray)
        and value.dtype.kind == "f"
        and not np.array_equal(value, again[name], equal_nan=True)
    ]
    return [
        {name: out for name, out in outputs.items() if name not in random} for outputs in wanted
    ]


def _smallest(plans: Mapping[str, Plan], share: float) -> list[str]:
    """The smallest weights, which together hold at most this share of all the elements."""
    names = sorted(plans, key=lambda name: plans[name].tensor.size)
    totals = np.cumsum([plans[name].tensor.size for name in names])
    return [name for name, total in zip(names, totals, strict=True) if total <= share * totals[-1]]


def _plans_by_name(editor: Editor, config: Config) -> dict[str, Plan]:
    """Where graphs have tensors of one name, the first stands for all, as overrides name all."""
    plans: dict[str, Plan] = {}
    for plan in Planner(editor, config, opset_ceiling(editor, config)).plans():
        with suppress(NotAWeight):
            checked_values(plan)
            plans.setdefault(plan.value.name or "", plan)
    return plans


def _work(plan: Plan, editor: Editor) -> int:
    """The layer's multiplications, but for the dynamic axes."""
    shape = editor.fact(plan.readers[0].node.outputs[0]).shape or (plan.layout.rows,)
    return plan.layout.columns * math.prod(size for size in shape if isinstance(size, int)) or 1
