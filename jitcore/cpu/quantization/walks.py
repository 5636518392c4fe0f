"""Walks over a layout: cutting a range of elements into spans, and the vector loop over each.

A span is consecutive elements of one group, or of consecutive groups.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, TypeAlias

from jitcore.cpu import emitter, helper
from jitcore.cpu.intrinsics import divide
from jitcore.cpu.kernels import KernelSource
from jitcore.cpu.quantization.job import SweepJob
from jitcore.cpu.simd import F64, I64, LANES, Pointer, Value, Variable, loop
from jitcore.formats import Format

_SIDE_BY_SIDE = 8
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


def _span_loop(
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


def walk(operation: Operation, columns: bool, codes_per_byte: int = 1) -> KernelSource:
    """The sweep of `operation`. `columns` is for layouts whose `inner` is above 1."""
    span = _span_loop(operation, not columns, codes_per_byte)
    if columns:
        return _walk_columns(span)
    return _walk_runs(span, _span_loop(operation, True, codes_per_byte, whole_vectors=True))


def walk_codes(operation: Operation, columns: bool, format: Format) -> KernelSource:
    """`walk` for an operation on codes, unrolled where the format has only one block size."""
    general, block = walk(operation, columns, format.codes_per_byte), format.block_size
    if columns or block is None or not format.has_byte_scales:
        return general

    @emitter()
    def unrolled(builder: Any, job: Any, start: Value, group: Value) -> None:
        groups = Groups(job, group, None, shared=True)
        step = operation(groups)
        for offset in range(0, block, LANES):
            step(start + offset, None)
        groups.finish()

    return _walk_blocks(unrolled, block, 1, general)


def walk_maxima(
    operation: Operation, read: Callable[[Groups, Value], Value], block: int
) -> KernelSource:
    """`walk` for an operation that stores the maximum of what `read` gives in `high`.

    Reducing several blocks together takes a third of the instructions. Until the last step no
    shuffle crosses 128 bits, which AVX2 does slowly.
    """

    def merge(vectors: list[Value], picks: list[int], apart: int) -> list[Value]:
        others = [pick + apart for pick in picks]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        return [a.shuffle(b, picks).at_least(a.shuffle(b, others)) for a, b in pairs]

    @emitter()
    def side_by_side(builder: Any, job: Any, start: Value, group: Value) -> None:
        groups, maxima = Groups(job, group, None, shared=False), []
        for first in range(0, _SIDE_BY_SIDE * block, block):
            vectors = (read(groups, start + index) for index in range(first, first + block, LANES))
            high = reduce(Value.at_least, vectors)
            maxima += merge([high, high], [*range(8)], 8)
        for _ in range(2):
            maxima = merge(maxima, [0, 2, 8, 10, 4, 6, 12, 14], 1)
        (high,) = merge(maxima, [0, 1, 2, 3, 8, 9, 10, 11], 4)
        groups.scratch_pointer("high", high.element).store(high)

    return _walk_blocks(side_by_side, block, _SIDE_BY_SIDE, walk(operation, columns=False))


def _walk_blocks(
    fast: Callable[..., None], block: int, blocks: int, otherwise: KernelSource
) -> KernelSource:
    """Give `fast` that many `blocks` at a time, if rows are whole ones: of 16, 32 or 64."""
    size, walk_rest = block * blocks, helper(otherwise)

    def walk_blocks(start: int, stop: int, job: SweepJob) -> None:
        if job.block == block and job.length & (block - 1) == 0:  # so ranges hold whole blocks
            group = divide(start, block)[0]
            while start + size <= stop:
                fast(job, start, group)
                start, group = start + size, group + blocks
        if start < stop:
            walk_rest(start, stop, job)

    return walk_blocks


def _walk_runs(span: Loop, whole_span: Loop) -> KernelSource:
    """Each block is a span of one group."""

    def walk_runs(start: int, stop: int, job: SweepJob) -> None:
        length, block, period = job.length, job.block, job.period
        row, along = divide(start, length)
        cut, into_block = divide(along, block)
        group = divide(row * job.blocks + cut, period)[1]
        row_end, block_end = start - along + length, start - into_block + block
        if into_block == 0 and block % LANES == 0 and divide(length, block)[1] == 0:
            # Equal blocks of whole vectors: for short ones, the bookkeeping below is half the cost.
            while block_end <= stop:
                whole_span(job, start, block_end, group)
                group = 0 if group + 1 == period else group + 1
                start, block_end = block_end, block_end + block
            row_end = block_end
        while start < stop:
            end = row_end if row_end < stop else stop  # `min` would take longer to compile
            end = block_end if block_end < end else end
            span(job, start, end, group)
            if end == row_end:
                row_end += length
            group = 0 if group + 1 == period else group + 1
            start, block_end = end, end + block

    return walk_runs


def _walk_columns(span: Loop) -> KernelSource:
    """Each row of `inner` elements is a span of consecutive groups."""

    def walk_columns(start: int, stop: int, job: SweepJob) -> None:
        length, block, inner = job.length, job.block, job.inner
        row, column = divide(start, inner)
        outer, along = divide(row, length)
        cut, into_block = divide(along, block)
        group = (outer * job.blocks + cut) * inner
        while start < stop:
            end = start - column + inner
            end = end if end < stop else stop
            span(job, start, end, group + column)
            start, column, along, into_block = end, 0, along + 1, into_block + 1
            if along == length or into_block == block:
                group, into_block = group + inner, 0
            if along == length:
                along = 0

    return walk_columns
