"""Kernels over a range of channels, which lie side by side in each row so that they vectorize.

`job.program` points to the arguments as int64: sizes, and the addresses of float32 arrays.
"""

from typing import Any

from numpy import float32, int8, int64

from jitcore.cpu.compiler import KernelSource, helper
from jitcore.cpu.intrinsics import array_at

_ROUNDER = float32(1.5 * 2**23)  # adding it rounds to the nearest even integer


@helper
def _row(address: int, index: int, width: int, start: int) -> Any:
    return array_at(address + 4 * (index * width + start), float32)


@helper
def _code(value: Any, lowest: Any, highest: Any) -> Any:
    value = value if value > lowest else lowest
    value = value if value < highest else highest
    return (value + _ROUNDER) - _ROUNDER


def round_rows() -> KernelSource:
    """Round each row of `targets`, and pass its error on to the rows after it."""

    def kernel(job: Any, start: int, stop: int) -> int:
        given = array_at(job.program, int64)
        weights, targets, scales, feedback, codes = given[0], given[1], given[2], given[3], given[4]
        rows, width, lowest, highest = given[5], given[6], float32(given[7]), float32(given[8])
        count = stop - start
        for row in range(rows):
            weight, scale = _row(weights, row, width, start), _row(scales, row, width, start)
            error = _row(targets, row, width, start)
            stored = array_at(codes + row * width + start, int8)
            for i in range(count):
                code = _code(error[i] / scale[i], lowest, highest)
                stored[i] = int8(code)
                error[i] = weight[i] - code * scale[i]
            for later in range(row + 1, rows):
                share, target = (
                    _row(feedback, row, rows, 0)[later],
                    _row(targets, later, width, start),
                )
                for i in range(count):
                    target[i] += share * error[i]
        return 0

    return kernel


def search_scales() -> KernelSource:
    """Replace each block's scale by the multiple of it with the least weighted squared error."""

    def kernel(job: Any, start: int, stop: int) -> int:
        given = array_at(job.program, int64)
        weights, scales, scratch = given[0], given[1], given[2]
        importance, ratios = array_at(given[3], float32), array_at(given[4], float32)
        rows, width, block, trials = given[5], given[6], given[7], given[8]
        lowest, highest, count = float32(given[9]), float32(given[10]), stop - start
        base, total = _row(scratch, 0, width, start), _row(scratch, 1, width, start)
        least, inverse = _row(scratch, 2, width, start), _row(scratch, 3, width, start)
        first, index = 0, 0
        while first < rows:
            scale = _row(scales, index, width, start)
            for i in range(count):
                base[i] = scale[i]
            for trial in range(trials):
                ratio = ratios[trial]
                for i in range(count):
                    total[i], inverse[i] = 0, float32(1) / (base[i] * ratio)
                for row in range(first, min(first + block, rows)):
                    weight, share = (
                        _row(weights, row, width, start),
                        importance[row] * ratio * ratio,
                    )
                    for i in range(count):
                        steps = weight[i] * inverse[i]
                        error = steps - _code(steps, lowest, highest)
                        total[i] += share * error * error
                for i in range(count):
                    if trial == 0 or total[i] < least[i]:
                        least[i], scale[i] = total[i], base[i] * ratio
            first, index = first + block, index + 1
        return 0

    return kernel
