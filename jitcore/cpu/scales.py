"""Kernels that turn the ranges of groups into minmax scales, as `formats.reference` does.

Each clears the totals that it has read, ready for the next sweep.
"""

from typing import Any

import numpy as np
from numpy import float32, int32, uint8, uint32

from jitcore.cpu.compiler import KernelSource, helper
from jitcore.cpu.intrinsics import array_at, reinterpret
from jitcore.cpu.scale_types import STORAGE
from jitcore.formats import FORMATS
from jitcore.formats.search import LARGEST_SCALE, SMALLEST_SCALE

NOT_FINITE = 1
_INFINITY, _INFINITY_BITS = float32(np.inf), int32(0x7F800000)
_SMALLEST_NORMAL = np.finfo(float32).smallest_normal
_SIGN = 0x80000000
_ROUNDER = float32(1.5 * 2**23)  # adding and subtracting it rounds to even on any CPU


@helper
def _ends(high_bits: Any, low_bits: Any) -> tuple[Any, Any]:
    """How far a group reaches above and below zero, from what `extremes` found."""
    below = uint32(low_bits - _SIGN if low_bits > _SIGN else 0)
    return reinterpret(high_bits, float32), reinterpret(below, float32)


@helper
def _extreme_scale(above: Any, below: Any, span: Any, steps: Any) -> Any:
    largest = above if above > below else below
    scale = span / steps
    if span == _INFINITY:
        scale = above / steps + below / steps
    elif scale < _SMALLEST_NORMAL and scale * steps < span:
        scale = reinterpret(int32(reinterpret(scale, int32) + 1), float32)
    for attempt in range(2):
        code = largest / scale + _ROUNDER - _ROUNDER
        if code * scale == _INFINITY:
            scale = largest / (code - float32(1)) if attempt else scale
            scale = reinterpret(int32(reinterpret(scale, int32) - 1), float32)
    return scale


def fit(format_name: str, symmetric: bool) -> KernelSource:
    """Turn ranges into minmax scales and zero points, or return NOT_FINITE."""
    format = FORMATS[format_name]
    steps = float32(format.steps(symmetric))
    lowest, highest, middle = float32(format.lowest), float32(format.highest), format.middle
    mask, zero_bytes = 2**format.bits - 1, format.dtype.itemsize
    zero_type = np.dtype(f"u{zero_bytes}").type
    small, large = float32(SMALLEST_SCALE), float32(LARGEST_SCALE)

    def kernel(job: Any, start: int, stop: int) -> int:
        high, low = array_at(job.high, uint32), array_at(job.low, uint32)
        scales = array_at(job.scale + 4 * start, float32)
        zeros, has_zeros = array_at(job.zero + zero_bytes * start, zero_type), job.zero != 0
        extreme = False
        for i in range(stop - start):  # without branches, so that it vectorizes
            above, below = _ends(high[i], low[i])
            span = (above if above > below else below) if symmetric else above + below
            scales[i] = scale = float32(1) if span == 0 else span / steps
            extreme |= not ((above + below < large) & (scale > small))
        for i in range(stop - start if extreme else 0):
            above, below = _ends(high[i], low[i])
            if not ((above < _INFINITY) & (below < _INFINITY)):
                return NOT_FINITE
            span = (above if above > below else below) if symmetric else above + below
            if span != 0:
                scales[i] = _extreme_scale(above, below, span, steps)
        for i in range(stop - start if has_zeros else 0):
            zero = lowest + _ends(high[i], low[i])[1] / scales[i]
            rounded = reinterpret((zero if zero < highest else highest) + _ROUNDER, int32)
            zeros[i] = middle if symmetric else rounded & mask
        for i in range(stop - start):
            high[i] = low[i] = 0
        return 0

    return kernel


def fit_bytes(format_name: str) -> KernelSource:
    """Turn largest magnitudes into scales that are stored in a byte, or return NOT_FINITE.

    What they are worth in float32 is left in `trial`, so that the encoder need not widen them.
    """
    format = FORMATS[format_name]
    powers_of_two, highest_exponent = format.scaling == "e8m0", format.highest_exponent
    highest, (_, _, store, load) = float32(format.highest), STORAGE[format.scaling]

    def kernel(job: Any, start: int, stop: int) -> int:
        high, scales = array_at(job.high, int32), array_at(job.scale + start, uint8)
        trial = array_at(job.trial, float32)
        tensor_scale, finite = reinterpret(int32(job.tensor_scale), float32), True
        for i in range(stop - start):
            bits, high[i] = high[i], 0
            finite &= bits < _INFINITY_BITS
            if powers_of_two:
                exponent = int32((bits >> 23) - highest_exponent)
                code = uint8(exponent if exponent > 0 else 0)
            else:
                code = store(reinterpret(bits, float32) / highest / tensor_scale)
            scales[i], trial[i] = code, load(code) * tensor_scale
        return 0 if finite else NOT_FINITE

    return kernel
