"""Running a result against its original: the verdict, error metrics and latency."""

from jitcore.verify.check import verify
from jitcore.verify.comparison import Verification
from jitcore.verify.latency import Latency, measure_latency
from jitcore.verify.metrics import Metric, error_between
from jitcore.verify.pair import ResultStuck
from jitcore.verify.runnable import Runnable

__all__ = [
    "Latency",
    "Metric",
    "ResultStuck",
    "Runnable",
    "Verification",
    "error_between",
    "measure_latency",
    "verify",
]
