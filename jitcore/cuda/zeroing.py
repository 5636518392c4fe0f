"""Zeroing device arrays."""

from collections.abc import Iterator
from math import gcd, prod
from typing import Any

import numpy as np

from jitcore.cuda.device import DeviceArray, on_device_of
from jitcore.cuda.launcher import WIDEST, DeviceKernel, blocks_for, kernel
from jitcore.cuda.strided import in_target_order, split
from jitcore.support.strides import StridedAxis


def variants() -> list[DeviceKernel]:
    """Every kernel that this module launches."""
    return [kernel("zero.cu", "zero")]


def zero_on_device(array: DeviceArray) -> None:
    """Queue the zeroing of every element, on the current stream of the array's device."""
    if not array.size:
        return
    # Along a stride of 0, the elements are all the same one.
    sides = zip(array.shape, array.strides, strict=True)
    axes = [StridedAxis(size, 0, stride) for size, stride in sides if stride]
    with on_device_of(array):
        for offset, length in _fields(array.dtype):
            _zero(array.data.ptr + offset, [StridedAxis(length, 0, 1), *axes])


def _fields(dtype: np.dtype[Any]) -> Iterator[tuple[int, int]]:
    """The offsets and lengths of an element's own bytes; gaps may hold another view's fields."""
    if dtype.fields is None:
        yield 0, dtype.itemsize
        return
    for field, start, *_ in dtype.fields.values():
        yield from ((start + offset, length) for offset, length in _fields(field) if length)


def _zero(address: int, axes: list[StridedAxis]) -> None:
    loops, length = in_target_order(axes), 1
    if loops.axes and loops.axes[0].target == 1:
        loops, length = loops._replace(axes=loops.axes[1:]), loops.axes[0].size
    (zero,) = variants()
    for part in split(loops):
        start = address + part.target
        period = gcd(WIDEST, *(axis.target for axis in part.axes))
        worst_misalignment = WIDEST - period + start % period
        slots = -(-(worst_misalignment + length) // WIDEST)
        count = slots * prod(axis.size for axis in part.axes)
        zero.launch(blocks_for(count), start, part.as_struct(), length, slots, count)
