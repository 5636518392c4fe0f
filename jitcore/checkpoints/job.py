"""One call of the optimizer on a checkpoint: what it refuses, and what it reports."""

import functools
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from pathlib import Path

from jitcore.checkpoints import packed
from jitcore.checkpoints.architectures import BARE_FILE_REMEDY, architecture_of
from jitcore.checkpoints.layouts import Layout, SavedLayout
from jitcore.checkpoints.planning import plan_shard
from jitcore.checkpoints.writing import Writing, Written
from jitcore.compress import TensorReport
from jitcore.config import Config
from jitcore.errors import InvalidValue, UnsupportedOperation
from jitcore.io.checkpoints import Checkpoint, is_folder, open_checkpoint
from jitcore.io.folders import output_folder
from jitcore.io.sources import as_path
from jitcore.optimizer.job import Job
from jitcore.optimizer.schedule import why_off
from jitcore.passes import Pass
from jitcore.passes.builtin import WEIGHT_COMPRESSION, GraphPass, WeightCompression
from jitcore.passes.workspace import no_progress
from jitcore.report.data import PassReport, Report, Result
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
    output, start = _checked_output(job, path), time.perf_counter()
    progress = functools.partial(job.progress or no_progress, WEIGHT_COMPRESSION.name)
    with ExitStack() as stack:
        # First, because it restores an input that a killed run was replacing.
        folder = stack.enter_context(output_folder(output)) if is_folder(path) else None
        checkpoint = open_checkpoint(path)
        if all(why_not_on_checkpoints(step, job.config) for step in job.passes):
            raise UnsupportedOperation(
                f"'{path}' is a safetensors checkpoint, which has no graph to clean, and "
                "compression is off. Ask for it with --weights int8."
            )
        layout, notes = _choose_layout(checkpoint, job.config)
        writing = Writing(checkpoint, layout, job.config, executor, progress)
        written = writing.to_file(output) if folder is None else writing.to_folder(folder)
    notes += _notes(checkpoint, layout, written, job.config)
    return Result(output, _report(job, checkpoint, written, notes, time.perf_counter() - start))


def _checked_output(job: Job, path: Path) -> Path:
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
    if job.output is None:
        raise InvalidValue(
            "A checkpoint goes from disk to disk, so it needs an output. To compress tensors in "
            "memory, pass jitcore.load(path) as the model."
        )
    output = as_path(job.output)
    if output.suffix.lower() == ".onnx":
        graphs = (file for pattern in ("*.onnx", "*/*.onnx") for file in sorted(path.glob(pattern)))
        if graph := next(graphs, None):
            raise InvalidValue(f"'{path}' is a folder. Give a model in it, such as '{graph}'.")
        raise InvalidValue(
            f"'{path}' is a folder or a safetensors file, which does not become ONNX. Give the "
            f"path of an .onnx file, or another name than '{output}'."
        )
    if is_folder(path) and output.suffix == ".safetensors":
        raise InvalidValue(f"A folder comes out as a folder, not as '{output}'. {BARE_FILE_REMEDY}")
    return output


def _choose_layout(checkpoint: Checkpoint, config: Config) -> tuple[Layout, list[str]]:
    if checkpoint.config is None:
        return SavedLayout(), []
    packed.check_formats(config)
    names = (name for shard in checkpoint.shards for name in shard.tensors)
    architecture, warning = architecture_of(checkpoint.config, names)
    layout = packed.PackedLayout(architecture, packed.loading_dtype(checkpoint.config))
    plans = [plan for shard in checkpoint.shards for plan in plan_shard(shard, layout, config)]
    if not any(plan.scheme for plan in plans):
        linear = [plan for plan in plans if architecture.locate(plan.name)]
        kind = checkpoint.config.get("model_type")
        cause = f"jitcore knows no Linear layer of a {kind!r} model"
        if linear:
            cause = (
                f"most are left alone as: {Counter(p.reason for p in linear).most_common()[0][0]}"
            )
        raise UnsupportedOperation(
            f"No weight in '{checkpoint.folder}' can be packed for transformers; {cause}. "
            f"{BARE_FILE_REMEDY}"
        )
    # To refuse before the work, not after it.
    packed.finished_config(checkpoint.config, architecture, [plan.report(0) for plan in plans])
    return layout, [warning] if warning else []


def _notes(
    checkpoint: Checkpoint, layout: Layout, written: Written, config: Config
) -> Iterator[str]:
    tensors = written.tensors
    if not isinstance(layout, packed.PackedLayout):
        yield "Read the output with jitcore.load; transformers does not know its format."
    else:
        model = packed.finished_config(checkpoint.config or {}, layout.architecture, tensors)
        if len(model["quantization_config"]["config_groups"]) > 1:
            yield "Load it without dequantize=True, which makes transformers assume one format."
            if model.get("is_encoder_decoder"):
                yield "Call the model once before `generate`, which does not unpack the encoder."
        elif not layout.architecture.loads_packed:
            yield "It loads only in a transformers that obeys `dequantize` in config.json."
    if written.resumed:
        yield f"{written.resumed} of {len(checkpoint.shards)} shards came from an interrupted run."
    if checkpoint.left_behind:
        yield f"Not copied: {_some(checkpoint.left_behind)}."
    if unknown := sorted(config.overrides.keys() - {tensor.name for tensor in tensors}):
        yield f"These overrides name no tensor of the checkpoint: {_some(unknown)}."
    reasons = {tensor.reason for tensor in tensors}
    for pattern in config.exclude:
        if f"excluded by {pattern!r}" not in reasons:
            yield f"The exclude pattern {pattern!r} kept no tensor from being compressed."


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def _report(
    job: Job, checkpoint: Checkpoint, written: Written, notes: list[str], seconds: float
) -> Report:
    passes = [_pass_report(step, job.config, written.tensors, seconds) for step in job.passes]
    before = sum(shard.size for shard in checkpoint.shards)
    compressed = sum(tensor.reason is None for tensor in written.tensors)
    return Report(
        bytes_before=before,
        bytes_after=written.size,
        nodes_before=0,
        nodes_after=0,
        applied_passes=[item.name for item in passes if item.applied],
        operations_removed=0,
        operations_modified=compressed,
        size_reduction_bytes=before - written.size,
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
