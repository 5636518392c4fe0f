"""Kernels over a range of groups: the twins of `fit` and `search` in formats.reference.

Each clears the totals that it has read, ready for the next sweep.
"""

from typing import Any

import numpy as np
from numpy import float32, int32, int64, uint32

from jitcore.cpu.compiler import KernelSource, helper
from jitcore.cpu.intrinsics import array_at, reinterpret
from jitcore.formats import FORMATS
from jitcore.formats.search import (
    LARGEST_SCALE,
    MARGIN_PER_ELEMENT,
    MARGIN_SHIFT,
    RESOLUTION,
    SMALLEST_SCALE,
)

NOT_FINITE = 1
_INFINITY = float32(np.inf)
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
            scales[i] = float32(1) if span == 0 else span / steps
            extreme |= not ((above + below < large) & ((span > small) | (span == 0)))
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


def begin_search() -> KernelSource:
    """Make the minmax scale the first trial. A unit of 0 makes every trial of a group tie."""
    small, large = float32(SMALLEST_SCALE), float32(LARGEST_SCALE)

    def kernel(job: Any, start: int, stop: int) -> int:
        scales = array_at(job.scale + 4 * start, float32)
        base, trial = array_at(job.base, float32), array_at(job.trial, float32)
        unit, ratio = array_at(job.unit, float32), array_at(job.ratio, float32)
        for i in range(stop - start):
            searched = (scales[i] >= small) & (scales[i] <= large)
            unit[i] = float32(RESOLUTION) / scales[i] if searched else float32(0)
            base[i] = trial[i] = scales[i] if searched else float32(1)
            ratio[i] = 1
        return 0

    return kernel


def set_bar() -> KernelSource:
    """From the error of minmax, set what a trial has to beat."""

    def kernel(job: Any, start: int, stop: int) -> int:
        error, best = array_at(job.error, int64), array_at(job.best, int64)
        margin = MARGIN_PER_ELEMENT * job.group_size
        for i in range(stop - start):
            best[i] = error[i] - margin - (error[i] >> MARGIN_SHIFT)
            error[i] = 0
        return 0

    return kernel


def propose() -> KernelSource:
    def kernel(job: Any, start: int, stop: int) -> int:
        base, trial = array_at(job.base, float32), array_at(job.trial, float32)
        ratio, offset = array_at(job.ratio, float32), float32(job.offset)
        for i in range(stop - start):
            trial[i] = base[i] * (ratio[i] + offset)
        return 0

    return kernel


def judge() -> KernelSource:
    """Keep each trial that is the best so far."""

    def kernel(job: Any, start: int, stop: int) -> int:
        scales, trial = array_at(job.scale + 4 * start, float32), array_at(job.trial, float32)
        error, best = array_at(job.error, int64), array_at(job.best, int64)
        ratio, offset = array_at(job.ratio, float32), float32(job.offset)
        for i in range(stop - start):
            total, bar, tried, kept = error[i], best[i], trial[i], scales[i]
            ratio[i] += offset if total < bar else float32(0)
            scales[i] = tried if total < bar else kept
            best[i] = total if total < bar else bar
            error[i] = 0
        return 0

    return kernel
