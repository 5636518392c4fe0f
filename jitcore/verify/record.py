"""What a verification found."""

from dataclasses import asdict, dataclass, field
from typing import Any

from jitcore.findings import Finding
from jitcore.findings.verification import Inputs

_NOT_RUN = Inputs.NOT_RUN()


class Unverifiable(Exception):
    """The models cannot be compared here, which does not speak against the result."""

    def __init__(self, reason: Finding, remedy: Finding) -> None:
        super().__init__(reason)
        self.reason, self.remedy = reason, remedy


@dataclass(frozen=True)
class Verification:
    """How a result compared with its original, or why it could not be compared.

    `inputs` is "data" or "generated". `rel_l2` and `max_abs_error` are the worst over the outputs.
    `outputs` holds both by output name, with `mismatch`, the share of elements that changed in an
    integer, bool or string output. `kl` and `top1` are taken for lossy results. `error` is the
    value of the chosen metric. A figure that does not apply is None.
    """

    verified: bool
    inputs: str | None = None
    description: str = _NOT_RUN
    rel_l2: float | None = None
    max_abs_error: float | None = None
    outputs: dict[str, dict[str, float | None]] = field(default_factory=dict)
    reason: str | None = None
    remedy: str | None = None
    notes: tuple[str, ...] = ()
    kl: float | None = None
    top1: float | None = None
    error: float | None = None

    @classmethod
    def skipped(cls, reason: str, remedy: str | None = None) -> "Verification":
        """Return the record of a result that was not run against its original."""
        return cls(verified=False, reason=reason, remedy=remedy)

    @property
    def brief_description(self) -> str:
        """`description` without the shapes of generated inputs."""
        full = self.description
        if isinstance(full, Finding) and full.code is Inputs.GENERATED:
            return str(full.values["sets"])
        return full

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON holds them, with findings as plain strings."""
        fields = {key: str(v) if isinstance(v, str) else v for key, v in asdict(self).items()}
        return {**fields, "notes": list(map(str, self.notes))}
