"""The report of a checkpoint."""

import functools
import time
from collections.abc import Sequence
from concurrent.futures import Executor
from pathlib import Path

from jitcore.checkpoints import CompressedCheckpoint, compress_checkpoint
from jitcore.compress import TensorReport
from jitcore.config import Config
from jitcore.errors import UnsupportedOperation
from jitcore.optimizer.job import Job
from jitcore.optimizer.schedule import why_off
from jitcore.passes import Pass
from jitcore.passes.builtin import WEIGHT_COMPRESSION, GraphPass, WeightCompression
from jitcore.report import PassReport, Report, Result
from jitcore.support.progress import no_progress
from jitcore.verify import Verification

_NOT_RUN = Verification.skipped(
    "the model was not run, as a checkpoint has no graph", "compare the two on your task"
)


def why_not_on_checkpoints(step: Pass, config: Config) -> str | None:
    if (reason := why_off(step, config)) or isinstance(step, WeightCompression):
        return reason
    if isinstance(step, GraphPass):
        return "a checkpoint has no graph"
    return "a checkpoint is never in memory as a whole; pass a mapping, from jitcore.load"


def optimize_checkpoint(job: Job, path: Path, executor: Executor | None) -> Result:
    config, overrides = job.config, job.config.overrides.values()
    given = {
        "data": job.data is not None,
        "benchmark": job.benchmark,
        "external_data": job.external_data,
        "max_error": config.max_error is not None,
        "metric": config.metric != Config().metric,
        "activations": config.activations or any("activations" in item for item in overrides),
        "integer_matmul": config.integer_matmul is not None,
        "opset": config.opset,
        "input_shapes": config.input_shapes,
        "scales in overrides": any("scales" in item for item in overrides),
    }
    if unfit := [name for name, is_given in given.items() if is_given]:
        raise UnsupportedOperation(
            f"A checkpoint has no graph, so it cannot take {', '.join(unfit)}. Leave that out, or "
            "export the model to ONNX."
        )
    start = time.perf_counter()
    progress = functools.partial(job.progress or no_progress, WEIGHT_COMPRESSION.name)
    enabled = not all(why_not_on_checkpoints(step, config) for step in job.passes)
    written = compress_checkpoint(
        path, job.output, config, enabled=enabled, executor=executor, progress=progress
    )
    notes = written.notes
    if unknown := sorted(config.overrides.keys() - {tensor.name for tensor in written.tensors}):
        notes.append(f"These overrides name no tensor of the checkpoint: {', '.join(unknown[:8])}.")
    reasons = {tensor.reason for tensor in written.tensors}
    for pattern in config.exclude:
        if f"excluded by {pattern!r}" not in reasons:
            notes.append(f"The exclude pattern {pattern!r} kept no tensor from being compressed.")
    return Result(written.output, _report(job, written, notes, time.perf_counter() - start))


def _report(job: Job, written: CompressedCheckpoint, notes: list[str], seconds: float) -> Report:
    passes = [_pass_report(step, job.config, written.tensors, seconds) for step in job.passes]
    before = written.bytes_before
    compressed = sum(tensor.reason is None for tensor in written.tensors)
    return Report(
        bytes_before=before,
        bytes_after=written.bytes_after,
        nodes_before=0,
        nodes_after=0,
        applied_passes=[item.name for item in passes if item.applied],
        operations_removed=0,
        operations_modified=compressed,
        size_reduction_bytes=before - written.bytes_after,
        precision_preserved=not compressed,
        speedup=None,
        latency=None,
        verification=_NOT_RUN,
        passes=passes,
        tensors=written.tensors,
        notes=notes,
        config=job.config,
    )


def _pass_report(
    step: Pass, config: Config, tensors: Sequence[TensorReport], seconds: float
) -> PassReport:
    before = sum(tensor.bytes_before for tensor in tensors)
    report = PassReport(step.name, bytes_before=before, bytes_after=before)
    report.reason = why_not_on_checkpoints(step, config)
    if report.reason is None:
        report.applied, report.seconds = True, seconds
        report.bytes_after = sum(tensor.bytes_after for tensor in tensors)
        report.size_reduction_bytes = before - report.bytes_after
        report.operations_modified = sum(tensor.reason is None for tensor in tensors)
        report.precision_preserved = not report.operations_modified
    return report
