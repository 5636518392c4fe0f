"""How each float type is stored, and its conversions to and from float32, ties to even."""

from collections.abc import Callable
from typing import NamedTuple

from jitcore.cpu.helpers import target_has
from jitcore.cpu.simd import F16, F32, F64, I16, I32, Value

_INFINITY = 0x7F800000
_MAGNITUDE = 0x7FFFFFFF
_REBIAS = (127 - 15) << 23  # the difference of the exponent biases of float32 and float16


class FloatType(NamedTuple):
    storage: str
    widen: Callable[[Value], Value]
    narrow: Callable[[Value], Value]


def converts_float16() -> bool:
    """Whether the target has instructions for it. Elsewhere LLVM calls a library that is absent."""
    return target_has("f16c", "avx")


def _widen_float16(stored: Value) -> Value:
    if converts_float16():
        return stored.view(F16).to(F32)
    bits = stored.to(I32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + _REBIAS
    subnormal = (magnitude.to(F32) * 2.0**-24).view(I32)
    finite = (magnitude < 0x0400).where(subnormal, normal)
    return ((magnitude < 0x7C00).where(finite, normal | _INFINITY) | (bits >> 15 << 31)).view(F32)


def _narrow_float16(value: Value) -> Value:
    if converts_float16():
        return value.to(F16).view(I16)
    bits = value.view(I32)
    magnitude = bits & _MAGNITUDE
    normal = _drop_bits(magnitude - _REBIAS, 13).at_most(0x7C00)
    subnormal = (magnitude.view(F32) + 0.5).view(I32) & 0x7FF  # floats near 0.5 are 2**-24 apart
    number = (magnitude.view(F32) < 2.0**-14).where(subnormal, normal)
    return (value.equals(value).where(number, 0x7E00) | (bits >> 31 << 15)).to(I16)


def _widen_bfloat16(stored: Value) -> Value:
    return (stored.to(I32) << 16).view(F32)


def _narrow_bfloat16(value: Value) -> Value:
    return value.equals(value).where(_drop_bits(value.view(I32), 16), 0x7FC0).to(I16)


def _drop_bits(bits: Value, count: int) -> Value:
    return (bits + ((1 << (count - 1)) - 1) + ((bits >> count) & 1)) >> count


FLOATS = {
    "float16": FloatType(I16, _widen_float16, _narrow_float16),
    "bfloat16": FloatType(I16, _widen_bfloat16, _narrow_bfloat16),
    "float32": FloatType(F32, lambda stored: stored, lambda value: value),
    "float64": FloatType(F64, lambda stored: stored.to(F32), lambda value: value.to(F64)),
}
