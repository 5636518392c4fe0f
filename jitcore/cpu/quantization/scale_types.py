"""How kernels store and load each type of scale, with the results of `formats.scaling`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy import float32, int32, uint8

from jitcore.cpu import helper
from jitcore.cpu.intrinsics import reinterpret
from jitcore.formats.scaling import LARGEST_BLOCK_SCALE, SMALLEST_BLOCK_SCALE

_SMALLEST, _LARGEST = float32(SMALLEST_BLOCK_SCALE), float32(LARGEST_BLOCK_SCALE)
_DROPPED = 20  # the bits of float32's mantissa that e4m3 lacks
_REBIAS = (127 - 7) << 3


class ScaleStorage(NamedTuple):
    """`store` rounds a float32, and `load` gives it back, without the tensor scale."""

    dtype: type
    itemsize: int
    store: Callable[[Any], Any]
    load: Callable[[Any], Any]


@helper
def _same(scale: Any) -> Any:
    return scale


@helper
def _store_e8m0(power_of_two: Any) -> Any:
    return uint8(reinterpret(power_of_two, int32) >> 23)


@helper
def _load_e8m0(code: Any) -> Any:
    return reinterpret(int32(code << 23 if code else 1 << 22), float32)


@helper
def _store_e4m3(scale: Any) -> Any:
    scale = scale if scale > _SMALLEST else _SMALLEST
    bits = reinterpret(scale if scale < _LARGEST else _LARGEST, int32)
    rounded = int32(bits + ((1 << _DROPPED - 1) - 1) + (bits >> _DROPPED & 1))
    return uint8((rounded >> _DROPPED) - _REBIAS)


@helper
def _load_e4m3(code: Any) -> Any:
    return reinterpret(int32(code + _REBIAS << _DROPPED), float32)  # never subnormal


STORAGE = {
    "float32": ScaleStorage(float32, 4, _same, _same),
    "e8m0": ScaleStorage(uint8, 1, _store_e8m0, _load_e8m0),
    "e4m3": ScaleStorage(uint8, 1, _store_e4m3, _load_e4m3),
}
