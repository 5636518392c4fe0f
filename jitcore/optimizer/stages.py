"""The stages between cleaning a graph and having written it."""

import dataclasses
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from jitcore.errors import VerificationError
from jitcore.findings import Finding
from jitcore.findings.run import RunNote
from jitcore.findings.verification import Inputs, Skipped
from jitcore.io.models import StagedModel, stage_model, to_proto
from jitcore.optimizer.draft import Draft, ModelT, run_pass
from jitcore.optimizer.faults import refuse_growth_by_inlining, tracing_faults
from jitcore.optimizer.job import Job
from jitcore.optimizer.reading import Original
from jitcore.passes.compression import expose_weights
from jitcore.passes.spec import Changes, Context, Phase
from jitcore.runtime import RunError
from jitcore.samples import Samples
from jitcore.search import Decision, Problem, calibrate_graph
from jitcore.verify import Latency, Verification


@dataclass(frozen=True)
class Checks:
    """What came of running the result beside the original."""

    verification: Verification
    latency: Latency | None = None
    notes: tuple[Finding, ...] = ()


def calibrate(
    draft: Draft[ir.Model], samples: Samples | None, context: Context
) -> AbstractContextManager[Problem | Decision]:
    """There is work only if there are samples, and the weights are going to be compressed."""
    model, config = draft.model, context.config
    encoders = [spec for spec in draft.passes(Phase.ENCODE) if not spec.why_idle(model, config)]
    if samples is None or not encoders:
        return nullcontext(Decision())
    expose_weights(draft.editor or context.new_editor(model), config)
    # A user's lossy pass has spent some of the budget, so errors count from before it.
    exact = model if draft.changes.exact is None else draft.changes.exact
    return calibrate_graph(model, exact, samples, context)


def encode(draft: Draft[ModelT], decision: Decision, context: Context) -> Draft[ModelT]:
    """Compress the weights as was decided."""
    draft = dataclasses.replace(draft, changes=draft.changes + Changes(notes=decision.notes))
    context = dataclasses.replace(context, recipe=decision.recipe)
    for spec in draft.passes(Phase.ENCODE):
        draft, _ = run_pass(spec, draft, context)
    refuse_growth_by_inlining(draft)
    return draft


def staged_file(
    draft: Draft[ir.Model], job: Job, context: Context
) -> AbstractContextManager[StagedModel | None]:
    """Put the result into a temporary file, so that the bytes verified are the bytes written."""
    if job.output is None and not job.benchmark and not _must_verify(draft, job):
        return nullcontext()
    return stage_model(
        draft.model, job.output, external_data=job.external_data, scratch=context.scratch_folder
    )


def verify(
    original: Original,
    draft: Draft[ir.Model],
    file: StagedModel | None,
    decision: Decision,
    job: Job,
    context: Context,
) -> Checks:
    """Raises VerificationError, or RuleFault where one rule is the cause."""
    verification = Verification.skipped(Skipped.SWITCHED_OFF())
    if file and _must_verify(draft, job):
        with tracing_faults(original, draft, context):
            verification = _compare(original, draft, file.path, decision.held_out, context)
    if not (file and job.benchmark):
        return Checks(verification)
    context.progress("benchmark", 0, 1)
    try:
        return Checks(verification, original.time(draft.model, file.path))
    except RunError as error:
        return Checks(verification, notes=(RunNote.NOT_TIMED(cause=str(error)),))


def write(
    draft: Draft[ir.Model], file: StagedModel | None, job: Job, *, as_proto: bool
) -> tuple[ir.Model | onnx.ModelProto, int]:
    """Move the file into place. Returns the model as the caller gets it, and its bytes."""
    model = to_proto(draft.model) if as_proto else draft.model
    if file is None or job.output is None:
        return model, draft.last.nbytes
    file.commit()
    return model, file.size


def _must_verify(draft: Draft[ir.Model], job: Job) -> bool:
    """A budget is a promise, so it is confirmed even where verification is switched off."""
    return job.verify or (draft.lossy and job.config.max_error is not None)


def _compare(
    original: Original,
    draft: Draft[ir.Model],
    file: Path,
    held_out: Samples | None,
    context: Context,
) -> Verification:
    config, lossy, unseen = context.config, draft.lossy, held_out if draft.lossy else None
    context.progress("verification", 0, 2)
    if lossy and draft.changes.exact is not None:
        original.verify(draft.changes.exact)  # or rounding could hide a wrong rewrite
    context.progress("verification", 1, 2)
    found = original.verify(draft.model, file, lossy=lossy, samples=unseen, metric=config.metric)
    context.progress("verification", 2, 2)
    if lossy and config.max_error is not None and (found.error or 0) > config.max_error:
        raise VerificationError(
            f"The error is {found.error:.3g}, above the budget of {config.max_error:g}. Raise the "
            "budget, or leave out the overrides and lossy passes that use it up."
        )
    if unseen is not None and found.verified:
        return dataclasses.replace(found, description=Inputs.HELD_OUT(inputs=found.description))
    return found
