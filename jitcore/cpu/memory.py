"""Zeroing and copying bytes on the pool's threads."""

from collections.abc import Sequence

import numpy as np
from numpy import int64, uint8

from jitcore.cpu import Address, Matrix, Record, helper, kernel
from jitcore.cpu.intrinsics import array_at, copy_bytes, divide, finish_stores, stream_zero_line
from jitcore.cpu.kernels import STREAMING_BYTES
from jitcore.formats import Array

_LINE = 64  # bytes in a cache line, which no two threads should write to
_UNROLLED = 8  # LLVM does not unroll a strided copy by itself


def zero_bytes(memory: Array) -> None:
    """Zero a contiguous array."""
    count = memory.nbytes
    clear.split(count, memory, count >= STREAMING_BYTES, work=count // _LINE, step=_LINE)


@kernel
def clear(start: int, stop: int, memory: Address, streaming: bool) -> None:
    """Zero a range of bytes; if `streaming`, its whole cache lines without caching them."""
    first, count = memory + start, stop - start
    head = min(-first & (_LINE - 1), count) if streaming else count
    tail = head + ((count - head) & -_LINE)
    data = array_at(first, uint8)
    for index in range(head):
        data[index] = 0
    for line in range(divide(tail - head, _LINE)[0]):
        stream_zero_line(first + head + _LINE * line)
    for index in range(tail, count):
        data[index] = 0
    finish_stores()  # the allocator calls this too


class _Part(Record):
    """An array whose bytes go, in C order, to `start:stop` of the target."""

    source: Address
    axes: Matrix[int64]  # the size and stride of each, from the last; at least two
    start: int
    stop: int


def gather_bytes(parts: Sequence[Array], target: Array, threads: int) -> int:
    """Copy uint8 arrays of any strides, end to end, into flat `target`. Return their size."""
    records, size = [], 0
    for part in parts:
        assert part.dtype == uint8
        if part.size:
            (merged,) = np.nditer(part, order="C").itviews  # with as few axes as can be
            axes = [*zip(merged.shape[::-1], merged.strides[::-1], strict=True), (1, 0), (1, 0)]
            table = np.array(axes[: max(merged.ndim, 2)], int64)
            records.append(_Part(source=part, axes=table, start=size, stop=size + part.size))
            size += part.size
    assert size <= target.nbytes and target.flags.c_contiguous
    _gather.split(size, tuple(records), target, work=size, step=_LINE, threads=max(threads, 1))
    return size


@kernel
def _gather(start: int, stop: int, parts: tuple[_Part, ...], target: Address) -> None:
    for index in range(len(parts)):
        part = parts[index]
        done, end = max(start, part.start), min(stop, part.stop)
        while done < end:
            done += _copy_rows(part, done - part.start, end - done, target + done)


@helper
def _copy_rows(part: _Part, first: int, most: int, target: int) -> int:
    """Copy from byte `first` to the end of the last two axes, or `most` bytes. Return how many."""
    axes = part.axes
    columns, column_stride, rows, row_stride = axes[0, 0], axes[0, 1], axes[1, 0], axes[1, 1]
    rest, column = divide(first, columns)
    rest, row = divide(rest, rows)
    source = part.source + row * row_stride
    for axis in range(2, axes.shape[0]):
        rest, position = divide(rest, axes[axis, 0])
        source += position * axes[axis, 1]
    done = 0
    while done < most and row < rows:
        count = min(columns - column, most - done)
        if column_stride == 1:
            copy_bytes(target + done, source + column, count)
        else:
            read = array_at(source + column * column_stride, uint8)
            written, whole = array_at(target + done, uint8), count & -_UNROLLED
            for i in range(0, whole, _UNROLLED):
                for j in range(i, i + _UNROLLED):
                    written[j] = read[j * column_stride]
            for i in range(whole, count):
                written[i] = read[i * column_stride]
        done, source, row, column = done + count, source + row_stride, row + 1, 0
    return done
