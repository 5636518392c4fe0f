"""Kernels over a range of groups that make up `formats.reference.search`, the `mse` method.

Each clears the totals that it has read, ready for the next sweep.
"""

from numpy import float32

from jitcore.cpu import kernel, kernel_template
from jitcore.cpu.intrinsics import array_at
from jitcore.cpu.kernels import KernelSource
from jitcore.cpu.quantization.job import SweepJob
from jitcore.cpu.quantization.scales import STORAGE
from jitcore.formats.search import LARGEST_SCALE, MARGIN_PER_ELEMENT, MARGIN_SHIFT, SMALLEST_SCALE


@kernel_template
def begin(scaling: str) -> KernelSource:
    """Make the minmax scale the first trial. The constant is the resolution of errors.

    A group that is not to be searched gets a unit of 0, so that all its trials tie.
    """
    small, large = float32(SMALLEST_SCALE), float32(LARGEST_SCALE)
    stored, itemsize, _, load = STORAGE[scaling]

    def begin(start: int, stop: int, job: SweepJob) -> None:
        scales = array_at(job.scale + itemsize * start, stored)
        base, trial, unit, ratio = job.base, job.trial, job.unit, job.ratio
        resolution, tensor_scale = float32(job.constant), float32(job.tensor_scale)
        for i in range(stop - start):
            minmax = load(scales[i])
            scale = minmax * tensor_scale
            searched = (scale >= small) & (scale <= large)
            unit[i] = resolution / scale if searched else float32(0)
            base[i] = minmax if searched else float32(1)
            trial[i] = scale if searched else float32(1)
            ratio[i] = 1

    return begin


@kernel
def set_baseline(start: int, stop: int, job: SweepJob) -> None:
    """From the error of minmax, set what a trial has to beat."""
    error, best, margin = job.error, job.best, MARGIN_PER_ELEMENT * job.group_size
    for i in range(stop - start):
        best[i] = error[i] - margin - (error[i] >> MARGIN_SHIFT)
        error[i] = 0


@kernel_template
def propose(scaling: str) -> KernelSource:
    """Make the next trial, by adding the constant to the best ratio so far."""
    _, _, store, load = STORAGE[scaling]

    def propose(start: int, stop: int, job: SweepJob) -> None:
        base, trial, ratio = job.base, job.trial, job.ratio
        offset, tensor_scale = float32(job.constant), float32(job.tensor_scale)
        for i in range(stop - start):
            trial[i] = load(store(base[i] * (ratio[i] + offset))) * tensor_scale

    return propose


@kernel_template
def keep_best(scaling: str) -> KernelSource:
    """Keep each trial that is the best so far. The constant is the one that proposed it."""
    stored, itemsize, store, _ = STORAGE[scaling]

    def keep_best(start: int, stop: int, job: SweepJob) -> None:
        scales, offset = array_at(job.scale + itemsize * start, stored), float32(job.constant)
        base, ratio, error, best = job.base, job.ratio, job.error, job.best
        for i in range(stop - start):
            total, to_beat, kept = error[i], best[i], scales[i]
            tried = store(base[i] * (ratio[i] + offset))
            ratio[i] += offset if total < to_beat else float32(0)
            scales[i] = tried if total < to_beat else kept
            best[i] = total if total < to_beat else to_beat
            error[i] = 0

    return keep_best
