"""Turning what a user passes into contiguous floats, without a copy where that is possible."""

from typing import Any

import numpy as np

from jitcore.errors import InvalidType
from jitcore.formats import FLOAT_TYPES, Array
from jitcore.support.arrays import as_array

_CACHE_LINE, _STRIP_COLUMNS, _STRIP_THRESHOLD = 64, 32, 1 << 15


def as_floats(value: Any, name: str) -> Array:
    """`value` as a C-contiguous array of a supported float type."""
    array = as_array(value, name)
    if array.dtype not in FLOAT_TYPES:
        got = f"dtype {array.dtype}" if array.dtype != object else type(value).__name__
        raise InvalidType(
            f"{name} must be an array of {', '.join(FLOAT_TYPES.values())}, got {got}; "
            f"convert it with np.asarray({name}, np.float32)"
        )
    return array if array.flags.c_contiguous else _contiguous_copy(array)


def _contiguous_copy(array: Array) -> Array:
    if array.size < _STRIP_THRESHOLD or abs(array.strides[-1]) < _CACHE_LINE or array.ndim < 2:
        return array.copy(order="C")
    # NumPy transposes a row at a time and loses each cache line before it needs it again.
    copy = np.empty(array.shape, array.dtype)
    width = max(_STRIP_COLUMNS, _STRIP_THRESHOLD * array.shape[-1] // array.size)
    for start in range(0, array.shape[-1], width):
        copy[..., start : start + width] = array[..., start : start + width]
    return copy
