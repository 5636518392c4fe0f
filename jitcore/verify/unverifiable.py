"""Why a model cannot be run here, with a remedy. Verification and `compare` say it alike."""

from jitcore.findings import Finding
from jitcore.findings.verification import Remedy, Skipped
from jitcore.runtime import Fault, NotEnoughMemory, RunError, Runtime
from jitcore.samples import Feed, feed_text


class Unverifiable(Exception):
    """The models cannot be compared here, which does not speak against the result."""

    def __init__(self, reason: Finding, remedy: Finding) -> None:
        super().__init__(reason)
        self.reason, self.remedy = reason, remedy


class InputsRefused(Unverifiable):
    """The model is loaded and may well run, but not on these inputs."""


def require_runtime(runtime: Runtime) -> None:
    if runtime.version is None:
        raise Unverifiable(Skipped.NO_RUNTIME(), Remedy.INSTALL_RUNTIME())


def cannot_load(model: str, error: RunError) -> Unverifiable:
    if isinstance(error, NotEnoughMemory):
        return Unverifiable(Skipped.NO_MEMORY_TO_LOAD(model=model), Remedy.MORE_MEMORY())
    cause = str(error)
    if isinstance(error, Fault):
        return Unverifiable(Skipped.FAULT_IN_LOADING(model=model, error=cause), error.remedy)
    # onnxruntime has no error code for a model that is newer than it.
    too_new = "opset" in cause.lower() or "IR version" in cause
    remedy = Remedy.NEWER_RUNTIME if too_new else Remedy.COMPARE_DEPLOYED
    return Unverifiable(Skipped.CANNOT_LOAD(model=model, error=cause), remedy())


def cannot_run(model: str, inputs: str, feed: Feed, error: RunError) -> Unverifiable:
    """`inputs` names the feed, as in "batch 2 of the samples"."""
    if isinstance(error, NotEnoughMemory):
        return Unverifiable(Skipped.NO_MEMORY_TO_RUN(model=model), Remedy.MORE_MEMORY())
    shapes = feed_text(feed)
    reason = Skipped.DOES_NOT_RUN(model=model, inputs=inputs, shapes=shapes, error=str(error))
    if isinstance(error, Fault):
        return Unverifiable(reason, error.remedy)
    return InputsRefused(reason, Remedy.CHECK_SAMPLES())
