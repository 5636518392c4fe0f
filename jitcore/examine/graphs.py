"""Running two ONNX models on the same inputs, whatever their differences."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from jitcore.examine.differences import DifferenceSum, Observations
from jitcore.examine.pairing import Pairing
from jitcore.findings import code_of
from jitcore.findings.examine import ComparedOn, CompareNote, NotCompared, ToCompare, Unmeasured
from jitcore.findings.verification import Inputs, Remedy, Skipped
from jitcore.graph.footprint import memory_shortage
from jitcore.runtime import Fault, RunError, Runtime, Session
from jitcore.samples import Samples, feed_text, model_inputs, read_samples
from jitcore.support.progress import Progress
from jitcore.support.text import counted
from jitcore.verify import (
    Case,
    InputSearch,
    Runnable,
    Unverifiable,
    names_scores,
    require_runtime,
    run_case,
    runnable_batches,
    time_in_turns,
    timing_feed,
)


class _Incompatible(Unverifiable):
    """Each model may run, but not on the other's inputs, or not to outputs that can be paired."""


def compare_graphs(
    runtime: Runtime, a: Runnable, b: Runnable, data: Path | None, progress: Progress
) -> Observations:
    pairing = Pairing.of(a.model, b.model)
    found = Observations(only_in_a=pairing.only_in_a, only_in_b=pairing.only_in_b)
    samples = None if data is None else read_samples(data, a.model)
    samples = samples and samples.with_shapes(a.model, pairing.fixed_shapes)
    try:
        require_runtime(runtime)
        if shortage := memory_shortage(a.model, b.model):
            raise Unverifiable(NotCompared.NO_MEMORY(shortage=shortage), ToCompare.FREE_MEMORY())
        progress("loading the models", 0, 0)
        with _load(runtime, a, "A") as ours, _load(runtime, b, "B") as theirs:
            pair = _LoadedPair(a, ours, b, theirs, pairing, samples, progress, found)
            try:
                pair.measure_errors()
            except _Incompatible as error:
                found.reason, found.remedy = error.reason, error.remedy
            pair.measure_latency(runtime, same_inputs=found.reason is None)
    except Unverifiable as error:
        has_no_flag = code_of(error.remedy) is Remedy.SAMPLES_OR_SHAPES  # --input-shape
        found.reason = error.reason
        found.remedy = Remedy.GIVE_SAMPLES() if has_no_flag else error.remedy
    except Fault as error:
        found.reason, found.remedy = NotCompared.FAULT(error=str(error)), error.remedy
    return found


def _load(runtime: Runtime, model: Runnable, name: str) -> Session:
    try:
        return model.session(runtime)
    except RunError as error:
        reason = Skipped.CANNOT_LOAD(model=name, error=str(error))
        raise Unverifiable(reason, ToCompare.OTHER_RUNTIME()) from error


@dataclass(frozen=True)
class _LoadedPair:
    """What it measures goes into `found`."""

    a: Runnable
    session_a: Session
    b: Runnable
    session_b: Session
    pairing: Pairing
    samples: Samples | None
    progress: Progress
    found: Observations

    def measure_errors(self) -> None:
        if unfed := self.pairing.unfed:
            raise _Incompatible(NotCompared.MISSING_INPUT(name=unfed[0]), ToCompare.SAME_INPUTS())
        if not (outputs := self.pairing.outputs):
            raise _Incompatible(NotCompared.OTHER_OUTPUTS(), ToCompare.SAME_OUTPUTS())
        self.found.notes += self.pairing.notes()
        sums = {
            name: DifferenceSum(name, other, is_scores=names_scores(name) or names_scores(other))
            for name, other in outputs.items()
        }
        for ours, theirs in self._cases_of_both():
            for name, other in outputs.items():
                if name in ours.random or other in theirs.random:
                    sums[name].skip(Unmeasured.RANDOM())
                else:
                    sums[name].add(ours.expected[name], theirs.expected[other])
        self.found.differences = [total.result() for total in sums.values()]

    def measure_latency(self, runtime: Runtime, *, same_inputs: bool) -> None:
        """Two models that cannot share their inputs are still timed, each on its own."""
        self.progress("timing", 0, 0)
        a, b = self.session_a, self.session_b
        inputs = self.pairing.inputs if same_inputs else model_inputs(self.a.model)
        try:
            ours = timing_feed(a, self.a.flow, inputs, self.samples, "A")
            if same_inputs:
                theirs = self.pairing.feed_for_b(ours)
            else:
                theirs = timing_feed(b, self.b.flow, model_inputs(self.b.model), None, "B")
            self.found.latency = time_in_turns(runtime, (a, b), (ours, theirs))
        except (RunError, Unverifiable) as error:
            self.found.notes.append(CompareNote.NOT_TIMED(error=str(error)))

    def _cases_of_both(self) -> Iterator[tuple[Case, Case]]:
        """Generated inputs that B refuses are left out, as long as it takes some."""
        self.progress("comparing outputs", 0, 0)
        refusals, count = [], 0
        for case in self._generated() if self.samples is None else self._given(self.samples):
            feed = self.pairing.feed_for_b(case.feed)
            try:
                theirs = run_case(self.session_b, case.name, feed, self.b.flow)
            except Fault as error:
                raise Unverifiable(NotCompared.B_FAILS(error=str(error)), error.remedy) from error
            except RunError as error:
                refusals.append(NotCompared.B_REFUSES(feed=feed_text(feed), error=str(error)))
                if self.samples is not None:
                    raise _Incompatible(refusals[0], ToCompare.SAME_INPUTS()) from error
            else:
                count += 1
                yield case, theirs
        if not count:
            raise _Incompatible(refusals[0], ToCompare.SAME_INPUTS())
        self.found.notes += refusals[:1]
        self.found.description = (
            ComparedOn.GENERATED(sets=counted(count, "generated input set"))
            if self.samples is None
            else Inputs.GIVEN(samples=counted(self.samples.count, "given sample"))
        )

    def _generated(self) -> Iterable[Case]:
        search = InputSearch(self.session_a, self.a.flow, self.pairing.inputs, "A")
        cases = search.cases(stress=False)
        self.found.notes += search.notes
        return cases

    def _given(self, samples: Samples) -> Iterator[Case]:
        feeds = runnable_batches(self.session_a, samples)
        for done, feed in enumerate(feeds):
            self.progress("comparing outputs", done, len(feeds))
            try:
                case = run_case(self.session_a, "the samples", feed, self.a.flow)
            except RunError as error:
                reason = NotCompared.A_REFUSES(feed=feed_text(feed), error=str(error))
                raise Unverifiable(reason, ToCompare.CHECK_SAMPLES()) from error
            yield case
