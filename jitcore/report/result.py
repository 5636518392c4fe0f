"""What `optimize` returns. `Report` joins the data to its views, which import only the data."""

from dataclasses import dataclass, field
from typing import Any

from jitcore.report.measurements import Measurements
from jitcore.report.next_steps import next_steps
from jitcore.report.plain import plain, plain_fields
from jitcore.report.terminal import as_text


@dataclass(frozen=True, kw_only=True, repr=False)
class Report(Measurements):
    """The measured outcome of a run. It prints as a table; docs/reports.md lists the fields."""

    def to_dict(self) -> dict[str, Any]:
        """Return the report as plain JSON values: what `--report FILE.json` holds."""
        return {**plain_fields(self), "next_steps": plain(next_steps(self))}

    def __repr__(self) -> str:
        return as_text(self)


@dataclass(frozen=True)
class Result:
    """The optimized model and its report.

    `model` is a ModelProto for a ModelProto, a dict for a mapping, the output's Path for a
    checkpoint, and otherwise an onnx_ir.Model.
    """

    model: Any = field(repr=False)
    report: Report
