"""One call of the optimizer, from the model as given to a verified and written result."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from jitcore import runtime
from jitcore.config import Config
from jitcore.errors import InvalidType, UnsupportedOperation
from jitcore.graph.inlining import inline_functions
from jitcore.io.models import copy_model, stage_model, to_proto
from jitcore.io.tensors import save
from jitcore.optimizer.advice import advice
from jitcore.optimizer.report import Report, Result
from jitcore.optimizer.schedule import Schedule
from jitcore.optimizer.sources import GraphSource
from jitcore.passes import Pass
from jitcore.passes.workspace import Progress, Workspace, no_progress
from jitcore.verify import Latency, Samples, Verification, measure_latency, read_samples, verify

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
        done = Schedule(tensors, self.passes, self.config, Workspace(self.progress or no_progress))
        done.run()
        if self.output is not None:
            save(self.output, {**tensors, **done.workspace.encoded})
        check = Verification.skipped("a mapping has no graph to run")
        return Result(tensors, self._report(done, done.first.nbytes, done.last.nbytes, check, None))

    def _on_graph(self, source: GraphSource) -> Result:
        samples = None if self.data is None else read_samples(self.data, source.model)
        bytes_before = source.size()
        done = self._transform(source.model)
        model = done.model
        assert isinstance(model, ir.Model)
        check, latency, bytes_after = _SWITCHED_OFF, None, done.last.nbytes
        with ExitStack() as stack:
            if self.verify or self.benchmark or self.output is not None:
                staging = stage_model(model, self.output, external_data=self.external_data)
                staged = stack.enter_context(staging)
            if self.verify or self.benchmark:
                original = source.path or stack.enter_context(_on_disk(source.model))
            if self.verify:
                check = self._verify(source.model, original, staged.path, done, samples)
            if self.benchmark:
                latency = self._time(source.model, original, staged.path, done, samples)
            result = to_proto(model) if source.is_proto else model
            if self.output is not None:
                staged.commit()
                bytes_after = staged.size
        return Result(result, self._report(done, bytes_before, bytes_after, check, latency))

    def _transform(self, original: ir.Model, disabled: frozenset[str] = frozenset()) -> Schedule:
        workspace = Workspace(self.progress or no_progress, disabled)
        done = Schedule(copy_model(original), self.passes, self.config, workspace)
        done.run()
        inlining = inline_functions.__name__
        if done.last.nbytes > done.first.nbytes and workspace.rules[inlining]:
            return self._transform(original, disabled | {inlining})
        return done

    def _verify(
        self, model: ir.Model, original: Path, result: Path, done: Schedule, samples: Samples | None
    ) -> Verification:
        shapes = {name: tuple(dims) for name, dims in self.config.input_shapes.items()}
        progress, exact = done.workspace.progress, done.workspace.exact
        progress("verification", 0, 2)
        if done.lossy and exact is not None:
            with _on_disk(exact) as path:
                verify(model, original, path, samples=samples, lossy=False, input_shapes=shapes)
        progress("verification", 1, 2)
        check = verify(
            model, original, result, samples=samples, lossy=done.lossy, input_shapes=shapes
        )
        progress("verification", 2, 2)
        return check

    def _time(
        self, model: ir.Model, original: Path, result: Path, done: Schedule, samples: Samples | None
    ) -> Latency | None:
        shapes = {name: tuple(dims) for name, dims in self.config.input_shapes.items()}
        done.workspace.progress("benchmark", 0, 1)
        try:
            return measure_latency(model, original, result, samples=samples, input_shapes=shapes)
        except runtime.RunError as error:
            done.workspace.note(f"The models could not be timed: {error}")
            return None

    def _report(
        self, done: Schedule, before: int, after: int, check: Verification, latency: Latency | None
    ) -> Report:
        passes = list(done.reports.values())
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
            notes=[*done.workspace.notes, *advice(self.config, done, check)],
            config=self.config,
        )


@contextmanager
def _on_disk(model: ir.Model) -> Iterator[Path]:
    with stage_model(model, None) as staged:
        yield staged.path
