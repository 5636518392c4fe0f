"""What a run measured."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

from jitcore.compress import TensorReport
from jitcore.config import Config
from jitcore.passes.workspace import Trial
from jitcore.verify import Latency, Verification

SCHEMA_VERSION = 1


@dataclass
class PassReport:
    """One pass, summed over the rounds in which it ran. `reason` says why it did not run.

    The counts before are those that it first met, and the counts after differ by what it changed.
    """

    name: str
    applied: bool = False
    reason: str | None = None
    bytes_before: int = 0
    bytes_after: int = 0
    nodes_before: int = 0
    nodes_after: int = 0
    operations_removed: int = 0
    operations_modified: int = 0
    size_reduction_bytes: int = 0
    precision_preserved: bool = True
    seconds: float = 0.0
    rules: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Report:
    """The measured outcome of a run. It prints as a table; docs/reports.md lists the fields."""

    schema_version: int = SCHEMA_VERSION
    bytes_before: int
    bytes_after: int
    nodes_before: int
    nodes_after: int
    applied_passes: list[str]
    operations_removed: int
    operations_modified: int
    size_reduction_bytes: int
    precision_preserved: bool
    speedup: float | None
    latency: Latency | None
    verification: Verification
    passes: list[PassReport]
    tensors: list[TensorReport]
    notes: list[str]
    config: Config
    plan: Config | None = None
    trials: list[Trial] = field(default_factory=list)
    rules_left_out: dict[str, str] = field(default_factory=dict)
    operators_before: dict[str, int] = field(default_factory=dict)
    operators_after: dict[str, int] = field(default_factory=dict)
    bytes_by_type: dict[str, int] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """Return the report as plain JSON values: what `--report FILE.json` holds."""
        from jitcore.report.next_steps import next_steps  # it imports this module

        return {
            **{item.name: getattr(self, item.name) for item in fields(self)},
            "applied_passes": list(self.applied_passes),
            "latency": asdict(self.latency) if self.latency else None,
            "verification": self.verification.to_dict(),
            "passes": list(map(asdict, self.passes)),
            "tensors": list(map(asdict, self.tensors)),
            "notes": list(self.notes),
            "plan": self.plan.to_dict() if self.plan else None,
            "trials": list(map(asdict, self.trials)),
            "rules_left_out": dict(self.rules_left_out),
            "operators_before": dict(self.operators_before),
            "operators_after": dict(self.operators_after),
            "bytes_by_type": dict(self.bytes_by_type),
            "next_steps": next_steps(self),
            "config": self.config.to_dict(),
        }

    def __str__(self) -> str:
        from jitcore.report.summary import as_text  # it imports this module

        return as_text(self)

    __repr__ = __str__


@dataclass(frozen=True)
class Result:
    """The optimized model and its report.

    `model` is a ModelProto for a ModelProto, a dict for a mapping, the output's Path for a
    checkpoint, and otherwise an onnx_ir.Model.
    """

    model: Any = field(repr=False)
    report: Report
