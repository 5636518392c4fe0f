"""Zeroing device arrays."""

from collections.abc import Iterator
from math import gcd, prod
from typing import Any

import numpy as np

from jitcore.cuda.device import DeviceArray, on_device_of
from jitcore.cuda.launcher import WIDEST, Kernel, blocks_for, kernel
from jitcore.cuda.strided import Axis, in_target_order, split


def variants() -> list[Kernel]:
    """Every kernel that this module launches."""
    return [kernel("zero.cu", "zero")]


def zero_on_device(array: DeviceArray) -> None:
    """Queue the zeroing of every element, on the current stream of the array's device."""
    if not array.size:
        return
    # Along a stride of 0, the elements are all the same one.
    sides = zip(array.shape, array.strides, strict=True)
    axes = [Axis(size, 0, stride) for size, stride in sides if stride]
    with on_device_of(array):
        for offset, length in _fields(array.dtype):
            _zero(array.data.ptr + offset, [Axis(length, 0, 1), *axes])


def _fields(dtype: np.dtype[Any]) -> Iterator[tuple[int, int]]:
    """The offsets and lengths of an element's own bytes; gaps may hold another view's fields."""
    if dtype.fields is None:
        yield 0, dtype.itemsize
        return
    for field, start, *_ in dtype.fields.values():
        yield from ((start + offset, length) for offset, length in _fields(field) if length)


def _zero(address: int, axes: list[Axis]) -> None:
    walk, length = in_target_order(axes), 1
    if walk.axes and walk.axes[0].target == 1:
        walk, length = walk._replace(axes=walk.axes[1:]), walk.axes[0].size
    (zero,) = variants()
    for part in split(walk):
        start = address + part.target
        period = gcd(WIDEST, *(axis.target for axis in part.axes))
        worst_misalignment = WIDEST - period + start % period
        slots = -(-(worst_misalignment + length) // WIDEST)
        count = slots * prod(axis.size for axis in part.axes)
        zero.launch(blocks_for(count), start, part.as_struct(), length, slots, count)
