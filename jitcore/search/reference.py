"""The outputs that compressed models are measured against, and the metrics that suit them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jitcore.compress.recording import loaded
from jitcore.config import Config
from jitcore.graph.editor import Editor
from jitcore.runtime import RunError, Session
from jitcore.samples import Feed, Samples
from jitcore.verify import Metric, error_between


@dataclass(frozen=True)
class Reference:
    """What the model gave on `samples` before any lossy change."""

    samples: Samples
    outputs: Sequence[Feed]
    metric: Metric
    measurable: bool
    """False if every output is random, or is of a kind that the metric does not take."""

    def error(self, session: Session) -> float:
        outputs = map(session.run, self.samples.batches)
        return error_between(self.metric, self.outputs, outputs, self.samples.counts)

    def smooth_metric(self) -> Metric:
        """For the loss of one layer, which seldom changes a top-1 answer."""
        first = ["kl"] if self.metric in ("kl", "top1") else []
        return _first_fit([*first, "rel_l2", "top1"], self.outputs) or self.metric


def run_reference(editor: Editor, samples: Samples, config: Config) -> Reference:
    """Raises RunError, and ValueError for a chosen metric that does not suit the outputs."""
    with loaded(editor) as session:
        outputs = _repeatable_outputs(session, samples.batches)
    if config.max_error is None and config.metric == "rel_l2":  # no metric was chosen
        metric = _first_fit(["rel_l2", "top1"], outputs)
        return Reference(samples, outputs, metric or "rel_l2", bool(metric and outputs[0]))
    if not outputs[0]:
        raise RunError("all its outputs are random; give samples that switch the noise off")
    error_between(config.metric, outputs, outputs)  # raises if the metric does not suit them
    return Reference(samples, outputs, config.metric, measurable=True)


def _first_fit(metrics: Sequence[str], outputs: Sequence[Feed]) -> str | None:
    for metric in metrics:
        try:
            error_between(metric, outputs, outputs)
        except ValueError:
            continue
        return metric
    return None


def _repeatable_outputs(session: Session, feeds: Sequence[Feed]) -> list[Feed]:
    """An output that changes from run to run says nothing about rounding."""
    batches, again = list(map(session.run, feeds)), session.run(feeds[0])
    random = [
        name
        for name, value in batches[0].items()
        if isinstance(value, np.ndarray)
        and value.dtype.kind == "f"
        and not np.array_equal(value, again[name], equal_nan=True)
    ]
    return [{name: out for name, out in batch.items() if name not in random} for batch in batches]
