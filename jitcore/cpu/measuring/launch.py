"""Running the measuring kernels. Pieces have a fixed size, so threads do not change the sums."""

import ctypes
import math

import numpy as np

from jitcore.cpu.job import Job, Stage
from jitcore.cpu.launch import Buffers, address_of, job_for, threads_for
from jitcore.cpu.native import kernel
from jitcore.cpu.threads import run_parallel
from jitcore.formats import FLOAT_TYPES, Array, Format, Layout

_PIECE = 1 << 19
_LEAST_PIECE = 1 << 15
_WHOLE_STEPS = 1024  # a multiple of what a kernel takes in one step
_LANES = 16


def extremes(values: Array) -> tuple[float, float]:
    """The least and the greatest element of an array that is not empty. NaN if it holds one."""
    flat = values.ravel("K")
    initial = np.array([math.inf, -math.inf, 0], np.float64 if flat.itemsize > 4 else np.float32)
    totals, done = _fold("extremes", initial, flat)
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
    size = max(piece, _LEAST_PIECE)
    totals, done = _fold("sums_of_squares", np.zeros(2), first, second, size=size)
    with np.errstate(invalid="ignore", over="ignore"):
        exact = first[done:].astype(np.float64)
        signal = float(totals[:, 0].sum() + np.einsum("i,i", exact, exact))
        exact -= second[done:].astype(np.float64)
        return signal, float(totals[:, 1].sum() + np.einsum("i,i", exact, exact))


def rounding_sums(buffers: Buffers, format: Format, layout: Layout) -> tuple[float, float]:
    """`sums_of_squares` of the values and of their codes, decoded to the same type but not stored.

    Arrays are C-contiguous and of the sizes that the layout says.
    """
    size, kind = buffers.values.size, FLOAT_TYPES[buffers.values.dtype]
    sweep = kernel("measuring.kernels.rounding_sums", kind, layout.inner > 1, format.name)
    stage, drive = Stage(sweep.address), kernel("driver.drive").call
    totals = np.zeros((-(-size // _PIECE), 2, _LANES))

    def run_piece(seat: int, piece: int) -> None:
        job = job_for(buffers, layout)
        job.program, job.error = ctypes.addressof(stage), address_of(totals[piece])
        drive(ctypes.byref(job), piece * _PIECE, min((piece + 1) * _PIECE, size))

    run_parallel(run_piece, len(totals), threads_for(size))
    with np.errstate(invalid="ignore", over="ignore"):
        return float(totals[:, 0].sum()), float(totals[:, 1].sum())


def _fold(name: str, initial: Array, *arrays: Array, size: int = _PIECE) -> tuple[Array, int]:
    """Return the totals of each whole piece, and how many elements these cover."""
    size -= size % _WHOLE_STEPS
    pieces = arrays[0].size // size
    totals = np.empty((pieces, len(initial), _LANES), initial.dtype)
    totals[:] = initial[:, None]
    if pieces:
        kinds = (FLOAT_TYPES[array.dtype] for array in arrays)
        call = kernel(f"measuring.kernels.{name}", *kinds).call

        def run_piece(seat: int, piece: int) -> None:
            given = np.array([*map(address_of, (totals[piece], arrays[0], arrays[-1]))], np.int64)
            job = Job(program=address_of(given))
            call(ctypes.byref(job), piece * size, (piece + 1) * size)

        run_parallel(run_piece, pieces, threads_for(arrays[0].size))
    return totals, pieces * size
