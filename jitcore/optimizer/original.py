"""The model as it was given, and running results against it."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from jitcore.io.models import stage_model
from jitcore.optimizer.sources import GraphSource
from jitcore.verify import Latency, Metric, Samples, Verification, measure_latency, verify


class Original(ExitStack):
    """A model that came from memory is written to a temporary file for as long as this is open."""

    def __init__(
        self, source: GraphSource, samples: Samples | None, shapes: Mapping[str, tuple[int, ...]]
    ) -> None:
        super().__init__()
        self.source, self.samples, self._shapes = source, samples, shapes

    @cached_property
    def path(self) -> Path:
        return self.source.path or self.enter_context(stage_model(self.source.model, None)).path

    def verify(
        self,
        result: Path | ir.Model,
        *,
        lossy: bool,
        samples: Samples | None = None,
        metric: Metric = "rel_l2",
    ) -> Verification:
        """On `samples` if they are given, and otherwise on all there are."""
        if isinstance(result, ir.Model):
            with stage_model(result, None) as staged:
                return self.verify(staged.path, lossy=lossy, samples=samples, metric=metric)
        model, shapes = self.source.model, self._shapes
        return verify(
            model,
            self.path,
            result,
            samples=samples or self.samples,
            lossy=lossy,
            input_shapes=shapes,
            metric=metric,
        )

    def time(self, result: Path) -> Latency:
        model, shapes = self.source.model, self._shapes
        return measure_latency(model, self.path, result, samples=self.samples, input_shapes=shapes)
