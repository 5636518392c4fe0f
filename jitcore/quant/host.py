"""The steps of `quantize` and `dequantize` on NumPy arrays. `device` has the same public names."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jitcore.cpu import quantization
from jitcore.cuda.device import is_device_array
from jitcore.errors import InvalidType, InvalidValue
from jitcore.formats import FLOAT_TYPES, Array, Format
from jitcore.memory import default_pool
from jitcore.quant import checks
from jitcore.quant.checks import Parameters
from jitcore.support.arrays import as_array

_CACHE_LINE, _STRIP_COLUMNS, _STRIP_THRESHOLD = 64, 32, 1 << 15

check_parameters = checks.check_parameters
encode, decode = quantization.encode, quantization.decode
fit_and_encode = quantization.fit_and_encode
largest_magnitude = quantization.largest_magnitude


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


def plain_parameters(
    shape: tuple[int, ...], format: Format, scale: Any, zero_point: Any, axis: Any, block_size: Any
) -> Parameters | None:
    """A shortcut for one valid scalar scale and zero point. None if the full checks must run.

    Those take longer than quantizing a small tensor does.
    """
    if axis is not None or block_size is not None or type(scale) not in (float, np.float32):
        return None
    if not 2.0**-126 <= scale <= 2.0**127:
        return None
    zeros = None
    if zero_point is not None:
        is_integer = format.codec == "integer" and type(zero_point) in (int, format.dtype.type)
        if not is_integer or not format.lowest <= int(zero_point) <= format.highest:
            return None
        zeros = np.array(int(zero_point), format.dtype)
    return Parameters(np.array(scale, np.float32), zeros, None, None)


def adopt(parameters: Parameters, format: Format) -> Parameters:
    """Checked parameters, where the kernels can read them."""
    return parameters


def allocate(shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
    return default_pool().empty(shape, dtype)


def allocate_codes(count: int, format: Format) -> Array:
    return default_pool().empty(format.packed_bytes(count), np.uint8)


def as_output(out: Any, data: Array) -> Array:
    """`out`, if it can take the values of a tensor with these codes."""
    if not isinstance(out, np.ndarray):
        remedy = "; to fill a CUDA array, pass q.to_device()" if is_device_array(out) else ""
        raise InvalidType(f"out must be a NumPy array, got {type(out).__name__}{remedy}")
    if not out.flags.writeable:
        raise InvalidValue("out is read-only; pass a writable array")
    return out


def can_write(out: Array, inputs: list[Array]) -> bool:
    """Whether a kernel can fill `out` itself while it reads `inputs`."""
    return out.flags.c_contiguous and not any(np.may_share_memory(out, a) for a in inputs)


def assign(target: Array, source: Array) -> None:
    target[...] = source
