"""Verification: choosing the inputs, running both models in turn, and writing the record."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from jitcore import runtime
from jitcore.errors import InvalidValue
from jitcore.runtime import Fault, RunError
from jitcore.verify.flow import Flow
from jitcore.verify.generate import GIVE_SAMPLES, Search
from jitcore.verify.interface import Feed, Input, Shapes, counted, feed_text, model_inputs
from jitcore.verify.judge import MORE_MEMORY, Judge, open_original
from jitcore.verify.metrics import Meter, Metric
from jitcore.verify.result import Verification
from jitcore.verify.samples import Samples
from jitcore.verify.trial import Trial, Unverifiable, run_trial

# The original's outputs are kept while the result runs. Past this size the two take turns.
_ROUND_BYTES = 256 << 20
# Where rounding explains an error this large, it would explain a fault too.
_MEANINGLESS_ERROR = 0.3


class _Refused(Exception):
    """The original does not run on one of the user's batches."""


def verify(
    model: ir.Model,
    original: bytes | Path,
    candidate: bytes | Path,
    *,
    samples: Samples | None,
    lossy: bool,
    input_shapes: Shapes | None = None,
    metric: Metric = "rel_l2",
) -> Verification:
    """Run `candidate` against `original`, whose graph is `model`, one in memory at a time.

    Raises VerificationError for a result that must not be written, and InvalidValue for samples
    that the original refuses. Where the original cannot be run, the record says why.
    """
    if runtime.version() is None:
        return Verification.skipped("onnxruntime is not installed", runtime.INSTALL_REMEDY)
    job = _Job(Flow(model), model_inputs(model, input_shapes), original, candidate, lossy, metric)
    try:
        if samples is None:
            return job.on_generated()
        return job.on_samples(samples.with_shapes(model, input_shapes or {}))
    except Unverifiable as error:
        return Verification.skipped(error.reason, error.remedy)
    except MemoryError:
        return Verification.skipped("there is not enough memory to compare outputs", MORE_MEMORY)


class _Job:
    def __init__(
        self,
        flow: Flow,
        inputs: list[Input],
        original: bytes | Path,
        candidate: bytes | Path,
        lossy: bool,
        metric: Metric,
    ) -> None:
        self._flow, self._inputs, self._lossy = flow, inputs, lossy
        self._original, self._candidate, self._metric = original, candidate, metric

    def on_generated(self) -> Verification:
        trials, notes = self._generate()
        judge, decide = self._judge()
        decide(trials)
        shapes = dict.fromkeys(feed_text(trial.feed, limit=1) for trial in trials[:3])
        description = f"{counted(len(trials), 'generated input set')} ({'; '.join(shapes)})"
        return self._record(judge, "generated", description, notes)

    def on_samples(self, samples: Samples) -> Verification:
        ways: list[tuple[Sequence[Feed], Sequence[int | None]]] = [
            (samples.batches, samples.counts)
        ]
        if len(samples.whole) < len(samples.batches):
            # What looked like a batch axis may not be one.
            ways.append((samples.whole, [None] * len(samples.whole)))
        refusals = []
        for feeds, counts in ways:
            try:
                judge = self._in_rounds(feeds, counts)
            except _Refused as refusal:
                refusals.append(str(refusal))
                continue
            return self._record(judge, "data", f"{counted(samples.count, 'given sample')}", [])
        try:
            self._generate()
        except Unverifiable as error:
            raise Unverifiable(
                f"the original runs neither on generated inputs nor on {refusals[0]}",
                "check that the samples suit the model, and that it runs in onnxruntime",
            ) from error
        raise InvalidValue(
            f"the model does not run on {refusals[0]}; it runs on generated inputs, so check the "
            "samples' shapes and ranges"
        )

    def _judge(self) -> tuple[Judge, Callable[[Sequence[Trial]], None]]:
        meter = Meter(self._metric, every=self._lossy)
        judge = Judge(self._flow, self._original, self._candidate, meter)
        return judge, judge.lossy if self._lossy else judge.lossless

    def _generate(self) -> tuple[list[Trial], list[str]]:
        session = open_original(self._original, optimize=self._lossy)
        search = Search(session, self._inputs, self._flow)
        return search.trials(stress=not self._lossy), search.notes

    def _in_rounds(self, feeds: Sequence[Feed], counts: Sequence[int | None]) -> Judge:
        judge, decide = self._judge()
        pending = deque(
            (f"batch {i} of the samples" if len(feeds) > 1 else "the samples", feed, count)
            for i, (feed, count) in enumerate(zip(feeds, counts, strict=True), 1)
        )
        while pending:
            decide(self._next_round(pending))
        return judge

    def _next_round(self, pending: deque[tuple[str, Feed, int | None]]) -> list[Trial]:
        session = open_original(self._original, optimize=self._lossy)
        trials, size = [], 0
        while pending and size < _ROUND_BYTES:
            name, feed, count = pending.popleft()
            try:
                trial = run_trial(session, name, feed, self._flow.random_outputs)
            except Fault as error:
                reason = f"the original does not run on {name} ({feed_text(feed)}): {error}"
                raise Unverifiable(reason, error.remedy) from error
            except RunError as error:
                if str(error) == runtime.OUT_OF_MEMORY:
                    reason = "there is not enough memory to run the original"
                    raise Unverifiable(reason, MORE_MEMORY) from error
                raise _Refused(f"{name} ({feed_text(feed)}): {error}") from error
            trials.append(replace(trial, samples=count))
            size += trial.nbytes
        return trials

    def _record(
        self, judge: Judge, inputs: str, description: str, notes: list[str]
    ) -> Verification:
        meter = judge.meter
        tallies = {
            v.name or "": meter.tallies[v.name or ""] for v in self._flow.model.graph.outputs
        }
        outputs = {name: tally.to_dict() for name, tally in tallies.items()}
        notes = [*notes, *dict.fromkeys(judge.notes)]
        for name, tally in tallies.items():
            sets = f"of {counted(judge.trials, 'input set')}"
            if count := judge.random[name]:
                where = "" if count == judge.trials else f" on {count} {sets}"
                notes.append(
                    f"Output {name!r} depends on random operators, and was compared in type and "
                    f"shape only{where}."
                )
            elif not tally.compared:
                notes.append(f"Output {name!r} was empty or held no finite value on these inputs.")
            if count := judge.reshaped[name]:
                notes.append(
                    f"The shape of output {name!r} depends on the data, and changed on {count} "
                    f"{sets}; elements that only one model gave count as errors in full."
                )
            if self._lossy and tally.mismatch:
                notes.append(f"{tally.mismatch:.1%} of the elements of output {name!r} changed.")
        record = Verification(
            verified=True,
            inputs=inputs,
            description=description,
            rel_l2=meter.named["rel_l2"],
            kl=meter.scores.kl if self._lossy else None,
            top1=meter.scores.top1 if self._lossy else None,
            error=meter.error,
            max_abs_error=_worst(errors["max_abs_error"] for errors in outputs.values()),
            outputs=outputs,
            notes=tuple(notes),
        )
        compared = [name for name, tally in tallies.items() if tally.compared]
        swamped = [name for name in compared if not self._lossy and _is_swamped(outputs[name])]
        if compared and not swamped:
            return record
        if swamped:
            reason = (
                f"rounding alone changes the original's output {swamped[0]!r} too much to compare "
                "with it"
            )
            remedy = GIVE_SAMPLES if inputs == "generated" else "compare the two on your task"
        elif judge.random:
            reason = "random operators keep the outputs' values from being compared"
            remedy = "give samples that switch the noise off with --data, if the model has such"
        else:
            reason = "the original's outputs were empty or held no finite value"
            remedy = GIVE_SAMPLES if inputs == "generated" else "give samples that produce results"
        return replace(record, verified=False, reason=reason, remedy=remedy)


def _is_swamped(errors: Mapping[str, float | None]) -> bool:
    error = errors["mismatch"] if errors["rel_l2"] is None else errors["rel_l2"]
    return (error or 0) > _MEANINGLESS_ERROR


def _worst(figures: Iterable[float | None]) -> float | None:
    return max((figure for figure in figures if figure is not None), default=None)
