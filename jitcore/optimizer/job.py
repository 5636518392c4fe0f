"""One call of the optimizer, from the model as given to a verified and written result."""

import dataclasses
import functools
import os
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from jitcore import runtime
from jitcore.config import Config, needs_samples
from jitcore.errors import InvalidType, InvalidValue, UnsupportedOperation, VerificationError
from jitcore.graph.engine import RuleFault
from jitcore.graph.inlining import inline_functions
from jitcore.graph.stored import bytes_by_type, stored_tensors
from jitcore.io.atomic import check_writable
from jitcore.io.models import copy_model, stage_model, to_proto
from jitcore.io.sources import as_onnx_output, as_path
from jitcore.io.spill import SPILL, Spill
from jitcore.io.tensors import save
from jitcore.optimizer.advice import advice
from jitcore.optimizer.blame import find_culprit
from jitcore.optimizer.original import Original
from jitcore.optimizer.schedule import Schedule, why_off
from jitcore.optimizer.sources import GraphSource
from jitcore.passes import Pass
from jitcore.passes.workspace import Progress, Workspace, no_progress
from jitcore.report.data import Report, Result
from jitcore.search.tuning import tune
from jitcore.verify import Latency, ResultStuck, Samples, Verification, read_samples

_MAX_REDOS = 4
_SWITCHED_OFF = Verification.skipped("verification was switched off")


@dataclass(frozen=True)
class Job:
    """What to make, and how to run. The fields are the arguments of `optimize`."""

    passes: Sequence[Pass]
    config: Config
    output: str | os.PathLike[str] | None = None
    data: Any = None
    verify: bool = True
    benchmark: bool = False
    external_data: bool | None = None
    progress: Progress | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.output, str | os.PathLike | None):
            hint = " Pass it as config=." if isinstance(self.output, Config) else ""
            raise InvalidType(f"output must be a path, not {type(self.output).__name__}.{hint}")
        if self.progress is not None and not callable(self.progress):
            raise InvalidType(
                f"progress must be a function of (stage, done, total), not {self.progress!r}."
            )

    def run(self, source: GraphSource | dict[str, Any]) -> Result:
        return (
            self._on_graph(source) if isinstance(source, GraphSource) else self._on_mapping(source)
        )

    def _on_mapping(self, tensors: dict[str, Any]) -> Result:
        if self.data is not None or self.benchmark or self.external_data:
            raise UnsupportedOperation(
                "A mapping has no graph to run, so data, benchmark and external_data do not apply."
            )
        if self.config.max_error is not None or self.config.activations:
            raise UnsupportedOperation(
                "A mapping has no graph to run, so no budget or activations."
            )
        if self.output is not None:
            check_writable(as_path(self.output).absolute(), through_link=True)
        done = Schedule(tensors, self.passes, self.config, Workspace(self.progress or no_progress))
        done.run()
        if self.output is not None:
            save(self.output, {**tensors, **done.workspace.encoded})
        check = Verification.skipped("a mapping has no graph to run")
        return Result(tensors, self._report(done, done.first.nbytes, done.last.nbytes, check, None))

    def _on_graph(self, source: GraphSource) -> Result:
        source.model.meta[SPILL] = Spill(self._checked_output())
        runtime.chosen_seconds()  # a wrong setting is refused before the work
        if self.verify or self.benchmark or self.data is not None:
            runtime.start_early()
        samples = None if self.data is None else read_samples(self.data, source.model)
        shapes = {name: tuple(dims) for name, dims in self.config.input_shapes.items()}
        compresses = any(step.lossy and not why_off(step, self.config) for step in self.passes)
        if samples is None and compresses and (reason := needs_samples(self.config)):
            raise InvalidValue(f"{reason} Give some with --data; 16 are often enough.")
        fitted = samples and samples.with_shapes(source.model, shapes)
        left_out: dict[str, str] = {}
        with Original(source, samples, shapes) as original:
            while True:
                done = self._transform(source.model, self.passes, left_out, fitted)
                try:
                    return self._deliver(original, done, left_out)
                except ResultStuck:
                    raise  # every step of the search for a culprit would wait as long
                except VerificationError as error:
                    is_right = functools.partial(self._is_right_without, original)
                    fired = list(+done.workspace.rules)
                    culprit = find_culprit(fired, is_right) if len(left_out) < _MAX_REDOS else None
                    if culprit is None:
                        raise
                    left_out[culprit] = f"changed the results: {error}"

    def _checked_output(self) -> Path | None:
        if self.output is None:
            return None
        output = as_onnx_output(self.output).absolute()
        check_writable(output, through_link=not self.external_data)
        return output

    def _deliver(self, original: Original, done: Schedule, left_out: dict[str, str]) -> Result:
        model, bytes_before = done.model, original.source.size()
        assert isinstance(model, ir.Model)
        check, latency, bytes_after = _SWITCHED_OFF, None, done.last.nbytes
        # A budget is a promise, so it is confirmed even where verification is switched off.
        verifies = self.verify or (done.lossy and self.config.max_error is not None)
        with ExitStack() as stack:
            if verifies or self.benchmark or self.output is not None:
                staging = stage_model(model, self.output, external_data=self.external_data)
                staged = stack.enter_context(staging)
            if verifies:
                check = _verify(original, model, staged.path, done, self.config)
            if self.benchmark:
                latency = _time(original, model, staged.path, done)
            result = to_proto(model) if original.source.is_proto else model
            if self.output is not None:
                staged.commit()
                bytes_after = staged.size
        del model.meta[SPILL]  # its tensors hold on to what they need
        for rule, cause in left_out.items():
            done.workspace.note(f"The rule {rule} was left out, as it {cause}")
        report = self._report(done, bytes_before, bytes_after, check, latency)
        return Result(result, dataclasses.replace(report, rules_left_out=dict(left_out)))

    def _transform(
        self,
        model: ir.Model,
        passes: Sequence[Pass],
        left_out: dict[str, str],
        samples: Samples | None = None,
    ) -> Schedule:
        """Run the passes on a copy. A rule that breaks down is added to `left_out`."""
        inlining, grows = inline_functions.__name__, set[str]()
        while True:
            workspace = Workspace(self.progress or no_progress, frozenset({*left_out, *grows}))
            workspace.tune = None if samples is None else functools.partial(tune, samples)
            done = Schedule(copy_model(model), passes, self.config, workspace)
            try:
                done.run()
            except RuleFault as fault:
                if fault.rule in left_out:
                    raise
                left_out[fault.rule] = fault.cause
                continue
            if done.last.nbytes <= done.first.nbytes or not workspace.rules[inlining]:
                return done
            grows.add(inlining)

    def _is_right_without(self, original: Original, rules: Collection[str]) -> bool:
        exact = [step for step in self.passes if not step.lossy]
        model = self._transform(original.source.model, exact, dict.fromkeys(rules, "")).model
        assert isinstance(model, ir.Model)
        try:
            original.verify(model, lossy=False)
        except VerificationError:
            return False
        return True

    def _report(
        self, done: Schedule, before: int, after: int, check: Verification, latency: Latency | None
    ) -> Report:
        passes, tuning = list(done.reports.values()), done.workspace.tuning
        stored = stored_tensors(done.model) if isinstance(done.model, ir.Model) else ()
        return Report(
            bytes_before=before,
            bytes_after=after,
            nodes_before=len(done.first.nodes),
            nodes_after=len(done.last.nodes),
            applied_passes=[item.name for item in passes if item.applied],
            operations_removed=sum(item.operations_removed for item in passes),
            operations_modified=sum(item.operations_modified for item in passes),
            size_reduction_bytes=before - after,
            precision_preserved=not done.lossy,
            speedup=latency.speedup if latency else None,
            latency=latency,
            verification=check,
            passes=passes,
            tensors=done.workspace.tensors,
            notes=[*done.workspace.notes, *advice(self.config, done)],
            config=self.config,
            plan=tuning.config if tuning and tuning.config != self.config else None,
            trials=list(tuning.trials) if tuning else [],
            operators_before=done.first.operators(),
            operators_after=done.last.operators(),
            bytes_by_type=bytes_by_type(stored),
        )


def _verify(
    original: Original, result: ir.Model, written: Path, done: Schedule, config: Config
) -> Verification:
    progress, exact = done.workspace.progress, done.workspace.exact
    progress("verification", 0, 2)
    if done.lossy and exact is not None:
        original.verify(exact, lossy=False)
    progress("verification", 1, 2)
    unseen = done.workspace.tuning.held_out if done.lossy and done.workspace.tuning else None
    check = original.verify(result, written, lossy=done.lossy, samples=unseen, metric=config.metric)
    progress("verification", 2, 2)
    if done.lossy and config.max_error is not None and (check.error or 0) > config.max_error:
        raise VerificationError(
            f"The error is {check.error:.3g}, above the budget of {config.max_error:g}. Raise the "
            "budget, or leave out the overrides and lossy passes that use it up."
        )
    if unseen is not None and check.verified:
        return dataclasses.replace(
            check, description=f"{check.description} that calibration did not see"
        )
    return check


def _time(original: Original, result: ir.Model, written: Path, done: Schedule) -> Latency | None:
    done.workspace.progress("benchmark", 0, 1)
    try:
        return original.time(result, written)
    except runtime.RunError as error:
        done.workspace.note(f"The models could not be timed: {error}")
        return None
