"""What every back end must compute, bit for bit, in plain and slow NumPy.

All float arithmetic is float32, one rounding per operation. The only reductions are maxima and
integer sums, so that no result depends on the order in which elements are visited.
"""

from math import prod

import numpy as np

from jitcore.formats import scaling
from jitcore.formats import search as constants
from jitcore.formats.table import Array, Format

_ZERO, _ONE, _INFINITY = np.float32(0), np.float32(1), np.float32(np.inf)


def group_index(
    shape: tuple[int, ...], axis: int | None, block_size: int | None
) -> tuple[Array, tuple[int, ...]]:
    """The flat index of each element's scale, and the shape of the scales."""
    if axis is None:
        return np.zeros(shape, np.intp), ()
    where = np.indices(shape)
    if block_size is None:
        return where[axis], (shape[axis],)
    where[axis] //= block_size
    scale_shape = (*shape[:axis], -(-shape[axis] // block_size), *shape[axis + 1 :])
    return np.arange(prod(scale_shape)).reshape(scale_shape)[tuple(where)], scale_shape


@np.errstate(all="ignore")
def encode(
    x: Array, scale: Array, zero: Array | None, format: Format, saturate: bool = True
) -> Array:
    """ONNX QuantizeLinear with a positive float32 scale and a zero point for each element."""
    x = x.astype(np.float32)
    value = np.asarray(x / scale)
    if format.codec == "float":
        # ONNX adds the zero point of 4-bit floats alone. It is 0, so all it does is turn -0 to 0.
        value = np.copysign(value, x)  # which processors disagree on for NaN
        value = value + _ZERO if zero is not None and format.bits == 4 else value
        return _encode_float(value, format, saturate)
    value = np.nan_to_num(value)
    if format.codec == "codebook":
        codes = np.searchsorted(format.thresholds, value, side="left")
    else:
        steps = np.rint(value) if zero is None else np.rint(value) + zero.astype(np.float32)
        codes = np.clip(steps, format.lowest, format.highest)
    return np.asarray(codes).astype(format.dtype)


def _encode_float(value: Array, format: Format, saturate: bool) -> Array:
    """The nearest code, ties to even. NaN keeps its sign; without a code it is the highest."""
    if format.nan_code is None:
        value, saturate = np.where(np.isnan(value), _INFINITY, value), True
    if saturate:
        value = np.where(np.abs(value) > format.highest, np.copysign(format.highest, value), value)
    return np.asarray(value, np.float32).astype(format.dtype)


@np.errstate(all="ignore")
def decode(codes: Array, scale: Array, zero: Array | None, format: Format | None = None) -> Array:
    """ONNX DequantizeLinear with a float32 scale and a zero point for each element.

    Only a code book needs its `format`. Which NaN a NaN code gives is left open.
    """
    if format is not None and format.codec == "codebook":
        value = np.array(format.codebook, np.float32)[codes.astype(np.intp)]
    else:
        value = codes.astype(np.float32)
    return np.asarray((value if zero is None else value - zero.astype(np.float32)) * scale)


@np.errstate(all="ignore")
def fit(low: np.float32, high: np.float32, format: Format, symmetric: bool) -> tuple[float, int]:
    """The minmax scale and zero point of a group whose values span low <= 0 <= high."""
    steps = np.float32(format.steps(symmetric))
    largest = max(high, -low)
    span = largest if symmetric else high - low
    scale = span / steps
    if span == 0:
        scale = _ONE
    elif span == _INFINITY:
        scale = high / steps - low / steps
    elif scale < np.finfo(np.float32).smallest_normal and scale * steps < span:
        scale = np.nextafter(scale, _INFINITY)  # so coarse that rounding down would clip
    if np.rint(largest / scale) * scale == _INFINITY:
        scale = np.nextafter(scale, _ZERO)
    if np.rint(largest / scale) * scale == _INFINITY:  # put the largest value on a lower code
        scale = np.nextafter(largest / (np.rint(largest / scale) - _ONE), _ZERO)
    if symmetric:
        return float(scale), format.middle
    return float(scale), min(int(np.rint(np.float32(format.lowest) - low / scale)), format.highest)


@np.errstate(under="ignore")
def search(
    x: Array,
    minmax: float,
    zero: int,
    format: Format,
    group_size: int,
    tensor_scale: np.float32 | None = None,
) -> float:
    """The `mse` scale of one group: the best of a greedy walk over multiples of `minmax`.

    `minmax` and the result are scales as they are stored, so without the tensor scale.
    """
    base = scaling.widen(np.array(minmax, np.float32), tensor_scale)
    if not constants.SMALLEST_SCALE <= base <= constants.LARGEST_SCALE:
        return minmax
    zero_point = np.array(zero) if format.codec == "integer" else None
    unit = np.float32(constants.resolution(format)) / base

    def trial(ratio: float) -> Array:
        return scaling.store(np.array(np.float32(minmax) * np.float32(ratio)), format)

    def squared_error(ratio: float) -> int:
        scale = scaling.widen(trial(ratio), tensor_scale)
        restored = decode(encode(x, scale, zero_point, format), scale, zero_point, format)
        error = (x - restored) * unit
        return int((error * error).astype(np.int64).sum())

    ratio, best = 1.0, squared_error(1.0)
    best -= constants.MARGIN_PER_ELEMENT * group_size + (best >> constants.MARGIN_SHIFT)
    for offset in constants.offsets(format):
        if (total := squared_error(ratio + offset)) < best:
            ratio, best = ratio + offset, total
    return float(trial(ratio))


def find_tensor_scale(x: Array, format: Format) -> np.float32 | None:
    """The scale over all blocks of finite `x`, if the format has one."""
    largest = np.abs(x.astype(np.float32)).max(initial=0)
    return scaling.fit_tensor_scale(largest, format) if format.has_tensor_scale else None


def find_parameters(
    x: Array, format: Format, axis: int | None, block_size: int | None, symmetric: bool, method: str
) -> tuple[Array, Array]:
    """The scales, as they are stored, and the zero points of finite `x`.

    Only integer formats can be affine. The zero points of the others are 0, and are not used.
    """
    x = x.astype(np.float32)
    index, scale_shape = group_index(x.shape, axis, block_size)
    scales, zeros = np.empty(scale_shape, np.float32), np.empty(scale_shape, np.int32)
    group_size = int(np.count_nonzero(index == 0))
    tensor_scale = find_tensor_scale(x, format)
    for group in range(scales.size):
        values = x[index == group]
        largest = np.array(np.abs(values).max(initial=0))
        if tensor_scale is not None:
            scale, zero = float(scaling.fit_e4m3(largest, tensor_scale, format)), 0
        elif format.scaling == "e8m0":
            scale, zero = float(scaling.fit_e8m0(largest, format)), 0
        else:
            scale, zero = fit(values.min(initial=0), values.max(initial=0), format, symmetric)
        if method == "mse":
            scale = search(values, scale, zero, format, group_size, tensor_scale)
        scales.flat[group], zeros.flat[group] = scale, zero
    return scales.astype(format.scale_dtype), zeros.astype(format.dtype)
