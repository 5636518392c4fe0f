"""The ways in which verification runs an original and its result, one in memory at a time."""

import itertools
from collections.abc import Iterable, Sequence

from jitcore.errors import VerificationError
from jitcore.findings.verification import Remedy, Skipped
from jitcore.runtime import Fault, Killed, NotEnoughMemory, RunError, Runtime, Session, TimedOut
from jitcore.runtime.limits import Limits
from jitcore.verify.cases import Case
from jitcore.verify.outputs import Outputs, as_outputs, changed_form
from jitcore.verify.perturb import perturbed_feed, perturbed_weights
from jitcore.verify.runnable import Runnable
from jitcore.verify.unverifiable import Unverifiable, cannot_load

_MOST_SLOWDOWN = 20  # a result may always take this many times as long as the original

Answers = dict[Case, Outputs]


class ResultStuck(VerificationError):
    """The result hung, or was killed for its memory. Trying it again would cost as much."""


class _DoesNotRun(VerificationError):
    """onnxruntime refuses the result, or crashes on it."""


class _LostRandomness(VerificationError):
    """A random output has been frozen, or tied to another."""


def differs(case: Case, name: str, detail: str) -> VerificationError:
    return VerificationError(f"output {name!r} differs on {case.label}: {detail}")


class ModelPair:
    """`optimize` always means onnxruntime's own graph optimizations, which users leave on."""

    def __init__(self, runtime: Runtime, original: Runnable, result: Runnable) -> None:
        self._runtime, self.original, self._result = runtime, original, result
        self._perturbed_runs_hang = False

    def open_original(self, *, optimize: bool) -> Session:
        """Load it with the other setting of `optimize` if need be. Raises Unverifiable."""
        try:
            return self.original.session(self._runtime, optimize=optimize)
        except (TimedOut, Killed, NotEnoughMemory) as error:
            raise cannot_load("the original", error) from error
        except RunError as first:
            try:
                return self.original.session(self._runtime, optimize=not optimize)
            except RunError as second:
                cause = second if isinstance(second, Fault) else RunError(str(first))
                raise cannot_load("the original", cause) from second

    def run_optimized_original(self, cases: Iterable[Case]) -> Answers:
        """Return no answers if it fails."""
        try:
            with self.original.session(self._runtime, optimize=True) as session:
                return {case: as_outputs(session.run(case.feed)) for case in cases}
        except RunError:
            return {}

    def run_perturbed_original(self, cases: Iterable[Case], attempt: int) -> Answers:
        """Run it with the last bits of its weights and inputs changed. No answers if it fails."""
        if self._perturbed_runs_hang:
            return {}
        weights = perturbed_weights(self.original.model, attempt)
        try:
            with self.original.session(self._runtime, optimize=False, weights=weights) as session:
                return {
                    case: as_outputs(session.run(perturbed_feed(case.feed, attempt)))
                    for case in cases
                }
        except RunError as error:
            self._perturbed_runs_hang = isinstance(error, TimedOut)
            return {}

    def run_optimized_result(self, cases: Sequence[Case]) -> Answers | None:
        """Run it as users will. None where the optimizations, not the result, are at fault."""
        try:
            return self.run_result(cases, optimize=True)
        except (_DoesNotRun, ResultStuck):
            if self.run_optimized_original(cases):
                raise
        except _LostRandomness:
            pass  # onnxruntime merges some random operators by itself
        return None

    def run_result(self, cases: Sequence[Case], *, optimize: bool) -> Answers:
        """Raises VerificationError if it fails, or Unverifiable if memory runs out."""
        answers, step = {}, "load in onnxruntime"
        limits = Limits(fewest_seconds=_MOST_SLOWDOWN * max(case.seconds for case in cases))
        try:
            with self._result.session(self._runtime, optimize=optimize, limits=limits) as session:
                for case in cases:
                    step = f"run on {case.label}"
                    answers[case] = self._answer(session, case)
        except (TimedOut, Killed) as error:
            remedy = (
                "If it is only slow, set JITCORE_RUN_TIMEOUT to more seconds."
                if isinstance(error, TimedOut)
                else "Free some memory, or give fewer or smaller samples with --data."
            )
            raise ResultStuck(f"the result does not {step}: {error}. {remedy}") from error
        except NotEnoughMemory as error:
            reason = Skipped.NO_MEMORY_TO_RUN(model="the result")
            raise Unverifiable(reason, Remedy.MORE_MEMORY()) from error
        except RunError as error:
            raise _DoesNotRun(f"the result does not {step}: {error}") from error
        return answers

    def may_change_shape(self, name: str) -> bool:
        """Tell whether an output's shape depends on values, which a sound result may move."""
        return name in self.original.flow.data_shaped_outputs

    def _answer(self, session: Session, case: Case) -> Outputs:
        outputs = as_outputs(session.run(case.feed))
        if list(outputs) != list(case.expected):
            raise VerificationError(
                f"the result's outputs are {list(outputs)}, but the original's are "
                f"{list(case.expected)}"
            )
        if case.random:
            self._check_random(case, outputs, as_outputs(session.run(case.feed)))
        return outputs

    def _check_random(self, case: Case, got: Outputs, again: Outputs) -> None:
        """Random values cannot be compared, but they must stay finite, random and independent."""
        for name in sorted(case.random):
            want = case.expected[name]
            if change := changed_form(want, got[name], any_shape=self.may_change_shape(name)):
                raise differs(case, name, change)
            if want.finite_share == 1 and max(got[name].finite_share, again[name].finite_share) < 1:
                raise differs(case, name, "it turned NaN or infinite")
            if name in case.clearly_random and not got[name].count_changes(again[name]):
                raise _LostRandomness(f"output {name!r} was random, and is the same on every run")
        for name, other in itertools.combinations(sorted(case.clearly_random), 2):
            apart = case.expected[name].count_changes(case.expected[other])
            if apart and not any(run[name].count_changes(run[other]) for run in (got, again)):
                raise _LostRandomness(f"output {name!r} shares its random draws with {other!r}")
