"""What a run measured, and its views: text for the terminal, JSON, and an HTML page."""

from jitcore.report.measurements import PassReport
from jitcore.report.result import Report, Result

__all__ = ["PassReport", "Report", "Result"]
