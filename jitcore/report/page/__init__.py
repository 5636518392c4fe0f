"""A report as one HTML page, with no script and nothing to fetch."""

from jitcore.report.page.document import report_page

__all__ = ["report_page"]
