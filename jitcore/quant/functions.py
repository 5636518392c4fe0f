"""`quantize` and `dequantize`."""

from contextlib import suppress
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jitcore.cpu import measuring, quantization
from jitcore.cpu.quantization import TensorArrays
from jitcore.cuda.device import DeviceArray, is_device_array, on_device_of
from jitcore.errors import InvalidType, InvalidValue
from jitcore.formats import FLOAT_TYPES, Array, Format, Layout, layout_of
from jitcore.formats.scaling import fit_tensor_scale
from jitcore.memory import default_pool
from jitcore.memory.device import device_empty
from jitcore.quant import checks, device
from jitcore.quant.checks import Parameters
from jitcore.quant.inputs import as_floats
from jitcore.quant.tensor import QuantizedTensor

Method: TypeAlias = Literal["minmax", "mse"]


def allocate(shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
    """Uninitialized memory for a result. Every output on the host comes from here."""
    return default_pool().empty(shape, dtype)


def quantize(
    x: ArrayLike,
    format: DTypeLike = "int8",
    *,
    axis: int | None = None,
    block_size: int | None = None,
    symmetric: bool | None = None,
    method: Method | str = "minmax",
    scale: ArrayLike | None = None,
    zero_point: ArrayLike | None = None,
    saturate: bool = True,
) -> QuantizedTensor:
    """Quantize a float array, with ONNX QuantizeLinear's rounding and saturation.

    Args:
        x: float16, bfloat16, float32 or float64 values: an array, or anything with DLPack.
            A CUDA array is quantized on its device, to the same bits, and the result stays there.
        format: The name or dtype of an integer of 2, 4, 8 or 16 bits, such as "int4" or "uint8";
            of "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz" or
            "float4_e2m1fn"; or a block format: "mxfp8", "mxfp4", "nvfp4" or "nf4".
        axis: Use one scale for each index of this axis. By default one scale covers all of `x`,
            and the blocks of a block format run along the last axis.
        block_size: Use one scale for each block of this many elements along `axis`.
        symmetric: Whether zero is the middle code. By default it is, but for unsigned integers.
            Only integers can be affine.
        method: "minmax" keeps every error within the format's bound: for integers, half a step.
            "mse" may clip, for a squared error that is never larger.
        scale: Positive scales to use instead of finding them, shaped as in ONNX.
        zero_point: The zero points that go with `scale`; by default 0, as floats require.
        saturate: If False, what a given scale puts beyond the range of a float8 becomes infinity,
            or NaN where it has none. float4_e2m1fn has neither, and saturates as in ONNX.

    Raises:
        ValueError: An argument is unfit, or scales are to be found and `x` is not finite.
        TypeError: An argument has the wrong type or dtype.
    """
    on_device = is_device_array(x)
    values = device.as_floats(x, "x") if on_device else as_floats(x, "x")
    row = checks.check_format(format)
    if not isinstance(method, str) or method not in ("minmax", "mse"):
        raise InvalidValue(f"unknown method {method!r}; choose 'minmax' or 'mse'")
    symmetric = _check_symmetric(symmetric, row)
    saturate = _check_saturate(saturate, row)
    axis, block_size = checks.default_blocks(values.shape, row, axis, block_size)
    if scale is not None:
        if row.has_tensor_scale:
            raise InvalidValue(
                f"{row.name} finds its two levels of scales together; drop scale=, or quantize to "
                f"{row.dtype.name} with their product as scale and block_size={row.block_size}"
            )
        with_given = _with_given_on_device if on_device else _with_given
        return with_given(
            values, row, (scale, zero_point, axis, block_size), symmetric, method, saturate
        )
    if zero_point is not None:
        raise InvalidValue("zero_point was given without scale; pass both, or neither to find them")
    axis, block_size = checks.check_grouping(values.shape, axis, block_size)
    is_symmetric = row.signed if symmetric is None else symmetric
    with_found = _with_found_on_device if on_device else _with_found
    return with_found(values, row, axis, block_size, is_symmetric, search=method == "mse")


def _check_symmetric(value: Any, format: Format) -> bool | None:
    if value is None:
        return None
    symmetric = checks.check_flag(value, "symmetric", "True, False or None")
    if not symmetric and format.codec != "integer":
        raise InvalidValue(
            f"symmetric=False needs a zero point, and {format.name} has none; drop it, or use an "
            "integer format"
        )
    return symmetric


def _check_saturate(value: Any, format: Format) -> bool:
    if type(value) is int and value in (0, 1):  # as ONNX's attribute is
        value = bool(value)
    if checks.check_flag(value, "saturate"):
        return True
    if format.codec != "float" or format.block_size is not None:
        raise InvalidValue(
            f"{format.name} always saturates; drop saturate=False, which is for float8 formats"
        )
    return format.nan_code is None


def _check_given(given: Parameters, format: Format, symmetric: bool | None, method: str) -> None:
    if format.scaling == "float32":  # every e8m0 is positive
        checks.require(given.scale > 0, given.scale, "scale", "positive")
    if method != "minmax":
        raise InvalidValue(f"method={method!r} finds the scale, but scale was given; drop one")
    if symmetric:
        zeros = np.array(0) if given.zero_point is None else given.zero_point.astype(np.int32)
        expected = f"{format.middle} for symmetric {format.name}, or drop symmetric=True"
        checks.require(zeros == format.middle, zeros, "zero_point", expected)


def _for_encoding(parameters: Parameters, format: Format, zero_point: Any) -> Parameters:
    """ONNX adds the zero point of a float4, if there is one. That turns -0 into 0."""
    if zero_point is None or format.codec != "float" or format.bits != 4:
        return parameters
    return parameters._replace(zero_point=np.zeros(parameters.scale.shape, format.dtype))


def _with_given(
    values: Array,
    format: Format,
    given: tuple[Any, Any, Any, Any],
    symmetric: bool | None,
    method: str,
    saturate: bool,
) -> QuantizedTensor:
    plain = method == "minmax" and not symmetric
    parameters = checks.plain_parameters(format, *given) if plain else None
    if parameters is None:
        parameters = checks.check_parameters(values.shape, format, *given)
        _check_given(parameters, format, symmetric, method)
    data = allocate(format.packed_bytes(values.size), np.uint8)
    if values.size:
        zero_point = _for_encoding(parameters, format, given[1]).zero_point
        layout = layout_of(values.shape, parameters.axis, parameters.block_size)
        arrays = TensorArrays(values, data, parameters.scale, zero_point)
        quantization.encode(arrays, format, layout, saturate)
    return QuantizedTensor._trusted(data, format, values.shape, parameters)


def _with_found(
    values: Array,
    format: Format,
    axis: int | None,
    block_size: int | None,
    symmetric: bool,
    search: bool,
) -> QuantizedTensor:
    layout = layout_of(values.shape, axis, block_size)
    data = allocate(format.packed_bytes(values.size), np.uint8)
    scale = allocate(layout.scale_shape, format.scale_dtype)
    zero_point = None if symmetric and format.signed else allocate(scale.shape, format.dtype)
    tensor_scale = _find_tensor_scale(values, format) if format.has_tensor_scale else None
    if values.size:
        arrays = TensorArrays(values, data, scale, zero_point, tensor_scale)
        if not quantization.fit_and_encode(arrays, format, layout, symmetric, search):
            checks.reject_non_finite(values)
    else:  # as for groups of zeros
        scale.fill(1)
        if zero_point is not None:
            zero_point.fill(format.middle if symmetric else format.lowest)
    parameters = Parameters(scale, zero_point, axis, block_size, tensor_scale)
    return QuantizedTensor._trusted(data, format, values.shape, parameters)


def _find_tensor_scale(values: Array, format: Format) -> np.float32:
    largest = quantization.largest_magnitude(values) if values.size else 0.0
    if not np.isfinite(largest):
        checks.reject_non_finite(values)
    return fit_tensor_scale(largest, format)


def _with_given_on_device(
    values: DeviceArray,
    format: Format,
    given: tuple[Any, Any, Any, Any],
    symmetric: bool | None,
    method: str,
    saturate: bool,
) -> QuantizedTensor:
    zero_point, integer = given[1], format.codec == "integer"
    with on_device_of(values):
        plain = method == "minmax" and not symmetric and (integer or zero_point is None)
        parameters = device.adopt_parameters(values.shape, format, *given) if plain else None
        if parameters is None:
            checked = device.check_on_host(values.shape, format, *given)
            _check_given(checked, format, symmetric, method)
            parameters = device.parameters_to_device(
                _for_encoding(checked, format, zero_point), format
            )
        data = device.encode(values, format, parameters, saturate)
    kept = parameters if integer else parameters._replace(zero_point=None)
    return QuantizedTensor._trusted(data, format, values.shape, kept)


def _with_found_on_device(
    values: DeviceArray,
    format: Format,
    axis: int | None,
    block_size: int | None,
    symmetric: bool,
    search: bool,
) -> QuantizedTensor:
    options = format, axis, block_size, symmetric, search
    with on_device_of(values):
        if not values.size:
            return _with_found(np.empty(values.shape, np.float32), *options).to_device()
        data, parameters = device.fit_and_encode(values, *options)
    return QuantizedTensor._trusted(data, format, values.shape, parameters)


def dequantize(
    q: QuantizedTensor, dtype: DTypeLike | None = None, out: Array | None = None
) -> Array:
    """The values of `q`: `(code - zero_point) * scale` in float32, then rounded to `dtype`.

    An nf4 code stands for its entry in the code book. The scale of nvfp4 is `scale * tensor_scale`.

    Args:
        q: What `quantize` or `QuantizedTensor.from_codes` returned.
        dtype: float16, bfloat16, float32 or float64. By default that of `out`, or else float32.
        out: A writable array of `q`'s shape to fill and return.

    A tensor on a GPU gives a CuPy array, and takes any CUDA array on that GPU as `out`.
    """
    if not isinstance(q, QuantizedTensor):
        raise InvalidType(
            f"q must be a QuantizedTensor, got {type(q).__name__}; wrap bare codes with "
            "QuantizedTensor.from_codes"
        )
    if q._on_device:
        return _dequantize_on_device(q, dtype, out)  # type: ignore[no-any-return]
    if out is None:
        result = allocate(q.shape, np.float32 if dtype is None else _check_dtype(dtype, "dtype"))
    else:
        _check_host_out(out, q.shape, dtype)
        inputs = (part for part in (q.data, q.scale, q.zero_point) if part is not None)
        direct = out.flags.c_contiguous and not any(np.may_share_memory(out, a) for a in inputs)
        result = out if direct else allocate(q.shape, out.dtype)
    if result.size:
        quantization.decode(*_kernel_arguments(result, q))
    if out is None or out is result:
        return result
    out[...] = result
    return out


def rounding_sums(values: Array, q: QuantizedTensor) -> tuple[float, float]:
    """The sums of squares of `values`, and of their differences from the host tensor `q`.

    It is as if `q` were dequantized to their type, but takes one pass and no memory.
    """
    assert values.shape == q.shape
    return measuring.decoded_sums(*_kernel_arguments(np.ascontiguousarray(values), q))


def _kernel_arguments(values: Array, q: QuantizedTensor) -> tuple[TensorArrays, Format, Layout]:
    layout = layout_of(q.shape, q.axis, q.block_size)
    checks.check_unresized(q.data, q._format, layout, q._parameters)
    return TensorArrays(values, q.data, q.scale, q.zero_point, q.tensor_scale), q._format, layout


def _dequantize_on_device(q: QuantizedTensor, dtype: DTypeLike | None, out: Any) -> DeviceArray:
    with on_device_of(q.data):
        if out is None:
            kind = np.float32 if dtype is None else _check_dtype(dtype, "dtype")
            out = target = device_empty(q.shape, kind)
        else:
            target = device.as_output(out, q.data)
            _check_out(target, q.shape, dtype)
        device.decode(q.data, q._format, q._parameters, target)
    return out


def _check_dtype(dtype: Any, name: str) -> np.dtype[Any]:
    with suppress(TypeError, ValueError):
        resolved: np.dtype[Any] = np.dtype(dtype)
        if resolved in FLOAT_TYPES:
            return resolved
    raise InvalidType(f"{name} must be one of {', '.join(FLOAT_TYPES.values())}, got {dtype!r}")


def _check_host_out(out: Any, shape: tuple[int, ...], dtype: DTypeLike | None) -> None:
    if not isinstance(out, np.ndarray):
        remedy = "; to fill a CUDA array, pass q.to_device()" if is_device_array(out) else ""
        raise InvalidType(f"out must be a NumPy array, got {type(out).__name__}{remedy}")
    _check_out(out, shape, dtype)
    if not out.flags.writeable:
        raise InvalidValue("out is read-only; pass a writable array")


def _check_out(out: Any, shape: tuple[int, ...], dtype: DTypeLike | None) -> None:
    _check_dtype(out.dtype, "the dtype of out")
    if dtype is not None and (wanted := _check_dtype(dtype, "dtype")) != out.dtype:
        raise InvalidType(f"out has dtype {out.dtype}, but dtype is {wanted}; drop dtype=")
    if out.shape != shape:
        raise InvalidValue(f"out has shape {out.shape}; it must have the tensor's shape, {shape}")
