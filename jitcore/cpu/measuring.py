"""Summaries of large float arrays, each in one pass and without temporaries.

An array is cut into pieces of a fixed size, each with totals of its own, so that the number of
threads does not change the sums. A total is a vector, whose lanes NumPy combines at the end.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from jitcore.cpu import Address, CpuKernel, Function, emitter, kernel, kernel_template, threads_for
from jitcore.cpu.floats import FLOATS
from jitcore.cpu.intrinsics import invoke
from jitcore.cpu.kernels import KernelSource
from jitcore.cpu.quantization.job import SweepJob, job_for
from jitcore.cpu.quantization.sweeps import decoder, prefetch
from jitcore.cpu.quantization.walks import Groups, Step, walk_codes
from jitcore.cpu.simd import F32, F64, LANES, Pointer, Value, bits_of, loop
from jitcore.formats import FLOAT_TYPES, Array, Format, Layout, TensorArrays

_PIECE = 1 << 19
_LEAST_PIECE = 1 << 15
_PIECE_MULTIPLE = 1024
_STEP = 4 * LANES  # elements between two stores of the totals

# From the totals so far and a vector of each array, the new totals.
_Fold: TypeAlias = Callable[[list[Value], list[Value]], list[Value]]


def extremes(values: Array) -> tuple[float, float]:
    """The least and the greatest element of an array that is not empty. NaN if it holds one."""
    flat = values.ravel("K")
    initial = np.array([math.inf, -math.inf, 0], np.float64 if flat.itemsize > 4 else np.float32)
    totals, done = _fold_pieces(_extremes(FLOAT_TYPES[flat.dtype]), initial, _PIECE, flat)
    rest = flat[done:]
    rest = rest.astype(np.float32) if rest.itemsize < 4 else rest  # NumPy is slow on these
    if np.isnan(totals[:, 2]).any() or np.isnan(rest).any():
        return math.nan, math.nan
    low = min(float(part.min(initial=math.inf)) for part in (totals[:, 0], rest))
    high = max(float(part.max(initial=-math.inf)) for part in (totals[:, 1], rest))
    return low, high


def sums_of_squares(values: Array, others: Array, piece: int = _PIECE) -> tuple[float, float]:
    """In float64: of `values`, and of their differences from `others`, which has the same shape.

    What does not fill a `piece` is left to NumPy, which is slower but needs no compiling.
    """
    first, second = values.ravel(), others.ravel()
    assert first.size == second.size
    fold = _sums_of_squares(FLOAT_TYPES[first.dtype], FLOAT_TYPES[second.dtype])
    totals, done = _fold_pieces(fold, np.zeros(2), max(piece, _LEAST_PIECE), first, second)
    with np.errstate(invalid="ignore", over="ignore"):
        exact = first[done:].astype(np.float64)
        signal = float(totals[:, 0].sum() + np.einsum("i,i", exact, exact))
        exact -= second[done:].astype(np.float64)
        return signal, float(totals[:, 1].sum() + np.einsum("i,i", exact, exact))


def decoded_sums(arrays: TensorArrays, format: Format, layout: Layout) -> tuple[float, float]:
    """`sums_of_squares` of the values and of their codes, decoded to the same type but not stored.

    Arrays are C-contiguous and of the sizes that the layout says.
    """
    size = arrays.values.size
    sweep = _decoded_sums(FLOAT_TYPES[arrays.values.dtype], layout.inner > 1, format)
    totals = np.zeros((-(-size // _PIECE), 2, LANES))
    jobs = [job_for(arrays, layout) for _ in range(threads_for(size))]
    _sweep_pieces.split(len(totals), sweep, size, totals, work=size, per_thread=jobs)
    with np.errstate(invalid="ignore", over="ignore"):
        return float(totals[:, 0].sum()), float(totals[:, 1].sum())


def _fold_pieces(fold: CpuKernel, initial: Array, piece: int, *arrays: Array) -> tuple[Array, int]:
    """Return the totals of each whole piece, and how many elements these cover."""
    piece -= piece % _PIECE_MULTIPLE
    pieces = arrays[0].size // piece
    totals = np.empty((pieces, len(initial), LANES), initial.dtype)
    totals[:] = initial[:, None]
    if pieces:
        fold.split(pieces, piece, totals, arrays[0], arrays[-1], work=pieces * piece)
    return totals, pieces * piece


@kernel_template
def _extremes(dtype: str) -> KernelSource:
    """The totals are the least, the greatest, and NaN if there is one."""

    def fold(totals: list[Value], loaded: list[Value]) -> list[Value]:
        (low, high, nan), (x,) = totals, loaded
        return [x.at_most(low), x.at_least(high), x.equals(x).where(nan, x)]

    return _folding(fold, 3, F64 if dtype == "float64" else F32, dtype)


@kernel_template
def _sums_of_squares(first: str, second: str) -> KernelSource:
    return _folding(_add_squares, 2, F64, first, second)


def _add_squares(totals: list[Value], loaded: list[Value]) -> list[Value]:
    (signal, noise), (x, y) = totals, loaded
    difference = x - y
    return [signal + x * x, noise + difference * difference]


def _folding(fold: _Fold, count: int, element: str, *dtypes: str) -> KernelSource:
    """The kernel that folds pieces of one or two arrays into `count` vectors of `element`."""
    totals_bytes = count * LANES * bits_of(element) // 8

    @emitter()
    def fold_range(builder: Any, start: Value, stop: Value, totals: Value, *arrays: Value) -> None:
        slots = _slots(totals, element, count)
        with loop(start, stop, _STEP) as index:
            held = [slot.load(None) for slot in slots]
            for offset in range(0, _STEP, LANES):
                pairs = zip(arrays, dtypes, strict=False)
                held = fold(held, [_load(*pair, index + offset, element) for pair in pairs])
            for slot, total in zip(slots, held, strict=True):
                slot.store(total)

    def fold_pieces(
        start: int, stop: int, size: int, totals: Address, first: Address, second: Address
    ) -> None:
        for piece in range(start, stop):
            own = totals + piece * totals_bytes
            fold_range(piece * size, (piece + 1) * size, own, first, second)

    return fold_pieces


@kernel_template
def _decoded_sums(dtype: str, columns: bool, format: Format) -> KernelSource:
    """A sweep that adds squares to `job.sums`."""

    def operation(groups: Groups) -> Step:
        decoded = decoder(groups, format)

        def step(index: Value, count: Value | None) -> None:
            prefetch(groups, dtype, index)
            x = _load(groups.field("values"), dtype, index, F64, count)
            y = _widened(FLOATS[dtype].narrow(decoded(index, count)), dtype, F64)
            if count is not None:
                y = count.first_lanes(LANES).where(y, 0)
            slots = _slots(groups.field("sums"), F64, 2)
            totals = _add_squares([slot.load(None) for slot in slots], [x, y])
            for slot, total in zip(slots, totals, strict=True):
                slot.store(total)

        return step

    return walk_codes(operation, columns, format)


@kernel
def _sweep_pieces(
    start: int, stop: int, sweep: Function, size: int, totals: Address, job: SweepJob
) -> None:
    for piece in range(start, stop):
        job.sums = totals + piece * 2 * LANES * 8
        invoke(sweep, piece * _PIECE, min((piece + 1) * _PIECE, size), job)


def _slots(address: Value, element: str, count: int) -> list[Pointer]:
    return [Pointer(address, element, LANES * slot) for slot in range(count)]


def _load(array: Value, dtype: str, at: Value, element: str, count: Value | None = None) -> Value:
    return _widened(Pointer(array, FLOATS[dtype].storage, at).load(count), dtype, element)


def _widened(stored: Value, dtype: str, element: str) -> Value:
    return stored if dtype == "float64" else FLOATS[dtype].widen(stored).to(element)
