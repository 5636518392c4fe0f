"""Cutting a large feed into batches, where the model shows which axis holds the samples."""

from dataclasses import dataclass

import onnx_ir as ir

from jitcore.errors import InvalidValue
from jitcore.samples.inputs import Feed, Input, names_batch, names_time

_MOST_SAMPLES = 8
_MOST_BYTES = 32 << 20
# Rows of a table cost so little that small batches of them would be all overhead.
_MOST_ROWS = 256


@dataclass(frozen=True)
class Batching:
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

    @property
    def batches(self) -> list[Feed]:
        return [self.part(i, i + self.step) for i in range(0, self.count, self.step)]

    @property
    def counts(self) -> list[int]:
        return [min(self.step, self.count - i) for i in range(0, self.count, self.step)]


def batching(feed: Feed, inputs: list[Input], model: ir.Model) -> Batching:
    """Decide how to cut a feed into batches. Inputs that have no batch axis go into each."""
    fed = [spec for spec in inputs if spec.name in feed]
    axes = _named_axes(fed, feed) or _leading_axes(fed, feed, model)
    if not axes:
        count = _fixed_batch(fed)
        return Batching(feed, {}, count, count)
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
    return Batching(feed, axes, count, step)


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
