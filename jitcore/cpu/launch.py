"""Quantizing and dequantizing on the CPU: running a program, on which ranges and threads.

Nothing is checked here. Arrays are C-contiguous and of the sizes that the layout says.
"""

import ctypes
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from jitcore.cpu import programs, team
from jitcore.cpu.job import Job, Stage
from jitcore.cpu.native import Kernel, kernel
from jitcore.cpu.programs import Program, Total
from jitcore.cpu.threads import get_num_threads
from jitcore.formats import FLOAT_TYPES, Array, Format, Layout, layout_of
from jitcore.formats.scaling import fit_tensor_scale
from jitcore.formats.search import offsets

ELEMENTS_PER_THREAD = 1 << 18  # less work than this does not pay for waking a thread
ELEMENTS_PER_PIECE = 1 << 25  # at most, so that an interrupt is noticed soon
TILE_ELEMENTS = 1 << 11
STREAMING_BYTES = 1 << 24  # an output this large would only push its input out of the cache
_PREFETCH_BYTES = 2048
_CUT = 64  # ranges of elements start on multiples of this, so on a byte and on a whole vector
_JOB_BYTES, _STAGE_BYTES = ctypes.sizeof(Job), ctypes.sizeof(Stage)
_BITS_OF_ONE = 0x3F800000


class Buffers(NamedTuple):
    values: Array
    codes: Array
    scale: Array
    zero_point: Array | None
    tensor_scale: Array | None = None


def encode(buffers: Buffers, format: Format, layout: Layout, saturate: bool = True) -> None:
    """Write the codes of the values, with the scales and zero points given."""
    dtype, streaming = FLOAT_TYPES[buffers.values.dtype], _streams(buffers.codes, layout)
    program = programs.encoding(dtype, layout.inner > 1, format.name, streaming, saturate)
    _convert(buffers, layout, program)


def decode(buffers: Buffers, format: Format, layout: Layout) -> None:
    """Write the values of the codes."""
    dtype, streaming = FLOAT_TYPES[buffers.values.dtype], _streams(buffers.values, layout)
    _convert(buffers, layout, programs.decoding(dtype, layout.inner > 1, format.name, streaming))


def _convert(buffers: Buffers, layout: Layout, program: Program) -> None:
    size = buffers.values.size
    threads = threads_for(size)
    _Seats(buffers, layout, program, threads).run(threads, size, _CUT, size)


def fit_and_encode(
    buffers: Buffers, format: Format, layout: Layout, symmetric: bool, search: bool
) -> bool:
    """Write all scales, zero points and codes. Return False if a value is not a finite float32."""
    dtype, streaming = FLOAT_TYPES[buffers.values.dtype], _streams(buffers.codes, layout)
    if buffers.tensor_scale is not None:
        if not np.isfinite(largest := _largest_magnitude(buffers, dtype)):
            return False
        buffers.tensor_scale[...] = fit_tensor_scale(largest, format)
    program = programs.fitting(dtype, layout.inner > 1, format.name, streaming, symmetric, search)
    size = buffers.values.size
    work = size * (len(offsets(format)) if search else 1)
    slabs, cut = layout.slabs, _slab_cut(layout, format)
    sharing = threads_for(size)
    threads = max(1, min(threads_for(work), slabs // (4 * cut)))
    if layout.period == slabs and threads >= sharing:
        tile = min(max(1, TILE_ELEMENTS // (layout.block * layout.inner)), slabs)
        seats = _Seats(buffers, layout, program, threads, tile)
        seats.reserve(tile * layout.inner, threads)
        return seats.run(threads, slabs, cut, work)

    # Groups too large to cache, or spread over the tensor: threads share each sweep and keep
    # totals of their own, which together must stay small beside the input.
    seats = _Seats(buffers, layout, program, sharing)
    seats.reserve(layout.groups, min(sharing, max(1, layout.group_size // 64)))
    return seats.run_by_stages()


def _largest_magnitude(buffers: Buffers, dtype: str) -> float:
    whole, threads = layout_of(buffers.values.shape, None, None), threads_for(buffers.values.size)
    seats = _Seats(buffers, whole, programs.measuring(dtype), threads)
    seats.reserve(1, threads)
    seats.run_by_stages()
    return float(seats.totals(programs.HIGH)[0].view(np.float32)[0])


@cache
def _jobs_type(count: int) -> Any:
    return Job * count  # ctypes' own cache is weak, and a new type costs more than a small call


def job_for(buffers: Buffers, layout: Layout) -> Job:
    values, codes, scale, zero_point, tensor_scale = buffers
    return Job(
        address_of(values),
        address_of(codes),
        address_of(scale),
        0 if zero_point is None else address_of(zero_point),
        layout.length,
        layout.inner,
        layout.block,
        layout.blocks,
        layout.period,
        _BITS_OF_ONE if tensor_scale is None else int(tensor_scale.view(np.int32)),
        _PREFETCH_BYTES // values.itemsize,
    )


class _Seats:
    """A job for each thread, and the memory that their addresses point into."""

    def __init__(
        self, buffers: Buffers, layout: Layout, program: Program, count: int, tile: int = 0
    ) -> None:
        self._buffers, self._layout, self._program = buffers, layout, program
        job = job_for(buffers, layout)
        job.program, job.stages, job.tile = program.address, len(program.steps), tile
        self._memory = _jobs_type(count)(*[job] * count)
        self.jobs: list[Job] = self._memory[:]

    def reserve(self, groups: int, seats: int) -> None:
        """Give the first seats zeroed scratch arrays, padded so that they share no cache line."""
        self._groups, self._counting, padded = groups, seats, (groups + 31) & -16
        arrays = self._program.scratch
        self._pitch = padded * sum(arrays.values())
        self._scratch = np.zeros(seats * self._pitch + 64, np.uint8)
        self._base, group_size = address_of(self._scratch), self._layout.group_size
        address = (self._base + 63) & -64
        for job in self.jobs[:seats]:
            job.group_size = group_size
            for name, itemsize in arrays.items():
                setattr(job, name, address)
                address += padded * itemsize

    def totals(self, total: Total) -> Array:
        """A scratch array of every seat that has one, as rows."""
        start = getattr(self.jobs[0], total.name) - self._base
        shape, strides = (self._counting, self._groups), (self._pitch, total.dtype.itemsize)
        return np.ndarray(shape, total.dtype, self._scratch, start, strides)

    def run(self, threads: int, count: int, cut: int, work: int) -> bool:
        jobs = ctypes.addressof(self._memory)
        return share(kernel("driver.drive"), jobs, _JOB_BYTES, threads, count, cut, work)

    def run_by_stages(self) -> bool:
        """Run one stage at a time over everything. The first seat gathers the others' totals."""
        leader, size, groups = self.jobs[0], self._layout.size, self._groups
        for job in self.jobs[1:]:
            job.trial, job.unit = leader.trial, leader.unit
        for step in self._program.steps:
            if step.over_elements:
                self.run(self._counting if step.totals else len(self.jobs), size, _CUT, size)
            elif not self.run(1, groups, 1, groups):
                return False
            for total in step.totals if self._counting > 1 else ():
                rows = self.totals(total)
                rows[0] = total.merge.reduce(rows)
                rows[1:] = 0
            for job in self.jobs:
                job.program += _STAGE_BYTES
        return True


def share(
    drive: Kernel, jobs: int, stride: int, threads: int, count: int, cut: int, work: int
) -> bool:
    """Drive range(count) in pieces that start on multiples of `cut`. Return whether all passed.

    Seat n's job is at `jobs + n * stride`. `work` says, in elements, what the whole range costs.
    """
    if threads == 1:
        return drive.call(jobs, 0, count) == 0
    least = count * ELEMENTS_PER_THREAD // (16 * work) + 1
    per_round = (count * ELEMENTS_PER_PIECE // (work * cut) + 1) * cut * threads
    for start in range(0, count, per_round):
        span = range(start, min(start + per_round, count), cut)
        if not team.run(drive.address, jobs, stride, threads, span, least):
            return False
    return True


def address_of(array: Array) -> int:
    """`array.ctypes.data` in a tenth of the time: in NumPy's ABI it follows the object's header."""
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def threads_for(work: int) -> int:
    return max(1, min(get_num_threads(), work // ELEMENTS_PER_THREAD))


def _slab_cut(layout: Layout, format: Format) -> int:
    """A number of slabs whose multiples start on a byte, so that no two threads write to one."""
    per_byte = format.codes_per_byte
    if layout.outer > 1 and layout.length * layout.inner % per_byte:
        return per_byte * layout.blocks
    if layout.block * layout.inner % per_byte:
        return per_byte if layout.outer == 1 else layout.blocks
    return 1


def _streams(output: Array, layout: Layout) -> bool:
    """Whether to bypass the cache. That needs every span to start on an aligned, whole vector."""
    if output.nbytes < STREAMING_BYTES or address_of(output) % 16:
        return False
    if layout.inner > 1:
        return layout.inner % 16 == 0
    rows_align = layout.outer == 1 or layout.length % 16 == 0
    return rows_align and (layout.blocks == 1 or layout.block % 16 == 0)
