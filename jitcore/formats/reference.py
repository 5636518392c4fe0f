"""What every back end must compute, bit for bit, in plain and slow NumPy.

All float arithmetic is float32, one rounding per operation. The only reductions are maxima and
integer sums, so that no result depends on the order in which elements are visited.
"""

from math import prod

import numpy as np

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
def encode(x: Array, scale: Array, zero: Array, format: Format) -> Array:
    """ONNX QuantizeLinear with a scale and a zero point for each element; NaN counts as zero."""
    steps = np.rint(np.nan_to_num(x.astype(np.float32) / scale))
    codes = np.clip(steps + zero.astype(np.float32), format.lowest, format.highest)
    return np.asarray(codes).astype(format.dtype)


@np.errstate(all="ignore")
def decode(codes: Array, scale: Array, zero: Array) -> Array:
    """ONNX DequantizeLinear with a scale and a zero point for each element."""
    return np.asarray((codes.astype(np.float32) - zero.astype(np.float32)) * scale)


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


def search(x: Array, minmax: float, zero: int, format: Format, group_size: int) -> float:
    """The `mse` scale of one group: the best of a greedy walk over multiples of `minmax`."""
    if not constants.SMALLEST_SCALE <= minmax <= constants.LARGEST_SCALE:
        return minmax
    base, zero_point = np.float32(minmax), np.array(zero)

    def squared_error(ratio: float) -> int:
        scale = np.array(base * np.float32(ratio))
        restored = decode(encode(x, scale, zero_point, format), scale, zero_point)
        error = (x - restored) * (np.float32(constants.RESOLUTION) / base)
        return int((error * error).astype(np.int64).sum())

    ratio, best = 1.0, squared_error(1.0)
    best -= constants.MARGIN_PER_ELEMENT * group_size + (best >> constants.MARGIN_SHIFT)
    for offset in constants.OFFSETS:
        if (total := squared_error(ratio + offset)) < best:
            ratio, best = ratio + offset, total
    return float(base * np.float32(ratio))


def find_parameters(
    x: Array, format: Format, axis: int | None, block_size: int | None, symmetric: bool, method: str
) -> tuple[Array, Array]:
    """The scales and zero points of finite `x`."""
    x = x.astype(np.float32)
    index, scale_shape = group_index(x.shape, axis, block_size)
    scales, zeros = np.empty(scale_shape, np.float32), np.empty(scale_shape, np.int32)
    group_size = int(np.count_nonzero(index == 0))
    for group in range(scales.size):
        values = x[index == group]
        scale, zero = fit(values.min(initial=0), values.max(initial=0), format, symmetric)
        if method == "mse":
            scale = search(values, scale, zero, format, group_size)
        scales.flat[group], zeros.flat[group] = scale, zero
    return scales, zeros.astype(format.dtype)
