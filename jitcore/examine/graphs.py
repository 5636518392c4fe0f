"""Running two ONNX models on the same inputs, whatever their differences."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

from jitcore import runtime
from jitcore.examine.differences import DifferenceSum, Observations
from jitcore.examine.pairing import bridge, paired
from jitcore.findings.examine import Unmeasured
from jitcore.graph.footprint import memory_shortage
from jitcore.optimizer.original import Original
from jitcore.optimizer.sources import GraphSource
from jitcore.passes.workspace import Progress
from jitcore.runtime import Fault, RunError, Session
from jitcore.verify import Samples, read_samples
from jitcore.verify.flow import Flow
from jitcore.verify.generate import Search
from jitcore.verify.interface import Feed, counted, feed_text, model_inputs
from jitcore.verify.latency import one_sample, time_in_turns
from jitcore.verify.scores import names_scores
from jitcore.verify.trial import Trial, Unverifiable, run_trial

_SAME_INPUTS = "give two models that take the same inputs"


class _Mismatch(Unverifiable):
    """Each model may run, but their interfaces do not meet."""


def compare_graphs(
    a: GraphSource, b: GraphSource, data: Path | None, progress: Progress
) -> Observations:
    pair = _Pair(a, b, data, progress)
    found = pair.found
    try:
        if runtime.version() is None:
            raise Unverifiable("onnxruntime is not installed", runtime.INSTALL_REMEDY)
        if shortage := memory_shortage(a.model, b.model):
            raise Unverifiable(f"both do not fit in memory: {shortage}", "free some memory")
        with Original(a, None, {}) as first, Original(b, None, {}) as second:
            progress("loading the models", 0, 0)
            with _load("A", first.path) as ours, _load("B", second.path) as theirs:
                pair.measure(ours, theirs)
    except Unverifiable as error:
        found.reason, found.remedy = error.reason, error.remedy
    except Fault as error:
        found.reason, found.remedy = str(error), error.remedy
    return found


class _Pair:
    def __init__(
        self, a: GraphSource, b: GraphSource, data: Path | None, progress: Progress
    ) -> None:
        self._flows, self._progress = (Flow(a.model), Flow(b.model)), progress
        self._bridge = bridge(model_inputs(a.model), model_inputs(b.model))
        self._samples: Samples | None = None
        ours, theirs = ([value.name or "" for value in x.model.graph.outputs] for x in (a, b))
        self._outputs = paired(ours, theirs)
        self.found = Observations(
            only_in_a=[name for name in ours if name not in self._outputs],
            only_in_b=[name for name in theirs if name not in self._outputs.values()],
        )
        if data is not None:
            self._samples = read_samples(data, a.model).with_shapes(a.model, self._fixed_shapes())

    def measure(self, a: Session, b: Session) -> None:
        """Two models that cannot share their inputs are still timed, each on its own."""
        try:
            self._measure_errors(a, b)
        except _Mismatch:
            self._measure_latency(a, b, share_inputs=False)
            raise
        self._measure_latency(a, b, share_inputs=True)

    def _fixed_shapes(self) -> dict[str, tuple[int, ...]]:
        """The inputs that B takes in one shape only, so that samples are cut to fit it."""
        sizes = {
            spec.name: tuple(dim for dim in spec.dims if isinstance(dim, int))
            for spec in self._bridge.inputs
            if spec.dims and all(isinstance(dim, int) for dim in spec.dims)
        }
        own = {spec.name: spec.dims for spec in model_inputs(self._flows[0].model)}
        return {name: shape for name, shape in sizes.items() if shape != own[name]}

    def _note_interfaces(self) -> None:
        targets = self._bridge.targets
        inputs = {name: target.name for name, target in targets.items()}
        for kind, names in (("Input", inputs), ("Output", self._outputs)):
            self.found.notes += [
                f"{kind} {ours!r} of A was paired with {theirs!r} of B, by position."
                for ours, theirs in names.items()
                if ours != theirs
            ]
        for spec in self._bridge.inputs:
            if spec.name not in targets:
                self.found.notes += [f"B has no input {spec.name!r}."] * spec.required
            elif (theirs := targets[spec.name].dtype) != spec.dtype:
                self.found.notes.append(f"Input {spec.name!r} is {spec.dtype} in A, {theirs} in B.")

    def _measure_errors(self, a: Session, b: Session) -> None:
        if unfed := self._bridge.unfed:
            raise _Mismatch(f"B needs the input {unfed[0]!r}, which A lacks", _SAME_INPUTS)
        if not self._outputs:
            raise _Mismatch("their outputs differ in names and in number", "name them alike")
        self._note_interfaces()
        sums = {
            name: DifferenceSum(name, other, is_scores=names_scores(name) or names_scores(other))
            for name, other in self._outputs.items()
        }
        for ours, theirs in self._trial_pairs(a, b):
            for name, other in self._outputs.items():
                if name in ours.random or other in theirs.random:
                    sums[name].skip(Unmeasured.RANDOM())
                else:
                    sums[name].add(ours.expected[name], theirs.expected[other])
        self.found.differences = [total.result() for total in sums.values()]

    def _trial_pairs(self, a: Session, b: Session) -> Iterator[tuple[Trial, Trial]]:
        """Generated inputs that B refuses are left out, as long as it takes some."""
        refusals, count = [], 0
        for trial in self._trials(a):
            feed = self._bridge.carry(trial.feed)
            try:
                theirs = run_trial(b, trial.name, feed, self._flows[1].random_outputs)
            except Fault as error:
                raise Unverifiable(f"B does not run: {error}", error.remedy) from error
            except RunError as error:
                refusals.append(f"B does not run on {feed_text(feed)}: {error}")
                if self._samples is not None:
                    raise _Mismatch(refusals[0], _SAME_INPUTS) from error
            else:
                count += 1
                yield trial, theirs
        if not count:
            raise _Mismatch(refusals[0], _SAME_INPUTS)
        self.found.notes += refusals[:1]
        self.found.description = (
            counted(count, "generated input set")
            if self._samples is None
            else counted(self._samples.count, "given sample")
        )

    def _trials(self, a: Session) -> Iterable[Trial]:
        self._progress("comparing outputs", 0, 0)
        if self._samples is not None:
            return self._given_trials(a, self._samples)
        search = Search(a, self._bridge.inputs, self._flows[0])
        try:
            trials = search.trials(stress=False)
        except Unverifiable as error:
            remedy = error.remedy.partition(", or valid shapes")[0]  # compare has no such flag
            raise Unverifiable(error.reason.replace("the original", "A"), remedy) from error
        self.found.notes += [note.replace("The original", "A") for note in search.notes]
        return trials

    def _given_trials(self, a: Session, samples: Samples) -> Iterator[Trial]:
        # What looked like a batch axis may not be one.
        divisible = one_sample(a, samples) is samples.first
        feeds: Sequence[Feed] = samples.batches if divisible else samples.whole
        for done, feed in enumerate(feeds):
            self._progress("comparing outputs", done, len(feeds))
            try:
                trial = run_trial(a, "the samples", feed, self._flows[0].random_outputs)
            except RunError as error:
                reason = f"A does not run on the samples ({feed_text(feed)}): {error}"
                raise Unverifiable(reason, "check the samples' shapes and ranges") from error
            yield trial

    def _measure_latency(self, a: Session, b: Session, *, share_inputs: bool) -> None:
        self._progress("timing", 0, 0)
        try:
            inputs = self._bridge.inputs if share_inputs else model_inputs(self._flows[0].model)
            if self._samples is None:
                ours = Search(a, inputs, self._flows[0]).typical_feed()
            else:
                ours = one_sample(a, self._samples)
            if share_inputs:
                theirs = self._bridge.carry(ours)
            else:
                flow = self._flows[1]
                theirs = Search(b, model_inputs(flow.model), flow).typical_feed()
            self.found.latency = time_in_turns((a, b), (ours, theirs))
        except (RunError, Unverifiable) as error:
            self.found.notes.append(f"The models could not be timed: {error}")


def _load(label: str, path: Path) -> closing[Session]:
    try:
        return closing(Session(path))
    except RunError as error:
        remedy = "run both in the runtime that you deploy to"
        raise Unverifiable(f"onnxruntime cannot load {label}: {error}", remedy) from error
