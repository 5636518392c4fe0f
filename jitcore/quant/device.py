"""What `quantize`, `dequantize` and `QuantizedTensor` do with CUDA arrays.

Arguments are judged by the host's checks, so that errors read the same on both.
"""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jitcore.cuda import quantization
from jitcore.cuda.device import DeviceArray, as_device_array, cupy, is_device_array, on_device_of
from jitcore.cuda.launcher import WIDEST
from jitcore.cuda.memory import download
from jitcore.errors import InvalidType, InvalidValue
from jitcore.formats import FLOAT_TYPES, Format, layout_of
from jitcore.memory.device import device_copy, device_empty
from jitcore.quant import checks
from jitcore.quant.checks import Parameters


def code_type(format: Format) -> np.dtype[Any]:
    """CuPy lacks the narrow types: such an integer takes a byte there, and a float is its bits."""
    if format.codec != "integer":
        return np.dtype(np.uint8)
    return format.dtype if format.bits >= 8 else np.dtype(np.int8 if format.signed else np.uint8)


def scale_type(format: Format) -> np.dtype[Any]:
    """Scales that are stored in a byte are their bits too."""
    return np.dtype(np.float32 if format.scaling == "float32" else np.uint8)


def to_host(value: Any, name: str) -> Any:
    """A copy of a device array on the host. Anything else is returned as it is."""
    return download(as_device_array(value, name)) if is_device_array(value) else value


def parameters_to_device(parameters: Parameters, format: Format) -> Parameters:
    """Copies of host parameters on the current device."""
    zeros = parameters.zero_point
    zero_point = None if zeros is None else device_copy(zeros.astype(code_type(format)))
    scale = device_copy(parameters.scale.view(scale_type(format)))
    return parameters._replace(scale=scale, zero_point=zero_point)


def parameters_to_host(parameters: Parameters, format: Format) -> Parameters:
    """Copies of device parameters on the host, in the format's own types."""
    zeros = parameters.zero_point
    zero_point = None if zeros is None else download(zeros).astype(format.dtype)
    scale = download(parameters.scale).view(format.scale_dtype)
    return parameters._replace(scale=scale, zero_point=zero_point)


def as_floats(value: Any, name: str) -> DeviceArray:
    """`value` as an array of a supported float type that the kernels can read."""
    array = as_device_array(value, name)
    if array.dtype not in FLOAT_TYPES:
        raise InvalidType(
            f"{name} must be an array of {', '.join(FLOAT_TYPES.values())}, got dtype "
            f"{array.dtype}; convert it to float32"
        )
    return dense(array)


def dense(array: DeviceArray) -> DeviceArray:
    """`array`, or a copy if it is not contiguous and aligned for wide loads."""
    if _is_dense(array):
        return array
    with on_device_of(array):
        return _copy(array)


def check_on_host(
    shape: tuple[int, ...], format: Format, scale: Any, zero_point: Any, axis: Any, block_size: Any
) -> Parameters:
    """`checks.check_parameters`, for parameters that may be on a device."""
    given = to_host(scale, "scale"), to_host(zero_point, "zero_point")
    return checks.check_parameters(shape, format, *given, axis, block_size)


def adopt_parameters(
    shape: tuple[int, ...], format: Format, scale: Any, zero_point: Any, axis: Any, block_size: Any
) -> Parameters | None:
    """Copies of parameters that are here already, in their final form, with positive scales.

    Block scales are too many to send to the host and back. Any others get None, and go that way.
    """
    if not is_device_array(scale):
        return None
    scale_shape = as_device_array(scale, "scale").shape
    axis, block_size = checks.check_given_grouping(shape, scale_shape, axis, block_size)
    expected, here = layout_of(shape, axis, block_size).scale_shape, cupy().cuda.Device().id

    def adopted(value: Any, name: str, dtype: DTypeLike) -> DeviceArray | None:
        if not is_device_array(value):
            return None
        array = as_device_array(value, name)
        fits = (array.shape, array.dtype, array.device.id) == (expected, dtype, here)
        return _copy(array) if fits else None

    scales = adopted(scale, "scale", scale_type(format))
    zeros = adopted(zero_point, "zero_point", code_type(format))
    if scales is None or (zeros is None and zero_point is not None):
        return None
    usable = quantization.are_usable(scales, zeros, format, device_empty)
    return Parameters(scales, zeros, axis, block_size) if usable else None


def encode(
    values: DeviceArray, format: Format, parameters: Parameters, saturate: bool
) -> DeviceArray:
    """The packed codes for parameters on the current device."""
    data = _allocate_codes(values.size, format)
    if values.size:
        layout = layout_of(values.shape, parameters.axis, parameters.block_size)
        quantization.encode(_buffers(values, data, parameters), format, layout, saturate)
    return data


def fit_and_encode(
    values: DeviceArray,
    format: Format,
    axis: int | None,
    block_size: int | None,
    symmetric: bool,
    search: bool,
) -> tuple[DeviceArray, Parameters]:
    """The packed codes of an array with elements, and the parameters found for them."""
    layout = layout_of(values.shape, axis, block_size)
    tensor_scale = None
    if format.has_tensor_scale:
        tensor_scale = quantization.find_tensor_scale(values, format, device_empty)
        if tensor_scale is None:
            checks.reject_non_finite(values.get())
    data = _allocate_codes(values.size, format)
    scale = device_empty(layout.scale_shape, scale_type(format))
    zeros = None if symmetric and format.signed else device_empty(scale.shape, code_type(format))
    parameters = Parameters(scale, zeros, axis, block_size, tensor_scale)
    buffers = _buffers(values, data, parameters)
    if not quantization.fit_and_encode(buffers, format, layout, symmetric, search, device_empty):
        checks.reject_non_finite(values.get())
    return data, parameters


def as_output(out: Any, data: DeviceArray) -> DeviceArray:
    """`out` as a CuPy array, if it is on the device of `data`."""
    if not is_device_array(out):
        raise InvalidType(
            f"q is on GPU {data.device.id}, so out must be a CUDA array, got "
            f"{type(out).__name__}; to fill host memory, pass q.to_host()"
        )
    array = as_device_array(out, "out")
    if array.device.id != data.device.id:
        raise InvalidValue(
            f"out is on GPU {array.device.id}, but q is on GPU {data.device.id}; move one of them"
        )
    return array


def decode(data: DeviceArray, format: Format, parameters: Parameters, out: DeviceArray) -> None:
    """Fill `out`, which may have any strides and may overlap the inputs."""
    if not out.size:
        return
    inputs = (part for part in (data, parameters.scale, parameters.zero_point) if part is not None)
    direct = _is_dense(out) and not any(_overlap(out, part) for part in inputs)
    result = out if direct else device_empty(out.shape, out.dtype)
    layout = layout_of(out.shape, parameters.axis, parameters.block_size)
    quantization.decode(_buffers(result, data, parameters), format, layout)
    if not direct:
        _assign(out, result)


def unpack(data: DeviceArray, format: Format, shape: tuple[int, ...]) -> DeviceArray:
    """The codes in `data`: a view of it where they fill whole bytes."""
    if format.codes_per_byte == 1:
        return data.view(code_type(format)).reshape(shape)
    with on_device_of(data):
        codes = device_empty(shape, code_type(format))
        quantization.unpack(data, codes, format)
        return codes


def _buffers(
    values: DeviceArray, data: DeviceArray, given: Parameters
) -> quantization.DeviceBuffers:
    return quantization.DeviceBuffers(
        values, data, given.scale, given.zero_point, given.tensor_scale
    )


def _allocate_codes(count: int, format: Format) -> DeviceArray:
    size = format.packed_bytes(count)
    return device_empty(size + -size % quantization.CODE_PADDING, np.uint8)[:size]


def _is_dense(array: DeviceArray) -> bool:
    return bool(array.flags.c_contiguous and array.data.ptr % WIDEST == 0)


def _overlap(a: DeviceArray, b: DeviceArray) -> bool:
    """For contiguous arrays."""
    return bool(a.data.ptr < b.data.ptr + b.nbytes and b.data.ptr < a.data.ptr + a.nbytes)


def _copy(array: DeviceArray) -> DeviceArray:
    copy = device_empty(array.shape, array.dtype)
    _assign(copy, array)
    return copy


def _assign(target: DeviceArray, source: DeviceArray) -> None:
    """Copy as integers: CuPy's own kernels flush subnormals, and need more headers for bfloat16."""
    integers = f"u{source.itemsize}" if source.dtype in FLOAT_TYPES else source.dtype
    cupy().copyto(target.view(integers), source.view(integers))
