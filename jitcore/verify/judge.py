"""Running the result on the original's trials, and deciding whether it may be written."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from jitcore.errors import VerificationError
from jitcore.runtime import OUT_OF_MEMORY, Fault, Killed, Limits, RunError, Session, TimedOut
from jitcore.verify.flow import Flow
from jitcore.verify.metrics import Meter
from jitcore.verify.nudge import nudged_feed, nudged_weights
from jitcore.verify.outputs import Flat, Tally, padded, turned_non_finite
from jitcore.verify.tolerance import Tolerance, Tolerances, fault
from jitcore.verify.trial import ResultStuck, Trial, Unverifiable, answer

MORE_MEMORY = "free some memory, or give fewer or smaller samples with --data"

_NUDGES = 4
_MOST_SLOWDOWN = 20  # a result may always take this many times as long as the original
_ORT_BLAMED = (
    "onnxruntime's own graph optimizations change or break the original, so both models were "
    "compared with them off."
)

Answers = dict[Trial, dict[str, Flat]]
# By trial and output: what the original gave under other rounding.
Echoes = dict[tuple[Trial, str], list[Flat]]


class _DoesNotRun(VerificationError):
    """The result fails to load or to run, as opposed to giving a wrong answer."""


class _NeverEnds(_DoesNotRun, ResultStuck):
    """It does not run, and it is costly to find that out."""


class _LostRandomness(VerificationError):
    """A random output has been frozen, or tied to another."""


class Judge:
    """Sums errors over rounds of trials. No session outlives the method that opened it."""

    def __init__(
        self, flow: Flow, original: bytes | Path, candidate: bytes | Path, meter: Meter
    ) -> None:
        self._flow, self._original, self._candidate = flow, original, candidate
        self.meter = meter
        self.random: Counter[str] = Counter()  # by output: in how many trials
        self.reshaped: Counter[str] = Counter()
        self.notes: list[str] = []
        self.trials = 0
        self._nudges_hang = False

    def lossy(self, trials: Sequence[Trial]) -> None:
        """Measure the error, and refuse only what is broken."""
        answers, _ = self._as_users_run_it(trials)
        for trial, outputs in answers.items():
            for name, want in _comparable(trial):
                got = outputs[name]
                if want.form != got.form:
                    if want.kind != got.kind or name not in self._flow.data_shaped_outputs:
                        raise _differs(trial, name, f"{want.form} became {got.form}")
                    self.reshaped[name] += 1
                    want, got = padded(want, got)
                if count := turned_non_finite(want, got):
                    detail = f"{count} of {got.values.size} elements turned NaN or infinite"
                    raise _differs(trial, name, detail)
            self.meter.add(trial.expected, outputs, trial.samples, skip=trial.random)

    def lossless(self, trials: Sequence[Trial]) -> None:
        """Refuse any difference beyond rounding.

        The trials hold the original's answers with onnxruntime's optimizations off. With them on,
        a wrong rewrite that onnxruntime shares with ours would go unseen.
        """
        source = Tolerances(self._flow)
        limits = {
            name: source.of(name, [trial.expected[name] for trial in trials])
            for name in trials[0].expected
        }
        answers, optimized = self._as_users_run_it(trials)
        doubtful = [trial for trial in trials if _faulty(trial, answers[trial], limits)]
        if doubtful and optimized:
            fast = {trial: answers[trial] for trial in doubtful}
            answers |= self._run_candidate(doubtful, optimize=False)
            doubtful = [trial for trial in doubtful if _faulty(trial, answers[trial], limits)]
        else:
            fast = {}
        if doubtful:
            self._allow_for_amplified_rounding(doubtful, answers, limits)
        self._blame_optimizations(fast, answers, limits)
        for trial, outputs in answers.items():
            reshaped = {
                name for name, want in _comparable(trial) if want.form != outputs[name].form
            }
            self.meter.add(trial.expected, outputs, trial.samples, skip=trial.random | reshaped)

    def _as_users_run_it(self, trials: Sequence[Trial]) -> tuple[Answers, bool]:
        self.trials += len(trials)
        self.random.update(name for trial in trials for name in trial.random)
        try:
            return self._run_candidate(trials, optimize=True), True
        except _DoesNotRun as error:
            message, kind = str(error), type(error)
        except _LostRandomness:
            message = None  # onnxruntime's optimizer merges some draws by itself
        # Outside the handler, whose traceback keeps the result loaded.
        if message and self._optimized_original(trials):
            raise kind(message)
        self.notes.append(_ORT_BLAMED)
        return self._run_candidate(trials, optimize=False), False

    def _run_candidate(self, trials: Sequence[Trial], *, optimize: bool) -> Answers:
        answers, step = {}, "load in onnxruntime"
        limits = Limits(fewest_seconds=_MOST_SLOWDOWN * max(trial.seconds for trial in trials))
        try:
            session = Session(self._candidate, optimize=optimize, limits=limits)
            for trial in trials:
                step = f"run on {trial.label}"
                answers[trial] = outputs = answer(session, trial.feed)
                if list(outputs) != list(trial.expected):
                    raise VerificationError(
                        f"the result's outputs are {list(outputs)}, but the original's are "
                        f"{list(trial.expected)}"
                    )
                if trial.random:
                    self._check_random(trial, outputs, answer(session, trial.feed))
        except (TimedOut, Killed) as error:
            remedy = (
                "If it is only slow, set JITCORE_RUN_TIMEOUT to more seconds."
                if isinstance(error, TimedOut)
                else "Free some memory, or give fewer or smaller samples with --data."
            )
            raise _NeverEnds(f"the result does not {step}: {error}. {remedy}") from error
        except RunError as error:
            if str(error) == OUT_OF_MEMORY:
                reason = "there is not enough memory to run the result"
                raise Unverifiable(reason, MORE_MEMORY) from error
            raise _DoesNotRun(f"the result does not {step}: {error}") from error
        return answers

    def _check_random(self, trial: Trial, got: dict[str, Flat], again: dict[str, Flat]) -> None:
        for name in sorted(trial.random):
            want, free_shape = trial.expected[name], name in self._flow.data_shaped_outputs
            if want.kind != got[name].kind or (want.form != got[name].form and not free_shape):
                raise _differs(trial, name, f"{want.form} became {got[name].form}")
            if want.finite_share == 1 and max(got[name].finite_share, again[name].finite_share) < 1:
                raise _differs(trial, name, "it turned NaN or infinite")
            if name in trial.clearly_random and not got[name].count_changes(again[name]):
                raise _LostRandomness(f"output {name!r} was random, and is the same on every run")
        for name, other in itertools.combinations(sorted(trial.clearly_random), 2):
            apart = trial.expected[name].count_changes(trial.expected[other])
            if apart and not any(run[name].count_changes(run[other]) for run in (got, again)):
                raise _LostRandomness(f"output {name!r} shares its random draws with {other!r}")

    def _allow_for_amplified_rounding(
        self, trials: Sequence[Trial], answers: Answers, limits: dict[str, Tolerance]
    ) -> None:
        """Hold the result to what rounding does to the original itself."""
        echoes: Echoes = {
            (trial, name): []
            for trial in trials
            for name, want in _comparable(trial)
            if fault(want, answers[trial][name], limits[name])
        }
        self.notes += [
            f"Output {name!r} is sensitive to rounding: it differs by more than the usual "
            "tolerance, but no more than rounding explains."
            for _, name in echoes
        ]
        for trial, outputs in self._optimized_original(trials).items():
            for name, want in _comparable(trial):
                if (trial, name) in echoes and limits[name].explains(want, outputs[name]):
                    echoes[trial, name].append(outputs[name])
        self._require_rounding(echoes, answers, limits)

    def _require_rounding(
        self, echoes: Echoes, answers: Answers, limits: dict[str, Tolerance], context: str = ""
    ) -> None:
        """Nudge the original until its echoes explain every difference, or give up and raise."""
        for attempt in itertools.count():
            faults = {
                (trial, name): detail
                for (trial, name), heard in echoes.items()
                if (
                    detail := fault(trial.expected[name], answers[trial][name], limits[name], heard)
                )
            }
            if not faults:
                return
            echoes = {key: echoes[key] for key in faults}
            if attempt == _NUDGES:
                (trial, name), detail = next(iter(faults.items()))
                raise _differs(trial, name, context + detail)
            nudged = self._nudged_original({trial for trial, _ in faults}, attempt)
            for (trial, name), heard in echoes.items():
                heard += [nudged[trial][name]] if nudged else []

    def _blame_optimizations(
        self, fast: Answers, plain: Answers, limits: dict[str, Tolerance]
    ) -> None:
        """A sound graph is still no use if onnxruntime's defaults break it and not the original."""

        def broken(want: Flat, got: Flat, name: str) -> bool:
            if want.form != got.form:
                return want.kind != got.kind or name not in self._flow.data_shaped_outputs
            gross = Tally().add(want, got).relative > limits[name].gross
            return gross or got.finite_share < want.finite_share

        suspects = [
            (trial, name)
            for trial, outputs in fast.items()
            for name, _ in _comparable(trial)
            if broken(plain[trial][name], outputs[name], name)
        ]
        if not suspects:
            return
        optimized = self._optimized_original(list(dict.fromkeys(trial for trial, _ in suspects)))
        echoes: Echoes = {}
        for trial, name in suspects:
            want, limit = trial.expected[name], limits[name]
            if not optimized or fault(want, optimized[trial][name], limit):
                self.notes.append(_ORT_BLAMED)
            else:
                echoes[trial, name] = []
        self._require_rounding(echoes, fast, limits, "with onnxruntime's optimizations on, ")

    def _nudged_original(self, trials: Iterable[Trial], attempt: int) -> Answers:
        """Return the original's answers with weights and inputs nudged; none if it fails."""
        if self._nudges_hang:
            return {}
        weights = nudged_weights(self._flow.model, attempt)
        try:
            session = Session(self._original, optimize=False, weights=weights)
            return {trial: answer(session, nudged_feed(trial.feed, attempt)) for trial in trials}
        except RunError as error:
            self._nudges_hang = isinstance(error, TimedOut)
            return {}

    def _optimized_original(self, trials: Sequence[Trial]) -> Answers:
        """Return the original's answers with onnxruntime's optimizations on; none if it fails."""
        try:
            session = Session(self._original)
            return {trial: answer(session, trial.feed) for trial in trials}
        except RunError:
            return {}


def open_original(original: bytes | Path, *, optimize: bool) -> Session:
    """Load the original, with the other setting of `optimize` if it only loads so."""
    try:
        return Session(original, optimize=optimize)
    except (TimedOut, Killed) as error:
        raise Unverifiable(f"the original does not load: {error}", error.remedy) from error
    except RunError as error:
        cause = str(error)
    if cause == OUT_OF_MEMORY:
        raise Unverifiable("there is not enough memory to load the original", MORE_MEMORY)
    try:
        return Session(original, optimize=not optimize)
    except Fault as error:
        raise Unverifiable(f"the original does not load: {error}", error.remedy) from error
    except RunError as error:
        remedy = "compare the two models in the runtime that you deploy to"
        if "opset" in cause.lower() or "IR version" in cause:
            remedy = f"upgrade onnxruntime, or {remedy}"
        raise Unverifiable(f"onnxruntime cannot load the original: {cause}", remedy) from error


def _comparable(trial: Trial) -> list[tuple[str, Flat]]:
    return [(name, want) for name, want in trial.expected.items() if name not in trial.random]


def _faulty(trial: Trial, outputs: dict[str, Flat], limits: dict[str, Tolerance]) -> bool:
    return any(fault(want, outputs[name], limits[name]) for name, want in _comparable(trial))


def _differs(trial: Trial, name: str, detail: str) -> VerificationError:
    return VerificationError(f"output {name!r} differs on {trial.label}: {detail}")
