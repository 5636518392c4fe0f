"""A run, for each kind of model. Each stage takes values and returns one."""

import functools
from dataclasses import replace
from pathlib import Path

from jitcore.checkpoints import compress_checkpoint
from jitcore.config import Config
from jitcore.errors import UnsupportedOperation
from jitcore.findings.run import Inapplicable
from jitcore.findings.verification import Remedy, Skipped
from jitcore.io.atomic import check_writable
from jitcore.io.sources import as_path
from jitcore.io.tensors import save
from jitcore.optimizer.draft import Draft, clean
from jitcore.optimizer.faults import retry_without_faulty_rules
from jitcore.optimizer.job import Job
from jitcore.optimizer.reading import read
from jitcore.optimizer.reporting import build_report
from jitcore.optimizer.snapshot import Snapshot
from jitcore.optimizer.sources import GraphSource, Source
from jitcore.optimizer.stages import Checks, calibrate, encode, staged_file, verify, write
from jitcore.passes.compression import COMPRESSION
from jitcore.passes.spec import Changes, Context, PassSpec, Phase, Tensors
from jitcore.report import Result
from jitcore.search import Decision, search
from jitcore.verify import Verification


def run(source: Source, job: Job) -> Result:
    if isinstance(source, Path):
        return _run_checkpoint(source, job)
    if job.executor is not None:
        raise UnsupportedOperation(
            "An executor or scheduler shares out the shards of a safetensors checkpoint, and this "
            "model is not one. Leave it out."
        )
    return _run_graph(source, job) if isinstance(source, GraphSource) else _run_mapping(source, job)


def _run_graph(source: GraphSource, job: Job) -> Result:
    """Read, clean, calibrate, search, encode, verify, write."""
    with read(source, job) as original:

        def attempt(context: Context) -> Result:
            draft = clean(original.copy(), job.passes, context)
            with calibrate(draft, original.samples, context) as problem:
                decision = search(problem)
            del problem  # it holds the model's outputs, which can be large
            draft = encode(draft, decision, context)
            with staged_file(draft, job, context) as file:
                checks = verify(original, draft, file, decision, job, context)
                model, nbytes = write(draft, file, job, as_proto=source.is_proto)
            report = build_report(draft, original.nbytes, nbytes, checks, decision, context)
            return Result(model, report)

        return retry_without_faulty_rules(attempt, original.context)


def _run_mapping(tensors: Tensors, job: Job) -> Result:
    """Named arrays cannot be run, so there is nothing to calibrate, search or verify."""
    job.refuse_graph_settings("mapping")
    if job.output is not None:
        check_writable(as_path(job.output).absolute(), through_link=True)
    context, decision = job.context(), Decision()
    draft = clean(tensors, job.passes, context)
    draft = encode(draft, decision, context)
    if job.output is not None:
        save(job.output, {**tensors, **draft.changes.encoded})
    checks = Checks(Verification.skipped(Skipped.MAPPING()))
    report = build_report(draft, draft.first.nbytes, draft.last.nbytes, checks, decision, context)
    return Result(tensors, report)


def _run_checkpoint(path: Path, job: Job) -> Result:
    """Each tensor is read, encoded and written in turn, so compression is the only pass."""
    job.refuse_graph_settings("checkpoint")
    context, start = job.context(), Snapshot(0)
    reasons = {spec: why_idle(spec, path, job.config) for spec in job.passes}
    written = compress_checkpoint(
        path,
        job.output,
        job.config,
        enabled=None in reasons.values(),
        executor=job.executor,
        progress=functools.partial(context.progress, COMPRESSION.name),
    )
    before = replace(start, nbytes=sum(tensor.bytes_before for tensor in written.tensors))
    after = Snapshot(sum(tensor.bytes_after for tensor in written.tensors))
    changes = Changes(notes=tuple(written.notes), tensors=tuple(written.tensors))
    draft = Draft.start(written.output, job.passes, before)
    for spec, reason in reasons.items():
        draft = draft.idle(spec, reason) if reason else draft.ran(spec, changes, after)
    checks = Checks(Verification.skipped(Skipped.CHECKPOINT(), Remedy.COMPARE_ON_TASK()))
    sizes = written.bytes_before, written.bytes_after
    return Result(written.output, build_report(draft, *sizes, checks, Decision(), context))


def why_idle(spec: PassSpec, source: Source, config: Config) -> str | None:
    """None if the pass would run on this source."""
    if not isinstance(source, Path):
        return spec.why_idle(source.model if isinstance(source, GraphSource) else source, config)
    unfit = {Phase.REWRITE: Inapplicable.CHECKPOINT(), Phase.ONCE: Inapplicable.NOT_IN_MEMORY()}
    return spec.why_off(config) or unfit.get(spec.phase)
