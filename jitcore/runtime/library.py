"""Importing onnxruntime, which is an optional extra, and making its errors readable."""

import re
from typing import Any

from jitcore.errors import JitcoreError
from jitcore.findings.verification import Remedy

_LONGEST_CAUSE = 400
_STATUS_PREFIX = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:")
# A place in onnxruntime's C++ source, then the signature of the function there.
_SOURCE_PLACE = re.compile(r"\S+\.(?:cc|h|cpp):\d+ (?:[^()]*?::\S*?\(.*?\)(?: const)? |\w+ )?")
_TEMPLATE_ARGUMENTS = re.compile(r"\[with .*?\] ")


class RunError(JitcoreError):
    """onnxruntime is missing, or could not load or run a model."""


class NotEnoughMemory(RunError):
    """Loading or running a model needs more memory than there is."""

    def __init__(self, message: str = "not enough memory") -> None:
        super().__init__(message)


class Fault(RunError):
    """onnxruntime did not come back: its process crashed, was killed, or ran out of time."""

    remedy = Remedy.OTHER_RUNTIME()


class Killed(Fault):
    remedy = Remedy.MORE_MEMORY()


class TimedOut(Fault):
    remedy = Remedy.MORE_TIME()


def onnxruntime() -> Any:
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        raise RunError("onnxruntime is not installed") from error
    except (ImportError, OSError) as error:
        raise RunError(f"onnxruntime cannot be imported: {as_run_error(error)}") from error
    return onnxruntime


def as_run_error(error: Exception) -> RunError:
    """Reduce an error to one line, without onnxruntime's status codes and C++ signatures."""
    if isinstance(error, RunError):
        return error
    text = " ".join(str(error).split())
    if isinstance(error, MemoryError) or "bad_alloc" in text or "Failed to allocate" in text:
        return NotEnoughMemory()
    for noise in (_STATUS_PREFIX, _SOURCE_PLACE, _TEMPLATE_ARGUMENTS):
        text = noise.sub("", text)
    text = text.strip() or type(error).__name__
    return RunError(text if len(text) <= _LONGEST_CAUSE else text[: _LONGEST_CAUSE - 3] + "...")
