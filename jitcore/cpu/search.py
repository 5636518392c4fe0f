"""Kernels over a range of groups that make up `search` in formats.reference.

Each clears the totals that it has read, ready for the next sweep. `base` is the minmax scale as it
is stored, and `trial` the scale that values are divided by.
"""

from typing import Any

from numpy import float32, int32, int64

from jitcore.cpu.compiler import KernelSource
from jitcore.cpu.intrinsics import array_at, reinterpret
from jitcore.cpu.scale_types import STORAGE
from jitcore.formats.search import LARGEST_SCALE, MARGIN_PER_ELEMENT, MARGIN_SHIFT, SMALLEST_SCALE


def begin(scaling: str) -> KernelSource:
    """Make the minmax scale the first trial. A unit of 0 makes every trial of a group tie.

    The stage's offset is the resolution of errors.
    """
    small, large = float32(SMALLEST_SCALE), float32(LARGEST_SCALE)
    stored, itemsize, _, load = STORAGE[scaling]

    def kernel(job: Any, start: int, stop: int) -> int:
        scales = array_at(job.scale + itemsize * start, stored)
        base, trial = array_at(job.base, float32), array_at(job.trial, float32)
        unit, ratio = array_at(job.unit, float32), array_at(job.ratio, float32)
        resolution, tensor_scale = (
            float32(job.offset),
            reinterpret(int32(job.tensor_scale), float32),
        )
        for i in range(stop - start):
            minmax = load(scales[i])
            scale = minmax * tensor_scale
            searched = (scale >= small) & (scale <= large)
            unit[i] = resolution / scale if searched else float32(0)
            base[i] = minmax if searched else float32(1)
            trial[i] = scale if searched else float32(1)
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


def propose(scaling: str) -> KernelSource:
    _, _, store, load = STORAGE[scaling]

    def kernel(job: Any, start: int, stop: int) -> int:
        base, trial = array_at(job.base, float32), array_at(job.trial, float32)
        ratio, offset = array_at(job.ratio, float32), float32(job.offset)
        tensor_scale = reinterpret(int32(job.tensor_scale), float32)
        for i in range(stop - start):
            trial[i] = load(store(base[i] * (ratio[i] + offset))) * tensor_scale
        return 0

    return kernel


def judge(scaling: str) -> KernelSource:
    """Keep each trial that is the best so far."""
    stored, itemsize, store, _ = STORAGE[scaling]

    def kernel(job: Any, start: int, stop: int) -> int:
        scales, base = array_at(job.scale + itemsize * start, stored), array_at(job.base, float32)
        error, best = array_at(job.error, int64), array_at(job.best, int64)
        ratio, offset = array_at(job.ratio, float32), float32(job.offset)
        for i in range(stop - start):
            total, bar, kept = error[i], best[i], scales[i]
            tried = store(base[i] * (ratio[i] + offset))
            ratio[i] += offset if total < bar else float32(0)
            scales[i] = tried if total < bar else kept
            best[i] = total if total < bar else bar
            error[i] = 0
        return 0

    return kernel
