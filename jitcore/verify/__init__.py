"""Running a result against its original: sample inputs, error metrics and latency."""

from jitcore.verify.check import verify
from jitcore.verify.latency import Latency, measure_latency
from jitcore.verify.metrics import Metric, error_between
from jitcore.verify.result import Verification
from jitcore.verify.samples import Samples, read_samples
from jitcore.verify.trial import ResultStuck

__all__ = [
    "Latency",
    "Metric",
    "ResultStuck",
    "Samples",
    "Verification",
    "error_between",
    "measure_latency",
    "read_samples",
    "verify",
]
