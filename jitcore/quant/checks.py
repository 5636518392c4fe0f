"""Validation of arguments. Kernels trust sizes blindly, so everything they get passes here."""

import operator
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

import numpy as np

from jitcore.arrays import as_array
from jitcore.errors import InvalidType, InvalidValue
from jitcore.formats import FORMATS, Array, Format, layout_of

_SCAN_ELEMENTS = 1 << 16


class Parameters(NamedTuple):
    """Scales and zero points, contiguous and in the shape that the axis and blocks call for."""

    scale: Array
    zero_point: Array | None
    axis: int | None
    block_size: int | None


def check_format(format: Any) -> Format:
    """The row for a format's name or dtype."""
    name = format
    if not isinstance(format, str):
        if not isinstance(format, type | np.dtype):
            raise InvalidType(f"format must be one of {', '.join(FORMATS)}, got {format!r}")
        with suppress(TypeError):
            name = np.dtype(format).name
    if name not in FORMATS:
        raise InvalidValue(f"unknown format {name!r}; choose one of {', '.join(FORMATS)}")
    return FORMATS[name]


def check_integer(value: Any, name: str) -> int:
    if not isinstance(value, bool):
        with suppress(TypeError):
            return operator.index(value)
    raise InvalidType(f"{name} must be an integer, got {value!r}")


def check_grouping(
    shape: tuple[int, ...], axis: Any, block_size: Any
) -> tuple[int | None, int | None]:
    """The axis, counted from the front, and the block size."""
    if block_size is not None:
        block_size = check_integer(block_size, "block_size")
        if block_size < 1:
            raise InvalidValue(f"block_size must be at least 1, or None; got {block_size}")
        if axis is None and len(shape) != 1:
            raise InvalidValue(
                f"block_size={block_size} needs the axis that blocks run along in shape {shape}; "
                "pass axis=, such as axis=-1"
            )
        axis = 0 if axis is None else axis
    if axis is None:
        return None, None
    axis = check_integer(axis, "axis")
    if not -len(shape) <= axis < len(shape):
        choices = f"{-len(shape)} to {len(shape) - 1}, or None" if shape else "None"
        raise InvalidValue(f"axis {axis} is out of range for shape {shape}; use {choices}")
    return axis % len(shape), block_size


def check_parameters(
    shape: tuple[int, ...], format: Format, scale: Any, zero_point: Any, axis: Any, block_size: Any
) -> Parameters:
    """Copies of given parameters. As in ONNX, a single scale is for the whole tensor."""
    axis, block_size = check_grouping(shape, axis, block_size)
    scales = _check_scale(scale)
    expected = layout_of(shape, axis, block_size).scale_shape
    if scales.shape != expected and scales.shape in ((), (1,)) and block_size is None:
        scales, axis, expected = scales.reshape(()), None, ()
    if scales.shape != expected:
        remedy = "pass axis= for more than one scale" if axis is None else "reshape it"
        raise InvalidValue(
            f"scale has shape {scales.shape}, but a tensor of shape {shape} with axis={axis} and "
            f"block_size={block_size} needs {expected}; {remedy}"
        )
    if zero_point is None:
        return Parameters(scales, None, axis, block_size)
    zeros = check_codes(zero_point, format, "zero_point")
    if zeros.shape in ((), (1,)):
        zeros = np.broadcast_to(zeros.reshape(()), expected)
    if zeros.shape != expected:
        raise InvalidValue(
            f"zero_point has shape {zeros.shape}; it must be one number, or have the shape of "
            f"the scale, {expected}"
        )
    return Parameters(scales, zeros.copy(order="C"), axis, block_size)


def _check_scale(scale: Any) -> Array:
    given = as_array(scale, "scale")
    if given.dtype == bool or not np.can_cast(given.dtype, np.float64, "same_kind"):
        raise InvalidType(f"scale must hold real numbers, got dtype {given.dtype}")
    with np.errstate(over="ignore"):
        scales = given.astype(np.float32, order="C")
    require(np.isfinite(scales), given, "scale", "a finite float32")
    return scales


def check_codes(value: Any, format: Format, name: str) -> Array:
    """Integers within the format's range, in its dtype."""
    codes = as_array(value, name)
    if codes.dtype == format.dtype:
        return codes
    if codes.size:
        if codes.dtype == bool or not np.can_cast(codes.dtype, np.int64, "same_kind"):
            raise InvalidType(
                f"{name} must hold integers for format {format.name}, got dtype {codes.dtype}"
            )
        codes = codes if codes.dtype.kind in "iu" else codes.astype(np.int8)
        within = (codes >= format.lowest) & (codes <= format.highest)
        require(within, codes, name, f"from {format.lowest} to {format.highest} in {format.name}")
    return codes.astype(format.dtype)


def require(passed: Any, values: Array, name: str, expected: str) -> None:
    if not passed.all():
        first = int(np.argmin(passed))
        raise InvalidValue(f"{_describe(values, first, name)}; it must be {expected}")


def reject_non_finite(x: Array) -> NoReturn:
    """Name the first value of contiguous `x` that no scale can cover."""
    flat = x.reshape(-1)
    for start in range(0, flat.size, _SCAN_ELEMENTS):
        with np.errstate(all="ignore"):
            finite = np.isfinite(flat[start : start + _SCAN_ELEMENTS].astype(np.float32))
        if not finite.all():
            raise InvalidValue(
                f"{_describe(x, start + int(np.argmin(finite)), 'x')}, and a scale can only be "
                "found for finite values within float32's range; replace it, or pass scale="
            )
    raise InvalidValue("x changed while it was being quantized; do not write to it meanwhile")


def _describe(values: Array, flat_index: int, name: str) -> str:
    index = tuple(map(int, np.unravel_index(flat_index, values.shape)))
    where = f" at index {index[0] if len(index) == 1 else index}" if index else ""
    return f"{name} is {values[index]}{where}"
