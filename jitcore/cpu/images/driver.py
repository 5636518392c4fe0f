"""The kernels that Python calls."""

import ctypes
from typing import Any

from numpy import int64

from jitcore.cpu.compiler import KernelSource, helper
from jitcore.cpu.images.emit import address_of, on_stack, record_at
from jitcore.cpu.images.records import MAX_GROUP, MAX_TILE_BYTES, PLANE_PADDING, Gather, Run, Walk
from jitcore.cpu.intrinsics import (
    DEFAULT_FLOAT_MODE,
    array_at,
    call_kernel,
    divide,
    finish_stores,
    swap_float_mode,
)
from jitcore.cpu.job import Job

_PREFETCH_BYTES = 2048
_SHORTEST_STREAM = 128

_job_at, _walk_at, _gather_at, _run_at = map(record_at, (Job, Walk, Gather, Run))
_new_gather, _new_run = (on_stack(ctypes.sizeof(record)) for record in (Gather, Run))
_new_buffer = on_stack(MAX_TILE_BYTES + MAX_GROUP * PLANE_PADDING)


@helper
def _cut(index: int, size: int, step: int) -> tuple[int, int, int]:
    """Take one axis off a tile's index: the rest of the index, the tile's start and its length."""
    if step >= size:
        return index, 0, size
    rest, part = divide(index, divide(size + step - 1, step)[0])
    return rest, part * step, min(step, size - part * step)


@helper
def _data(walk: Any, array: int) -> int:
    """The address of a NumPy array's data. Python would take longer over it than a small tile."""
    return array_at(array + walk.header, int64)[0]  # type: ignore[no-any-return]


@helper
def _convert(walk: Any, run_address: int, count: int) -> None:
    """Stream the whole cache lines of a run, where that is wanted, and store the rest."""
    job, target, done = _job_at(run_address), _run_at(run_address).target, 0
    if walk.stream and count >= _SHORTEST_STREAM and target & (walk.itemsize - 1) == 0:
        first = (-target & 63) >> (walk.itemsize >> 1)  # items have 2 or 4 bytes
        done = first + ((count - first) & -32)
        if first:
            call_kernel(walk.convert, job, 0, first)
        call_kernel(walk.stream, job, first, done)
    if done < count:
        call_kernel(walk.convert, job, done, count)


def drive() -> KernelSource:
    """Convert tiles `start` to `stop`. The job points to a Walk, the target and each frame."""

    def kernel(job: Any, start: int, stop: int) -> int:
        # A host library may have switched this thread to flushing subnormals.
        callers_mode = swap_float_mode(DEFAULT_FLOAT_MODE)
        addresses = array_at(address_of(job), int64)
        walk = _walk_at(addresses[0])
        outer, offsets = array_at(walk.outer, int64), array_at(walk.offsets, int64)
        gather_address, run_address, buffer = _new_gather(), _new_run(), _new_buffer()
        gather, run = _gather_at(gather_address), _run_at(run_address)
        gather.source_row, gather.source_column = walk.source_row, walk.source_column
        gather.target, gather.lead = buffer, 0 if walk.paced else walk.lead
        run.table, run.pitch, run.period = walk.table, walk.pitch, walk.period

        while start < stop:
            rest, column, columns = _cut(start, walk.columns, walk.tile_columns)
            rest, row, rows = _cut(rest, walk.rows, walk.tile_rows)
            rest, channel, channels = _cut(rest, walk.channels, walk.tile_channels)
            source = row * walk.source_row + column * walk.source_column
            target = _data(walk, addresses[1]) + row * walk.target_row + column * walk.target_column
            axis = 0
            while axis < 3 * walk.rank:
                rest, position = divide(rest, outer[axis])
                source += position * outer[axis + 1]
                target += position * outer[axis + 2]
                axis += 3
            source += _data(walk, addresses[2 + rest])
            target += rest * walk.target_frame

            planes, count, phase = channels, columns, 0
            if walk.interleaved:
                planes, count = 1, columns * channels
                phase = divide(column * channels, walk.period)[1]
            plane_bytes, row_bytes = (rows * count + PLANE_PADDING) & -64, walk.source_row
            ahead = buffer
            if walk.gather:
                gather.source, gather.offsets = source, walk.offsets + 8 * channel
                gather.channels, gather.columns, gather.plane = channels, columns, plane_bytes
                call_kernel(walk.gather, _job_at(gather_address), 0, rows)
                if walk.paced:
                    ahead = source + walk.lead + min(0, columns * walk.source_column)
                if walk.target_row == count * walk.itemsize:
                    rows, count = 1, rows * count
                row_bytes = count

            plane = 0
            while plane < planes:
                run.source = buffer + plane * plane_bytes
                run.ahead = ahead + plane * count
                if not walk.gather:
                    run.source = source + offsets[channel + plane]
                    run.ahead = run.source + _PREFETCH_BYTES
                run.target = target + (channel + plane) * walk.target_channel
                run.phase = phase + (channel + plane) * walk.table_channel
                left = rows
                while left:
                    _convert(walk, run_address, count)
                    run.source += row_bytes
                    run.ahead += row_bytes
                    run.target += walk.target_row
                    left -= 1
                plane += 1
            start += 1
        if walk.stream:
            finish_stores()
        swap_float_mode(callers_mode)
        return 0

    return kernel


def in_default_mode() -> KernelSource:
    """Call the kernel at address `start` for 0 to `stop`, in the float mode that `drive` sets."""

    def kernel(job: Any, start: int, stop: int) -> int:
        callers_mode = swap_float_mode(DEFAULT_FLOAT_MODE)
        status: int = call_kernel(start, job, 0, stop)
        swap_float_mode(callers_mode)
        return status

    return kernel
