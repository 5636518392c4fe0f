"""Running the rounding kernels. Arrays are C-contiguous float32 matrices of [inputs, channels]."""

import ctypes

import numpy as np

from jitcore.cpu.job import Job
from jitcore.cpu.launch import address_of, threads_for
from jitcore.cpu.native import kernel
from jitcore.cpu.threads import run_parallel
from jitcore.formats import Array

_CHANNELS_PER_PIECE = 256  # a piece's rows then stay in the cache


def round_rows(
    weights: Array, targets: Array, scales: Array, feedback: Array, limits: tuple[int, int]
) -> Array:
    """Return int8 codes, and leave each weight's rounding error in `targets`.

    Row i aims at `targets[i]` plus the sum over j < i of `feedback[j, i]` times row j's error.
    """
    rows, width = weights.shape
    assert targets.shape == scales.shape == weights.shape
    assert feedback.shape == (rows, rows)
    codes = np.empty(weights.shape, np.int8)
    arrays = weights, targets, scales, feedback, codes
    _launch("round_rows", arrays, (rows, width, *limits), width, weights.size * rows // 16)
    return codes


def search_scales(
    weights: Array,
    scales: Array,
    importance: Array,
    ratios: Array,
    block: int,
    limits: tuple[int, int],
) -> None:
    """Multiply each of `scales` by the best of `ratios`. `importance` weighs each row's error."""
    rows, width = weights.shape
    assert (scales.shape, importance.shape) == ((-(-rows // block), width), (rows,))
    arrays = weights, scales, np.empty((4, width), np.float32), importance, ratios
    sizes = rows, width, block, len(ratios), *limits
    _launch("search_scales", arrays, sizes, width, weights.size * len(ratios))


def _launch(
    name: str, arrays: tuple[Array, ...], sizes: tuple[int, ...], width: int, work: int
) -> None:
    assert all(array.flags.c_contiguous and array.dtype.char in "fb" for array in arrays)
    arguments = np.array([*map(address_of, arrays), *sizes], np.int64)
    job, call = Job(program=address_of(arguments)), kernel(f"rounding.kernels.{name}").call

    def run_piece(seat: int, piece: int) -> None:
        start = piece * _CHANNELS_PER_PIECE
        call(ctypes.byref(job), start, min(start + _CHANNELS_PER_PIECE, width))

    run_parallel(run_piece, -(-width // _CHANNELS_PER_PIECE), threads_for(work))
