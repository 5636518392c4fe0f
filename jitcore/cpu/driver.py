"""The kernel that Python calls. It runs the stages of a program, each a kernel of its own."""

from typing import Any

from numpy import float64, int64

from jitcore.cpu.compiler import KernelSource
from jitcore.cpu.intrinsics import (
    DEFAULT_FLOAT_MODE,
    array_at,
    call_kernel,
    divide,
    finish_stores,
    swap_float_mode,
)
from jitcore.cpu.job import FULL_PACE


def drive() -> KernelSource:
    """Take slabs `start` to `stop` through every stage, a tile at a time so that it stays cached.

    Without a tile, the range is handed as it is to the first stage. A stage that returns a status
    other than 0 ends the run.
    """

    def kernel(job: Any, start: int, stop: int) -> int:
        # A host library may have switched this thread to flushing subnormals.
        callers_mode = swap_float_mode(DEFAULT_FLOAT_MODE)
        words, offsets = array_at(job.program, int64), array_at(job.program, float64)
        status = 0
        if job.tile == 0:
            job.offset, job.pace, job.ahead = offsets[2], FULL_PACE, 0
            status, start = call_kernel(words[0], job, start, stop), stop
        while start < stop and status == 0:
            end = min(start + job.tile, stop)
            outer, cut = divide(start, job.blocks)
            first = (outer * job.length + cut * job.block) * job.inner
            outer, cut = divide(end, job.blocks)
            last = (outer * job.length + cut * job.block) * job.inner
            job.first_group = start * job.inner
            stage, fetched = 0, last * FULL_PACE
            while stage < 4 * job.stages and status == 0:  # a Stage is four words
                job.offset, job.pace = offsets[stage + 2], words[stage + 3]
                # Each stage fetches on from where the one before stopped, so memory never idles.
                job.ahead = (fetched - first * job.pace) // FULL_PACE
                fetched += (last - first) * job.pace
                if words[stage + 1]:
                    status = call_kernel(words[stage], job, first, last)
                else:
                    status = call_kernel(words[stage], job, job.first_group, end * job.inner)
                stage += 4
            start = end
        finish_stores()
        swap_float_mode(callers_mode)
        return status

    return kernel
