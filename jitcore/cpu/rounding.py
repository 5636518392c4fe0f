"""The inner loops of calibrated rounding. Matrices are C-contiguous float32 [inputs, channels].

Channels are independent. They lie side by side in each row, so that loops over them vectorize, and
kernels take them in strips.
"""

from typing import Any

import numpy as np
from numpy import float32, int8

from jitcore.cpu import Matrix, Vector, helper, kernel
from jitcore.cpu.intrinsics import ROUNDER
from jitcore.formats import Array

_STRIP = 256  # channels; the rows of a strip stay in the cache


def round_rows(
    weights: Array, targets: Array, scales: Array, feedback: Array, limits: tuple[int, int]
) -> Array:
    """Return int8 codes, and leave each weight's rounding error in `targets`.

    Row i aims at `targets[i]` plus the sum over j < i of `feedback[j, i]` times row j's error.
    """
    rows, width = weights.shape
    assert targets.shape == scales.shape == weights.shape
    assert feedback.shape == (rows, rows)
    codes = np.empty(weights.shape, int8)
    arrays = weights, targets, scales, feedback, codes
    _round_rows.split(width, *arrays, *limits, work=weights.size * rows // 16, step=_STRIP)
    return codes


def search_scales(
    weights: Array,
    scales: Array,
    importance: Array,
    ratios: Array,
    block: int,
    limits: tuple[int, int],
) -> None:
    """Multiply each of `scales` by the one of `ratios` that gives its block the least error.

    A block is `block` rows of one channel. `importance` weighs each row's squared error.
    """
    rows, width = weights.shape
    assert (scales.shape, importance.shape) == ((-(-rows // block), width), (rows,))
    arrays = weights, scales, importance, ratios, np.empty((4, width), float32)
    work = weights.size * len(ratios)
    _search_scales.split(width, *arrays, block, *limits, work=work, step=_STRIP)


@helper
def _nearest_code(value: Any, lowest: float, highest: float) -> Any:
    value = value if value > float32(lowest) else float32(lowest)
    value = value if value < float32(highest) else float32(highest)
    return (value + ROUNDER) - ROUNDER


@kernel
def _round_rows(
    start: int,
    stop: int,
    weights: Matrix[float32],
    targets: Matrix[float32],
    scales: Matrix[float32],
    feedback: Matrix[float32],
    codes: Matrix[int8],
    lowest: int,
    highest: int,
) -> None:
    rows = weights.shape[0]
    for first in range(start, stop, _STRIP):
        count = min(_STRIP, stop - first)
        for row in range(rows):
            weight, scale = weights[row, first:], scales[row, first:]
            error, stored = targets[row, first:], codes[row, first:]
            for i in range(count):
                code = _nearest_code(error[i] / scale[i], lowest, highest)
                stored[i] = int8(code)
                error[i] = weight[i] - code * scale[i]
            for later in range(row + 1, rows):
                share, target = feedback[row, later], targets[later, first:]
                for i in range(count):
                    target[i] += share * error[i]


@kernel
def _search_scales(
    start: int,
    stop: int,
    weights: Matrix[float32],
    scales: Matrix[float32],
    importance: Vector[float32],
    ratios: Vector[float32],
    scratch: Matrix[float32],
    block: int,
    lowest: int,
    highest: int,
) -> None:
    for first in range(start, stop, _STRIP):
        count = min(_STRIP, stop - first)
        base, total = scratch[0, first:], scratch[1, first:]
        least, inverse = scratch[2, first:], scratch[3, first:]
        for index in range(scales.shape[0]):
            scale = scales[index, first:]
            for i in range(count):
                base[i] = scale[i]
            for trial in range(ratios.shape[0]):
                ratio = ratios[trial]
                for i in range(count):
                    total[i], inverse[i] = 0, float32(1) / (base[i] * ratio)
                for row in range(index * block, min((index + 1) * block, weights.shape[0])):
                    weight, share = weights[row, first:], importance[row] * ratio * ratio
                    for i in range(count):
                        steps = weight[i] * inverse[i]
                        error = steps - _nearest_code(steps, lowest, highest)
                        total[i] += share * error * error
                for i in range(count):
                    if trial == 0 or total[i] < least[i]:
                        least[i], scale[i] = total[i], base[i] * ratio
