"""The vector loop over a span: consecutive elements of one group, or of consecutive groups."""

from collections.abc import Callable
from functools import reduce
from typing import Any, TypeAlias

from jitcore.cpu import emitter
from jitcore.cpu.quantization.job import SweepJob
from jitcore.cpu.simd import F64, I64, LANES, Pointer, Value, Variable, loop

SIDE_BY_SIDE = 8
_COMBINE: dict[str, Callable[[Value, Value], Value]] = {
    "add": lambda a, b: a + b,
    "smax": Value.at_least,
    "umax": Value.unsigned_max,
}


class Groups:
    """The groups that the lanes of a vector belong to: `first` for all, or one each from there."""

    def __init__(self, job: Any, first: Value, count: Value | None, shared: bool) -> None:
        self._job, self._first, self._count, self._shared = job, first, count, shared
        self._totals: list[tuple[Pointer, str, Variable]] = []

    def field(self, name: str) -> Value:
        """A field of the job. No sweep changes one, so LLVM may load it once or again, as suits."""
        element = F64 if SweepJob.hints[name] is float else I64
        value = Pointer(self._job.address, element, SweepJob.offset(name) // 8).scalar()
        value.ir.set_metadata("invariant.load", value.builder.module.add_metadata([]))
        return value

    def parameter(
        self, name: str, element: str, read: Callable[[Value], Value] = lambda stored: stored
    ) -> Value:
        """`read` of a parameter. One that all lanes share is read as a vector of one lane."""
        pointer = Pointer(self.field(name), element, self._first)
        if self._shared:
            return read(pointer.scalar().view(element)).splat()
        return read(pointer.load(self._count))

    def optional_parameter(self, name: str, element: str, read: Callable[[Value], Value]) -> Value:
        """`read` of a parameter. Where its address is 0 that is -0.0, which adds nothing."""
        builder = self._first.builder
        absent = builder.block
        with builder.if_then((self.field(name).equals(0) ^ 1).ir):
            value, present = self.parameter(name, element, read), builder.block
        merged = builder.phi(value.ir.type)
        merged.add_incoming(value.like(-0.0).ir, absent)
        merged.add_incoming(value.ir, present)
        return value.wrap(merged)

    def scratch(self, name: str, element: str) -> Value:
        return self._load(self.scratch_pointer(name, element))

    def total(self, name: str, element: str, operation: str) -> Callable[[Value], None]:
        """A function that combines lanes into a scratch array. Zero lanes must change nothing."""
        combine, pointer = _COMBINE[operation], self.scratch_pointer(name, element)
        if not self._shared:
            return lambda lanes: pointer.store(combine(self._load(pointer), lanes), self._count)
        running = Variable(self._first.constant(element, 0))
        self._totals.append((pointer, operation, running))
        return lambda lanes: running.set(combine(running.get(), lanes))

    def finish(self) -> None:
        """Add the totals of a span of one group to its scratch arrays."""
        for pointer, operation, running in self._totals:
            pointer.store(_COMBINE[operation](pointer.scalar(), running.get().reduce(operation)))

    def scratch_pointer(self, name: str, element: str) -> Pointer:
        return Pointer(self.field(name), element, self._first - self.field("first_group"))

    def _load(self, pointer: Pointer) -> Value:
        return pointer.scalar().splat() if self._shared else pointer.load(self._count)


# A loop is called from a kernel with (job, start, stop, the group of element `start`).
Loop: TypeAlias = Callable[..., None]
# A step handles the elements from an index on: LANES of them, or as many as a count says.
Step: TypeAlias = Callable[[Value, Value | None], None]
# An operation reads what it needs of its groups, and returns its step.
Operation: TypeAlias = Callable[[Groups], Step]


def span_loop(
    operation: Operation, shared: bool, codes_per_byte: int, whole_vectors: bool = False
) -> Loop:
    """The loop that applies `operation` to a span, whose elements are in one group if `shared`.

    With `whole_vectors` the span must start on a byte and hold a multiple of LANES elements.
    """

    @emitter()
    def span(builder: Any, job: Any, start: Value, stop: Value, group: Value) -> None:
        def step_in_own_groups(index: Value, count: Value | None) -> None:
            operation(Groups(job, group + (index - start), count, shared=False))(index, count)

        groups = Groups(job, group, None, shared=True)
        step = operation(groups) if shared else step_in_own_groups
        body, tail = start, stop
        if codes_per_byte > 1 and not whole_vectors:
            body = ((start + (codes_per_byte - 1)) & -codes_per_byte).at_most(stop)
            with builder.if_then((body > start).ir, likely=False):
                step(start, body - start)
        if not whole_vectors:
            tail = stop - ((stop - body) & (LANES - 1))
        with loop(body, tail, LANES) as index:
            step(index, None)
        if not whole_vectors:
            with builder.if_then((tail < stop).ir, likely=False):
                step(tail, stop - tail)
        groups.finish()

    return span


def unrolled(operation: Operation, elements: int) -> Loop:
    """`span_loop` for a span of one group that is known to hold this many elements."""

    @emitter()
    def span(builder: Any, job: Any, start: Value, stop: Value, group: Value) -> None:
        groups = Groups(job, group, None, shared=True)
        step = operation(groups)
        for offset in range(0, elements, LANES):
            step(start + offset, None)
        groups.finish()

    return span


def block_maxima(read: Callable[[Groups, Value], Value], block: int) -> Loop:
    """The loop that stores, in `high`, the maxima of SIDE_BY_SIDE blocks.

    Reducing them together takes a third of the instructions. Until the last step no shuffle
    crosses 128 bits, which AVX2 does slowly.
    """

    def merge(vectors: list[Value], picks: list[int], apart: int) -> list[Value]:
        others = [pick + apart for pick in picks]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        return [a.shuffle(b, picks).at_least(a.shuffle(b, others)) for a, b in pairs]

    @emitter()
    def span(builder: Any, job: Any, start: Value, stop: Value, group: Value) -> None:
        groups, maxima = Groups(job, group, None, shared=False), []
        for first in range(0, SIDE_BY_SIDE * block, block):
            vectors = (read(groups, start + index) for index in range(first, first + block, LANES))
            high = reduce(Value.at_least, vectors)
            maxima += merge([high, high], [*range(8)], 8)
        for _ in range(2):
            maxima = merge(maxima, [0, 2, 8, 10, 4, 6, 12, 14], 1)
        (high,) = merge(maxima, [0, 1, 2, 3, 8, 9, 10, 11], 4)
        groups.scratch_pointer("high", high.element).store(high)

    return span
