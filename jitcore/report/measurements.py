"""What a run measured. A new field appears in the JSON report by itself."""

from dataclasses import dataclass, field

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
class Measurements:
    """The fields of a `Report`, which the views read. docs/reports.md describes each."""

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
