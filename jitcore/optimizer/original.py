"""The model as it was given, and running results against it."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from jitcore.graph.footprint import memory_shortage
from jitcore.graph.inlining import MAX_INLINED_NODES, inlined_size
from jitcore.io.models import stage_model
from jitcore.io.reading import data_locations
from jitcore.optimizer.sources import GraphSource
from jitcore.runtime import OUT_OF_MEMORY, RunError, Session
from jitcore.verify import Latency, Metric, Samples, Verification, measure_latency, verify


class Original(ExitStack):
    """If onnxruntime has no file that it can load, one is written for as long as this is open."""

    def __init__(
        self, source: GraphSource, samples: Samples | None, shapes: Mapping[str, tuple[int, ...]]
    ) -> None:
        super().__init__()
        self.source, self.samples, self._shapes = source, samples, shapes

    @cached_property
    def path(self) -> Path:
        path = self.source.path
        if path is None or (_has_linked_data(path) and not _loads(path)):
            return self.enter_context(stage_model(self.source.model, None)).path
        return path

    def verify(
        self,
        result: ir.Model,
        written: Path | None = None,
        *,
        lossy: bool,
        samples: Samples | None = None,
        metric: Metric = "rel_l2",
    ) -> Verification:
        """On `samples`, or else on all there are. `written` is a file of `result`."""
        model = self.source.model
        if model.functions and inlined_size(model) > MAX_INLINED_NODES:
            return Verification.skipped(
                f"the model's functions expand to more than {MAX_INLINED_NODES:,} nodes",
                "compare the two models in the runtime that you deploy to",
            )
        for name, loaded in (("original", model), ("result", result)):
            if shortage := memory_shortage(loaded):
                return Verification.skipped(
                    f"there is not enough memory to load the {name}: {shortage}",
                    "free some memory, or optimize the model on a larger machine",
                )
        with ExitStack() as stack:
            return verify(
                model,
                self.path,
                written or stack.enter_context(stage_model(result, None)).path,
                samples=samples or self.samples,
                lossy=lossy,
                input_shapes=self._shapes,
                metric=metric,
            )

    def time(self, result: ir.Model, written: Path) -> Latency:
        """Raises RunError."""
        model, shapes = self.source.model, self._shapes
        if shortage := memory_shortage(model, result):
            raise RunError(f"{OUT_OF_MEMORY} to hold both: {shortage}")
        return measure_latency(model, self.path, written, samples=self.samples, input_shapes=shapes)


def _has_linked_data(path: Path) -> bool:
    """onnxruntime refuses some links, such as those of a Hugging Face cache."""
    files = (path.parent / location for location in data_locations(path))
    return any(file.is_symlink() or file.stat().st_nlink > 1 for file in files)


def _loads(path: Path) -> bool:
    try:
        Session(path, optimize=False)
    except RunError:
        return False
    return True
