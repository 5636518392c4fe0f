"""Running passes on a model, measuring them, verifying the result and writing it."""

from jitcore.optimizer.pipeline import Pipeline, apply_pass, optimize
from jitcore.report.data import Report, Result

__all__ = ["Pipeline", "Report", "Result", "apply_pass", "optimize"]
