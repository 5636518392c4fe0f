"""The vector loop over a span: consecutive elements of one group, or of consecutive groups."""

from collections.abc import Callable
from functools import reduce
from typing import Any, TypeAlias

from numba import types
from numba.core import cgutils

from jitcore.cpu.compiler import JOB
from jitcore.cpu.intrinsics import intrinsic
from jitcore.cpu.job import Job
from jitcore.cpu.simd import I64, LANES, Pointer, Value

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
        self._totals: list[tuple[Pointer, str, Any]] = []

    def field(self, name: str) -> Value:
        """A field of the job."""
        builder = self._first.builder
        fields = builder.bitcast(self._job, I64.as_pointer())
        value = builder.load(builder.gep(fields, [I64(getattr(Job, name).offset // 8)]))
        value.set_metadata("invariant.load", builder.module.add_metadata([]))
        return self._first.wrap(value)

    def parameter(
        self, name: str, element: Any, read: Callable[[Value], Value] = lambda stored: stored
    ) -> Value:
        """`read` of a parameter. One that all lanes share is read as a vector of one lane."""
        pointer = Pointer(self.field(name), element, self._first)
        if self._shared:
            return read(pointer.scalar().view(element)).splat()
        return read(pointer.load(self._count))

    def optional_parameter(self, name: str, element: Any, read: Callable[[Value], Value]) -> Value:
        """`read` of a parameter. Where its address is 0 that is -0.0, which adds nothing."""
        builder = self._first.builder
        absent = builder.block
        with builder.if_then((self.field(name).equals(0) ^ 1).ir):
            value, present = self.parameter(name, element, read), builder.block
        merged = builder.phi(value.ir.type)
        merged.add_incoming(value.like(-0.0).ir, absent)
        merged.add_incoming(value.ir, present)
        return value.wrap(merged)

    def scratch(self, name: str, element: Any) -> Value:
        return self._load(self.scratch_pointer(name, element))

    def total(self, name: str, element: Any, operation: str) -> Callable[[Value], None]:
        """A function that combines lanes into a scratch array. Zero lanes must change nothing."""
        builder, combine = self._first.builder, _COMBINE[operation]
        pointer = self.scratch_pointer(name, element)
        if not self._shared:
            return lambda lanes: pointer.store(combine(self._load(pointer), lanes), self._count)
        running = cgutils.alloca_once_value(builder, self._first.constant(element, 0).ir)
        self._totals.append((pointer, operation, running))

        def add(lanes: Value) -> None:
            builder.store(combine(lanes.wrap(builder.load(running)), lanes).ir, running)

        return add

    def finish(self) -> None:
        for pointer, operation, running in self._totals:
            total = self._first.wrap(self._first.builder.load(running)).reduce(operation)
            pointer.store(_COMBINE[operation](pointer.scalar(), total))

    def scratch_pointer(self, name: str, element: Any) -> Pointer:
        return Pointer(self.field(name), element, self._first - self.field("first_group"))

    def _load(self, pointer: Pointer) -> Value:
        return pointer.scalar().splat() if self._shared else pointer.load(self._count)


Loop: TypeAlias = Callable[..., None]
# A step handles the elements from an index on: LANES of them, or as many as a count says.
Step: TypeAlias = Callable[[Value, Value | None], None]
# An operation reads what it needs of its groups, and returns its step.
Operation: TypeAlias = Callable[[Groups], Step]


def span_loop(
    operation: Operation, shared: bool, codes_per_byte: int, whole_vectors: bool = False
) -> Loop:
    """An intrinsic `(job, start, stop, group)` that applies `operation` to those elements.

    With `whole_vectors` the span must start on a byte and hold a multiple of LANES elements.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: list[Any]) -> None:
        job = arguments[0]
        start, stop, group = (Value(builder, argument) for argument in arguments[1:])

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
        with cgutils.for_range_slice(builder, body.ir, tail.ir, I64(LANES)) as (index, _):
            step(Value(builder, index), None)
        if not whole_vectors:
            with builder.if_then((tail < stop).ir, likely=False):
                step(tail, stop - tail)
        groups.finish()

    return _loop(generate)


def unrolled(operation: Operation, elements: int) -> Loop:
    """`span_loop` for a span of one group that is known to hold this many elements."""

    def generate(context: Any, builder: Any, signature: Any, arguments: list[Any]) -> None:
        start, _, group = (Value(builder, argument) for argument in arguments[1:])
        groups = Groups(arguments[0], group, None, shared=True)
        step = operation(groups)
        for offset in range(0, elements, LANES):
            step(start + offset, None)
        groups.finish()

    return _loop(generate)


def block_maxima(read: Callable[[Groups, Value], Value], block: int) -> Loop:
    """An intrinsic like `span_loop`'s that stores, in `high`, the maxima of SIDE_BY_SIDE blocks.

    Reducing them together takes a third of the instructions. Until the last step no shuffle
    crosses 128 bits, which AVX2 does slowly.
    """

    def merge(vectors: list[Value], picks: list[int], apart: int) -> list[Value]:
        others = [pick + apart for pick in picks]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        return [a.shuffle(b, picks).at_least(a.shuffle(b, others)) for a, b in pairs]

    def generate(context: Any, builder: Any, signature: Any, arguments: list[Any]) -> None:
        start, _, group = (Value(builder, argument) for argument in arguments[1:])
        groups, maxima = Groups(arguments[0], group, None, shared=False), []
        for first in range(0, SIDE_BY_SIDE * block, block):
            vectors = (read(groups, start + index) for index in range(first, first + block, LANES))
            high = reduce(Value.at_least, vectors)
            maxima += merge([high, high], [*range(8)], 8)
        for _ in range(2):
            maxima = merge(maxima, [0, 2, 8, 10, 4, 6, 12, 14], 1)
        (high,) = merge(maxima, [0, 1, 2, 3, 8, 9, 10, 11], 4)
        groups.scratch_pointer("high", high.element).store(high)

    return _loop(generate)


def _loop(generate: Callable[..., None]) -> Loop:
    def span(typing: Any, job: Any, start: Any, stop: Any, group: Any) -> Any:
        return types.void(JOB, types.int64, types.int64, types.int64), generate

    return intrinsic(span)
