"""Import these from jitcore.report."""

from jitcore.report import PassReport, Report, Result

__all__ = ["PassReport", "Report", "Result"]
