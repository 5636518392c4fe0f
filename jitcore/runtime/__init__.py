"""Running a model. This is the only importer of onnxruntime.

Every worker process imports this package, so onnx and the rest of jitcore are imported on use.
"""

from jitcore.runtime.abilities import max_opset, providers, runs, version
from jitcore.runtime.library import (
    INSTALL_REMEDY,
    OUT_OF_MEMORY,
    Fault,
    Killed,
    NotEnoughMemory,
    RunError,
    TimedOut,
)
from jitcore.runtime.limits import Limits, chosen_seconds
from jitcore.runtime.local import LocalSession
from jitcore.runtime.provider import Runtime
from jitcore.runtime.session import Session
from jitcore.runtime.workers import start_early, stop_idle_workers

__all__ = [
    "INSTALL_REMEDY",
    "OUT_OF_MEMORY",
    "Fault",
    "Killed",
    "Limits",
    "LocalSession",
    "NotEnoughMemory",
    "RunError",
    "Runtime",
    "Session",
    "TimedOut",
    "chosen_seconds",
    "max_opset",
    "providers",
    "runs",
    "start_early",
    "stop_idle_workers",
    "version",
]
