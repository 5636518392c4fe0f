"""Running a result against its original: the verdict, error metrics and latency."""

from jitcore.verify.cases import Case, run_case, runnable_batches
from jitcore.verify.check import require_runtime, verify
from jitcore.verify.elements import ElementErrors
from jitcore.verify.input_search import InputSearch
from jitcore.verify.latency import Latency, measure_latency, time_in_turns, timing_feed
from jitcore.verify.metrics import Meter, Metric, error_between
from jitcore.verify.outputs import Output, distance
from jitcore.verify.pair import ResultStuck
from jitcore.verify.record import Unverifiable, Verification
from jitcore.verify.runnable import Runnable
from jitcore.verify.scores import names_scores

__all__ = [
    "Case",
    "ElementErrors",
    "InputSearch",
    "Latency",
    "Meter",
    "Metric",
    "Output",
    "ResultStuck",
    "Runnable",
    "Unverifiable",
    "Verification",
    "distance",
    "error_between",
    "measure_latency",
    "names_scores",
    "require_runtime",
    "run_case",
    "runnable_batches",
    "time_in_turns",
    "timing_feed",
    "verify",
]
