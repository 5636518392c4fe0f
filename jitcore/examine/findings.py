"""What comparing two models found."""

from dataclasses import dataclass, field

from jitcore.examine.differences import Difference
from jitcore.verify import Latency


@dataclass
class Findings:
    """`description` says what the values were compared on, or `reason` why they were not."""

    description: str | None = None
    reason: str | None = None
    remedy: str | None = None
    differences: list[Difference] = field(default_factory=list)
    only_in_a: list[str] = field(default_factory=list)
    only_in_b: list[str] = field(default_factory=list)
    latency: Latency | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        """Whether the figures cover all that was paired."""
        return self.reason is None and all(item.problem is None for item in self.differences)

    @property
    def rel_l2(self) -> float | None:
        """The worst of those that have one."""
        errors = (item.rel_l2 for item in self.differences)
        return max((error for error in errors if error is not None), default=None)
