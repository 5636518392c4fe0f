"""Error, size and latency of any two models. What cannot be measured is said, not raised."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jitcore.errors import UnsupportedOperation
from jitcore.examine.contents import Contents, contents_of, open_model
from jitcore.examine.differences import Difference, Observations
from jitcore.examine.graphs import compare_graphs
from jitcore.examine.weights import compare_weights
from jitcore.findings.examine import NotCompared, ToCompare
from jitcore.optimizer.sources import GraphSource
from jitcore.report.plain import plain_fields
from jitcore.runtime import Runtime
from jitcore.support.progress import Progress, no_progress
from jitcore.verify import Runnable

SCHEMA_VERSION = 1


@dataclass(frozen=True)
class ModelComparison:
    a: Contents
    b: Contents
    found: Observations

    def to_dict(self) -> dict[str, Any]:
        found = self.found
        return {
            "schema_version": SCHEMA_VERSION,
            "bytes_a": self.a.bytes,
            "bytes_b": self.b.bytes,
            "nodes_a": self.a.nodes,
            "nodes_b": self.b.nodes,
            "operators_a": self.a.operators,
            "operators_b": self.b.operators,
            "compared": found.is_complete,
            "rel_l2": found.rel_l2,
            "speedup": found.latency.speedup if found.latency else None,
            **plain_fields(found),
        }


def compare(
    a: str, b: str, data: Path | None = None, progress: Progress | None = None
) -> ModelComparison:
    """Measure B against A: two graphs by their outputs, two checkpoints by their tensors."""
    first, second, progress = open_model(a), open_model(b), progress or no_progress
    if isinstance(first, GraphSource) and isinstance(second, GraphSource):
        with (
            Runnable(first.model, first.path) as ours,
            Runnable(second.model, second.path) as theirs,
        ):
            found = compare_graphs(Runtime(), ours, theirs, data, progress)
    elif data is not None:
        raise UnsupportedOperation("A checkpoint has no graph to run, so leave --data out.")
    elif isinstance(first, list) and isinstance(second, list):
        found = compare_weights(first, second, progress)
    else:
        found = Observations(reason=NotCompared.ONE_CHECKPOINT(), remedy=ToCompare.EXPORT())
    found.differences.sort(key=_severity, reverse=True)
    return ModelComparison(contents_of(first), contents_of(second), found)


def _severity(item: Difference) -> tuple[bool, float]:
    return item.problem is not None, item.rel_l2 or item.mismatch or 0
