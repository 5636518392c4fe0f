"""`Samples`: the user's inputs cut into batches, where the model shows which axis holds them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from jitcore.errors import InvalidValue
from jitcore.samples.fitting import fitted
from jitcore.samples.inputs import Feed, Input, Shapes, model_inputs, names_batch, names_time

_HELD_OUT = 3 / 8
_MOST_SAMPLES = 8
_MOST_BYTES = 32 << 20
# Rows of a table cost so little that small batches of them would be all overhead.
_MOST_ROWS = 256


@dataclass(frozen=True)
class _Batching:
    """A feed of `count` samples, which lie along `axes`. Without axes it cannot be divided."""

    feed: Feed
    axes: dict[str, int]
    count: int
    step: int  # samples in a batch

    def part(self, start: int, stop: int) -> Feed:
        return self.feed | {
            name: self.feed[name][(slice(None),) * axis + (slice(start, stop),)]
            for name, axis in self.axes.items()
        }


class Samples:
    """Checked samples, in the model's element types, and cut to fit the `fixed` input shapes."""

    def __init__(self, whole: Sequence[Feed], model: ir.Model, fixed: Shapes) -> None:
        self.whole, self._fixed = tuple(whole), fixed
        """The feeds as given, split only where the model's fixed axes demand it."""
        batchings = self._batchings(model)
        starts = [(each, i) for each in batchings for i in range(0, each.count, each.step)]
        self.batches = tuple(each.part(i, i + each.step) for each, i in starts)
        """What to run: the same in small batches, where the batch axis is known."""
        self.counts = tuple(min(each.step, each.count - i) for each, i in starts)
        """The samples in each batch."""
        self.count = sum(self.counts)
        self.first = batchings[0].part(0, 1)
        """One sample, where the batch axis is known."""

    def with_shapes(self, model: ir.Model, input_shapes: Shapes | None) -> "Samples":
        """Return these samples for a model whose axes have been fixed."""
        if not input_shapes:
            return self
        given = {f"sample {number}": feed for number, feed in enumerate(self.whole, 1)}
        return Samples(fitted(given, model_inputs(model, input_shapes)), model, input_shapes)

    def split(self, model: ir.Model) -> tuple["Samples", "Samples"] | None:
        """Return samples to calibrate on, and the last three eighths to hold out.

        A feed that cannot be divided goes to one side whole. None if it is the only one.
        """
        aim = self.count - max(1, int(self.count * _HELD_OUT))
        cuts = [cut for cut in self._cuts(model) if 0 < cut < self.count]
        if not cuts:
            return None
        cut = min(cuts, key=lambda cut: abs(cut - aim))
        return self._range(model, 0, cut), self._range(model, cut, self.count)

    def head(self, model: ir.Model, count: int) -> "Samples":
        """Return the first `count` samples: at least one, and the rest of an indivisible feed."""
        if count >= self.count:
            return self
        stop = next(cut for cut in self._cuts(model) if cut >= count)
        return self._range(model, 0, stop)

    def _range(self, model: ir.Model, start: int, stop: int) -> "Samples":
        feeds, offset = [], 0
        for each in self._batchings(model):
            if start < offset + each.count and offset < stop:
                feeds.append(each.part(max(start - offset, 0), stop - offset))
            offset += each.count
        return Samples(feeds, model, self._fixed)

    def _cuts(self, model: ir.Model) -> Iterator[int]:
        """Yield the numbers of samples after which they can be divided, in rising order."""
        offset = 0
        for each in self._batchings(model):
            yield from range(offset + (1 if each.axes else each.count), offset + each.count + 1)
            offset += each.count

    def _batchings(self, model: ir.Model) -> list[_Batching]:
        inputs = model_inputs(model, self._fixed)
        return [_batching(feed, inputs, model) for feed in self.whole]


def _batching(feed: Feed, inputs: list[Input], model: ir.Model) -> _Batching:
    """Decide how to cut a feed into batches. Inputs that have no batch axis go into each."""
    fed = [spec for spec in inputs if spec.name in feed]
    axes = _named_axes(fed, feed) or _leading_axes(fed, feed, model)
    if not axes:
        count = _fixed_batch(fed)
        return _Batching(feed, {}, count, count)
    count = max(feed[name].shape[axis] for name, axis in axes.items())
    axes = {name: axis for name, axis in axes.items() if feed[name].shape[axis] == count}
    table = all(
        all(isinstance(dim, int) for dim in (spec.dims or ())[1:])
        and len(spec.dims or ()) <= 2
        and feed[spec.name].dtype.kind not in "iu"
        for spec in fed
        if spec.name in axes
    )
    affordable = _MOST_BYTES * count // max(sum(feed[name].nbytes for name in axes), 1)
    step = max(1, min(_MOST_ROWS if table else _MOST_SAMPLES, affordable))
    return _Batching(feed, axes, count, step)


def _named_axes(fed: list[Input], feed: Feed) -> dict[str, int]:
    """Find the axes that the model itself calls the batch."""
    names = {dim for spec in fed for dim in spec.dims or () if names_batch(dim)}
    if len(names) != 1 or any(spec.sequence for spec in fed):
        return {}
    (name,) = names
    axes = {spec.name: spec.dims.index(name) for spec in fed if spec.dims and name in spec.dims}
    counts = {key: feed[key].shape[axis] for key, axis in axes.items()}
    if not any(counts.values()):
        return {}
    if len(set(counts.values()) - {1}) > 1 or 0 in counts.values():
        raise InvalidValue(f"the inputs have different numbers of samples along {name!r}: {counts}")
    return axes


def _leading_axes(fed: list[Input], feed: Feed, model: ir.Model) -> dict[str, int]:
    """Take axis 0 for the batch if it is dynamic in every dynamic input, and in every output."""
    if any(spec.sequence or spec.dims is None or spec.dtype is None for spec in fed):
        return {}
    dynamic = {
        spec.name: spec.dims
        for spec in fed
        if spec.dims and not all(isinstance(dim, int) for dim in spec.dims)
    }
    for lead, *rest in dynamic.values():
        if isinstance(lead, int) or names_time(lead) or (lead is not None and lead in rest):
            return {}
    if len({len(feed[name]) for name in dynamic}) != 1:
        return {}
    for output in model.graph.outputs:
        shape = output.shape if isinstance(output.type, ir.TensorType) else None
        if shape is not None and (not len(shape) or (isinstance(shape[0], int) and shape[0] >= 0)):
            return {}
    return dict.fromkeys(dynamic, 0) if all(len(feed[name]) for name in dynamic) else {}


def _fixed_batch(fed: list[Input]) -> int:
    """Count the samples in a feed that cannot be divided."""
    leads = {spec.dims[0] for spec in fed if spec.dims and len(spec.dims) > 1}
    lead = leads.pop() if len(leads) == 1 else 1
    return max(lead, 1) if isinstance(lead, int) else 1
