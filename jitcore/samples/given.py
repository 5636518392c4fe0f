"""`Samples`: the user's inputs in batches, and their division for calibration."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from jitcore.samples.batches import Batching, batching
from jitcore.samples.fitting import fitted
from jitcore.samples.inputs import Feed, Shapes, model_inputs

_HELD_OUT = 3 / 8


@dataclass(frozen=True, eq=False)
class Samples:
    """Checked samples, in the model's element types."""

    batches: tuple[Feed, ...]  # what to run: small batches, where the batch axis is known
    whole: tuple[Feed, ...]  # the same, split only where the model's fixed axes demand it
    first: Feed  # one sample, where the batch axis is known
    counts: tuple[int, ...]  # the samples in each batch
    fixed: Shapes  # the input shapes that they were cut to fit

    @classmethod
    def batched(cls, whole: Sequence[Feed], model: ir.Model, fixed: Shapes) -> "Samples":
        batchings = _batchings(whole, model, fixed)
        batches = tuple(batch for each in batchings for batch in each.batches)
        counts = tuple(count for each in batchings for count in each.counts)
        return cls(batches, tuple(whole), batchings[0].part(0, 1), counts, fixed)

    @property
    def count(self) -> int:
        return sum(self.counts)

    def with_shapes(self, model: ir.Model, input_shapes: Shapes | None) -> "Samples":
        """Return these samples for a model whose axes have been fixed."""
        if not input_shapes:
            return self
        given = {f"sample {number}": feed for number, feed in enumerate(self.whole, 1)}
        return self.batched(fitted(given, model_inputs(model, input_shapes)), model, input_shapes)

    def split(self, model: ir.Model) -> tuple["Samples", "Samples"] | None:
        """Return samples to calibrate on, and the last three eighths to hold out.

        A feed that cannot be divided goes to one side whole. None if it is the only one.
        """
        batchings = _batchings(self.whole, model, self.fixed)
        aim = self.count - max(1, int(self.count * _HELD_OUT))
        cuts = [cut for cut in _cuts(batchings) if 0 < cut < self.count]
        if not cuts:
            return None
        cut = min(cuts, key=lambda cut: abs(cut - aim))
        return self._range(model, batchings, 0, cut), self._range(model, batchings, cut, self.count)

    def head(self, model: ir.Model, count: int) -> "Samples":
        """Return the first `count` samples: at least one, and the rest of an indivisible feed."""
        if count >= self.count:
            return self
        batchings = _batchings(self.whole, model, self.fixed)
        stop = next(cut for cut in _cuts(batchings) if cut >= count)
        return self._range(model, batchings, 0, stop)

    def _range(
        self, model: ir.Model, batchings: list[Batching], start: int, stop: int
    ) -> "Samples":
        feeds, offset = [], 0
        for each in batchings:
            if start < offset + each.count and offset < stop:
                feeds.append(each.part(max(start - offset, 0), stop - offset))
            offset += each.count
        return self.batched(feeds, model, self.fixed)


def _batchings(whole: Sequence[Feed], model: ir.Model, fixed: Shapes) -> list[Batching]:
    inputs = model_inputs(model, fixed)
    return [batching(feed, inputs, model) for feed in whole]


def _cuts(batchings: list[Batching]) -> Iterator[int]:
    """Yield the numbers of samples after which they can be divided, in rising order."""
    offset = 0
    for each in batchings:
        yield from range(offset + (1 if each.axes else each.count), offset + each.count + 1)
        offset += each.count
