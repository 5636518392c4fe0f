"""The read stage: the model and the samples as they were given, which no later stage changes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from jitcore.config import Config, needs_samples
from jitcore.errors import InvalidValue
from jitcore.io.atomic import check_writable
from jitcore.io.models import copy_model
from jitcore.io.sources import as_onnx_output
from jitcore.io.spill import Spill
from jitcore.optimizer.job import Job
from jitcore.optimizer.sources import GraphSource
from jitcore.passes.spec import Context
from jitcore.runtime import chosen_seconds, start_early
from jitcore.samples import Samples, Shapes, read_samples
from jitcore.verify import Latency, Metric, Runnable, Verification, measure_latency, verify


@dataclass(frozen=True)
class Original:
    """What every result is measured against."""

    runnable: Runnable
    nbytes: int
    samples: Samples | None
    context: Context
    """That of the first attempt, in which no rule is left out."""

    def copy(self) -> ir.Model:
        return copy_model(self.runnable.model)

    def verify(
        self,
        result: ir.Model,
        file: Path | None = None,
        *,
        lossy: bool = False,
        samples: Samples | None = None,
        metric: Metric = "rel_l2",
    ) -> Verification:
        """Run `result`, from `file` if it has one, on `samples` or else on all there are."""
        with Runnable(result, file, self.context.scratch_folder) as candidate:
            return verify(
                self.context.runtime,
                self.runnable,
                candidate,
                samples=samples or self.samples,
                lossy=lossy,
                input_shapes=_shapes(self.context.config),
                metric=metric,
            )

    def time(self, result: ir.Model, file: Path) -> Latency:
        """Raises RunError."""
        runtime, shapes = self.context.runtime, _shapes(self.context.config)
        with Runnable(result, file) as candidate:
            return measure_latency(
                runtime, self.runnable, candidate, samples=self.samples, input_shapes=shapes
            )


@contextmanager
def read(source: GraphSource, job: Job) -> Iterator[Original]:
    """Read the samples, and refuse before the work whatever would fail after it."""
    context = job.context(Spill(_checked_output(job)))
    chosen_seconds()  # raises for a malformed JITCORE_RUN_TIMEOUT
    if job.verify or job.benchmark or job.data is not None:
        start_early()
    samples = _samples(source.model, job)
    with Runnable(source.model, source.path, context.scratch_folder) as runnable:
        yield Original(runnable, source.size(), samples, context)


def _checked_output(job: Job) -> Path | None:
    if job.output is None:
        return None
    output = as_onnx_output(job.output).absolute()
    check_writable(output, through_link=not job.external_data)
    return output


def _shapes(config: Config) -> Shapes:
    return {name: tuple(dims) for name, dims in config.input_shapes.items()}


def _samples(model: ir.Model, job: Job) -> Samples | None:
    if job.data is not None:
        return read_samples(job.data, model).with_shapes(model, _shapes(job.config))
    is_lossy = any(spec.lossy and not spec.why_off(job.config) for spec in job.passes)
    if is_lossy and (reason := needs_samples(job.config)):
        raise InvalidValue(f"{reason} Give some with --data; 16 are often enough.")
    return None
