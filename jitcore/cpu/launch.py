"""Quantizing and dequantizing on the CPU: which kernels run, on which ranges and threads.

Nothing is checked here. Arrays are C-contiguous and of the sizes that the layout says.
"""

import ctypes
from functools import cache
from typing import NamedTuple

import numpy as np

from jitcore.cpu.job import FULL_PACE, RANGE_SCRATCH, SEARCH_SCRATCH, Job, Stage
from jitcore.cpu.native import kernel
from jitcore.cpu.threads import get_num_threads, run_parallel
from jitcore.formats import FLOAT_TYPES, FORMATS, Array, Format, Layout
from jitcore.formats.search import OFFSETS

ELEMENTS_PER_THREAD = 1 << 19  # less work than this does not pay for waking a thread
ELEMENTS_PER_PIECE = 1 << 24  # at most, so that an interrupt is noticed soon
TILE_ELEMENTS = 1 << 11
STREAMING_BYTES = 1 << 24  # an output this large would only push its input out of the cache
_PREFETCH_BYTES = 2048
_CUT = 64  # ranges of elements start on multiples of this, so on a byte and on a whole vector


class Buffers(NamedTuple):
    values: Array
    codes: Array
    scale: Array
    zero_point: Array | None


class _Step(NamedTuple):
    """A stage, and for a sweep the scratch arrays that it adds to, with how to merge each."""

    builder: str
    options: tuple[str | bool, ...] = ()
    offset: float = 0
    pace: int = 0
    totals: tuple[tuple[str, type, np.ufunc], ...] = ()

    @property
    def over_elements(self) -> bool:
        return self.builder.startswith("sweeps.")


class _Program:
    def __init__(self, *steps: _Step) -> None:
        self.steps = steps
        self._stages = (Stage * len(steps))(
            *(
                Stage(kernel(s.builder, *s.options).address, s.over_elements, s.offset, s.pace)
                for s in steps
            )
        )
        self.address = ctypes.addressof(self._stages)


@cache
def _conversion(builder: str, *options: str | bool) -> _Program:
    return _Program(_Step(builder, options))


@cache
def _fitting(
    dtype: str, columns: bool, format: str, streaming: bool, symmetric: bool, search: bool
) -> _Program:
    ranges = ("high", np.int32, np.maximum), ("low", np.uint32, np.maximum)
    steps = [
        _Step("sweeps.extremes", (dtype, columns, symmetric), pace=1, totals=ranges),
        _Step("scales.fit", (format, symmetric)),
    ]
    if search:
        sums = (("error", np.int64, np.add),)
        errors = _Step("sweeps.errors", (dtype, columns, format), totals=sums)
        steps += [_Step("scales.begin_search"), errors, _Step("scales.set_bar")]
        for offset in OFFSETS:
            steps += [
                _Step("scales.propose", (), offset),
                errors,
                _Step("scales.judge", (), offset),
            ]
    options: tuple[str | bool, ...] = (dtype, columns, format, streaming)
    if symmetric and FORMATS[format].signed and not search:
        options += (True,)  # in range: the scale is the largest magnitude over the highest code
    return _Program(*steps, _Step("sweeps.encode", options, pace=FULL_PACE - 1))


def encode(buffers: Buffers, format: Format, layout: Layout) -> None:
    """Write the codes of the values, with the scales and zero points given."""
    _convert("sweeps.encode", buffers, buffers.codes, format, layout)


def decode(buffers: Buffers, format: Format, layout: Layout) -> None:
    """Write the values of the codes."""
    _convert("sweeps.decode", buffers, buffers.values, format, layout)


def _convert(builder: str, buffers: Buffers, output: Array, format: Format, layout: Layout) -> None:
    dtype, streaming = FLOAT_TYPES[buffers.values.dtype], _streams(output, layout)
    program = _conversion(builder, dtype, layout.inner > 1, format.name, streaming)
    seats = [_Seat(buffers, layout, program) for _ in range(threads_for(layout.size))]
    _run(seats, layout.size, _CUT, layout.size)


def fit_and_encode(
    buffers: Buffers, format: Format, layout: Layout, symmetric: bool, search: bool
) -> bool:
    """Write scales, zero points and codes. Return False if a value is not a finite float32."""
    dtype, streaming = FLOAT_TYPES[buffers.values.dtype], _streams(buffers.codes, layout)
    program = _fitting(dtype, layout.inner > 1, format.name, streaming, symmetric, search)
    scratch = SEARCH_SCRATCH | RANGE_SCRATCH if search else RANGE_SCRATCH
    work = layout.size * (len(OFFSETS) if search else 1)
    slabs, cut = layout.slabs, _slab_cut(layout, format)
    sharing = threads_for(layout.size)
    threads = max(1, min(threads_for(work), slabs // (4 * cut)))
    if layout.period == slabs and threads >= sharing:
        tile = min(max(1, TILE_ELEMENTS // (layout.block * layout.inner)), slabs)
        seats = [_Seat(buffers, layout, program) for _ in range(threads)]
        for seat in seats:
            seat.reserve(scratch, tile * layout.inner, layout)
            seat.job.tile = tile
        return _run(seats, slabs, cut, work)

    # Groups too large to cache, or spread over the tensor: threads share each sweep and keep
    # totals of their own, which together must stay small beside the input.
    seats = [_Seat(buffers, layout, program) for _ in range(sharing)]
    counting = seats[: max(1, layout.group_size // 64)]
    for seat in counting:
        seat.reserve(scratch, layout.groups, layout)
    return _run_by_stages(seats, counting, program, layout)


class _Seat:
    """One thread's job, and the memory that its addresses point into."""

    def __init__(self, buffers: Buffers, layout: Layout, program: _Program) -> None:
        self._kept = buffers, program
        values, codes, scale, zero_point = buffers
        self.job = Job(
            address_of(values),
            address_of(codes),
            address_of(scale),
            0 if zero_point is None else address_of(zero_point),
            layout.length,
            layout.inner,
            layout.block,
            layout.blocks,
            layout.period,
            lead=_PREFETCH_BYTES // values.itemsize,
            program=program.address,
            stages=len(program.steps),
        )

    def reserve(self, arrays: dict[str, int], groups: int, layout: Layout) -> None:
        """Make zeroed scratch arrays. Padding keeps threads off each other's cache lines."""
        self._groups, padded = groups, (groups + 31) & -16
        self._memory = np.zeros(padded * sum(arrays.values()) + 64, np.uint8)
        self._base = address_of(self._memory)
        address = (self._base + 63) & -64
        for name, itemsize in arrays.items():
            setattr(self.job, name, address)
            address += padded * itemsize
        self.job.group_size = layout.group_size

    def scratch(self, name: str, dtype: type) -> Array:
        return np.frombuffer(
            self._memory, dtype, self._groups, getattr(self.job, name) - self._base
        )


def _run_by_stages(
    seats: list[_Seat], counting: list[_Seat], program: _Program, layout: Layout
) -> bool:
    leader = seats[0]
    for number, step in enumerate(program.steps):
        for seat in seats:
            seat.job.program = program.address + number * ctypes.sizeof(Stage)
            seat.job.trial, seat.job.unit = leader.job.trial, leader.job.unit
        if step.over_elements:
            _run(counting if step.totals else seats, layout.size, _CUT, layout.size)
        elif not _run([leader], layout.groups, 1, layout.groups):
            return False
        for name, dtype, merge in step.totals:
            total = leader.scratch(name, dtype)
            for seat in counting[1:]:
                part = seat.scratch(name, dtype)
                merge(total, part, out=total)
                part.fill(0)
    return True


def _run(seats: list[_Seat], count: int, cut: int, work: int) -> bool:
    """Drive range(count) in pieces that start on multiples of `cut`. Return whether all passed."""
    drive = kernel("driver.drive").call
    if len(seats) == 1:
        return drive(ctypes.byref(seats[0].job), 0, count) == 0
    bounds = piece_bounds(count, cut, work, len(seats))
    failed = []

    def run_piece(seat: int, piece: int) -> None:
        if drive(ctypes.byref(seats[seat].job), bounds[piece], bounds[piece + 1]):
            failed.append(piece)

    run_parallel(run_piece, len(bounds) - 1, len(seats))
    return not failed


def piece_bounds(count: int, cut: int, work: int, threads: int) -> list[int]:
    """Pieces shrink towards the end, so that they are few and yet the threads finish together."""
    least, most = (count * size // work for size in (ELEMENTS_PER_THREAD // 2, ELEMENTS_PER_PIECE))
    bounds = [0]
    while (left := count - bounds[-1]) > 0:
        size = max(1, least, min(most, left // (2 * threads)))
        bounds.append(bounds[-1] + min(left, -(-size // cut) * cut))
    return bounds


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
