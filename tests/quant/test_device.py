"""The public functions with CUDA arrays. The property tests hold their bits to the reference."""

import pickle
from unittest import mock

import numpy as np
import pytest

import jitcore
from jitcore.errors import InvalidType, InvalidValue
from jitcore.formats import FORMATS
from jitcore.quant import QuantizedTensor, dequantize, device, quantize
from tests.cuda.fixtures import simulation
from tests.cuda.simulated.machine import SCHEDULES
from tests.quant.cases import assert_same_bits, assert_same_tensor

X = np.random.default_rng(0).standard_normal((5, 7)).astype(np.float32)


class Foreign:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def blocks_of(format):
    """A grouping, and whether to be symmetric: only where there is no choice."""
    row = FORMATS[format]
    return {"axis": 0, "block_size": row.block_size or 2}, row.codec != "integer"


def as_on_device(array):
    """Narrow integers take a byte, and narrow floats are their bits."""
    if "int" not in array.dtype.name:
        return array.view(np.uint8) if array.itemsize == 1 else array
    return array.astype(f"{array.dtype.name[0]}{array.itemsize}")


@pytest.mark.parametrize("format", FORMATS)
def test_a_tensor_stays_on_the_device_in_types_that_cupy_has(gpu, format):
    grouping, symmetric = blocks_of(format)
    q = quantize(gpu.asarray(X), format, **grouping, symmetric=symmetric)
    host = q.to_host()
    assert_same_bits(q.codes().get(), as_on_device(host.codes()))
    assert_same_bits(q.scale.get(), as_on_device(host.scale))
    assert symmetric or q.zero_point.get().tolist() == host.zero_point.astype(int).tolist()
    assert symmetric or q.zero_point.dtype == q.codes().dtype
    assert repr(q) == repr(host)
    assert host.to_host() is host


@pytest.mark.parametrize("format", FORMATS)
def test_from_codes_pickling_and_files_keep_the_tensor(gpu, format, tmp_path):
    grouping, symmetric = blocks_of(format)
    q = quantize(gpu.asarray(X), format, **grouping, symmetric=symmetric)
    given = {"zero_point": q.zero_point, "tensor_scale": q.tensor_scale}
    rebuilt = QuantizedTensor.from_codes(q.codes(), q.scale, **given, **grouping, format=format)
    jitcore.save(tmp_path / "q.safetensors", {"q": q.to_host()})
    loaded = jitcore.load(tmp_path / "q.safetensors")["q"].to_device()
    for copy in (rebuilt, pickle.loads(pickle.dumps(q)), loaded):
        assert isinstance(copy.data, gpu.ndarray) and isinstance(copy.scale, gpu.ndarray)
        assert symmetric or isinstance(copy.zero_point, gpu.ndarray)
        assert_same_tensor(copy.to_host(), q.to_host())


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape", [(0, 5), (5, 0)], ids=str)
def test_an_empty_array(gpu, format, shape):
    x = np.empty(shape, np.float32)
    q = quantize(gpu.asarray(x), format, axis=0)
    assert_same_tensor(q.to_host(), quantize(x, format, axis=0))
    assert q.codes().shape == dequantize(q).shape == shape


@pytest.mark.parametrize(("format", "nan"), [("mxfp8", 0xFF), ("nvfp4", 0x7F), ("nvfp4", 0xFF)])
def test_a_scale_byte_that_is_nan_is_refused(gpu, format, nan):
    q, scale = quantize(gpu.asarray(X), format), gpu.asarray(np.uint8([[9], [9], [nan], [9], [9]]))
    with pytest.raises(InvalidValue, match=r"scale is nan at index \(2, 0\)"):
        QuantizedTensor(q.data, scale, None, format, q.shape, tensor_scale=q.tensor_scale)


def test_the_constructor_takes_unaligned_data_and_negative_scales(gpu):
    data, scale = gpu.asarray(np.arange(33, dtype=np.uint8))[1:], gpu.asarray(np.float32([-2, 0]))
    q = QuantizedTensor(data, scale, 1, "int8", (2, 16), 0)
    assert dequantize(q).get().tolist() == [[*range(0, -32, -2)], [0] * 16]
    with pytest.raises(InvalidValue, match="pack into uint8 of shape"):
        QuantizedTensor(data, 1, None, "int8", (33,))


def test_dlpack_arrays_go_in_and_take_the_result(gpu):
    q, out = quantize(Foreign(gpu.asarray(X))), gpu.asarray(np.zeros_like(X))
    foreign = Foreign(out)
    assert dequantize(q, out=foreign) is foreign
    assert_same_bits(out.get(), dequantize(quantize(X)))


@pytest.mark.parametrize("format", ["int2", "int4", "int16", "uint16", "mxfp8", "nf4"])
def test_parameters_on_the_device_are_copied_there_and_not_through_the_host(gpu, format):
    x, (grouping, symmetric) = gpu.asarray(X), blocks_of(format)
    found = quantize(x, format, **grouping, symmetric=symmetric)
    expected = found.to_host()
    with mock.patch.object(device, "to_host", side_effect=AssertionError):
        q = quantize(x, format, **grouping, scale=found.scale, zero_point=found.zero_point)
    found.scale.fill(0)
    assert_same_tensor(q.to_host(), expected)


@pytest.mark.parametrize(
    ("scale", "zero_point", "options", "message"),
    [
        ([1, 1, 0, 1, 1], None, {}, "0.0 at index 2; it must be positive"),
        ([1, np.inf, 1, 1, 1], None, {}, "inf at index 1"),
        ([1, 1, 1, 1, np.nan], None, {}, "nan at index 4"),
        ([1] * 4, None, {}, r"needs \(5,\)"),
        ([1] * 5, [0, 8, 0, 0, 0], {}, "8 at index 1; it must be from -8 to 7"),
        ([1] * 5, [0, 0, -9, 0, 0], {}, "-9 at index 2"),
        ([1] * 5, [0] * 4, {}, r"zero_point has shape \(4,\)"),
        ([1] * 5, [1] * 5, {"symmetric": True}, "0 for symmetric int4"),
        ([1] * 5, None, {"method": "mse"}, "scale was given"),
    ],
)
def test_unfit_parameters_on_the_device(gpu, scale, zero_point, options, message):
    zeros = zero_point and gpu.asarray(np.int8(zero_point))
    given = {"scale": gpu.asarray(np.float32(scale)), "zero_point": zeros}
    with pytest.raises(InvalidValue, match=message):
        quantize(gpu.asarray(X), "int4", axis=0, **given, **options)


@pytest.mark.parametrize("grouping", [{}, {"axis": 0}, {"axis": 1}, {"axis": 1, "block_size": 8}])
@pytest.mark.parametrize(
    ("format", "method"), [("int8", "minmax"), ("uint4", "mse"), ("float8_e5m2", "mse")]
)
@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -1e39])
def test_a_value_that_is_not_finite_is_named_by_its_index(gpu, grouping, format, method, value):
    x = np.ones((300, 72))
    x[298, 34] = x[299, 0] = value
    with pytest.raises(InvalidValue, match=r"at index \(298, 34\)"):
        quantize(gpu.asarray(x), format, method=method, **grouping)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "nf4"])
@pytest.mark.parametrize("method", ["minmax", "mse"])
@pytest.mark.parametrize("value", [-np.nan, np.inf])
def test_block_formats_name_it_too(gpu, format, method, value):
    x = np.ones((9, 72), np.float16)
    x[7, 70] = value
    with pytest.raises(InvalidValue, match=r"at index \(7, 70\)"):
        quantize(gpu.asarray(x), format, method=method)


def test_out_may_be_strided_unaligned_or_over_the_codes(gpu):
    q, expected = quantize(gpu.asarray(X), "uint4"), dequantize(quantize(X, "uint4"))
    for out in (gpu.empty((7, 5), np.float32).T, gpu.empty(36, np.float32)[1:].reshape(5, 7)):
        assert dequantize(q, out=out) is out
        assert_same_bits(out.get(), expected)
    out = gpu.asarray(np.random.default_rng(0).random(2**15, np.float32))
    q = QuantizedTensor(out.view(np.uint8)[: 2**15], 1.0, None, "int8", out.shape)
    expected = dequantize(q.to_host())
    assert_same_bits(dequantize(q, out=out).get(), expected)


def test_unfit_arrays(gpu):
    q = quantize(gpu.asarray(X))
    with pytest.raises(InvalidType, match="got dtype int32"):
        quantize(gpu.asarray(np.int32([1])))
    with pytest.raises(InvalidType, match=r"must be a CUDA array, got ndarray.*q\.to_host"):
        dequantize(q, out=np.empty_like(X))
    with pytest.raises(InvalidType, match=r"must be a NumPy array.*q\.to_device"):
        dequantize(q.to_host(), out=gpu.asarray(X))
    with pytest.raises(InvalidValue, match=r"out has shape \(7, 5\)"):
        dequantize(q, out=gpu.asarray(X).T)
    with pytest.raises(InvalidType, match="dtype must be one of"):
        dequantize(q, np.int8)


@pytest.mark.cuda_host
def test_work_runs_on_the_device_of_the_input(simulated):
    with simulated.cuda.Device(1):
        x = simulated.asarray(X).T
    q = quantize(x, "uint4", axis=0)
    given = quantize(x, "uint4", axis=0, scale=simulated.asarray(q.scale.get()), zero_point=3)
    arrays = q.data, q.scale, q.codes(), dequantize(q), given.data, given.scale, given.zero_point
    assert {array.device.id for array in arrays} == {1}
    assert simulated.cuda.Device().id == q.to_device().data.device.id == 0
    assert_same_tensor(q.to_host(), quantize(X.T, "uint4", axis=0))
    with pytest.raises(InvalidValue, match="out is on GPU 0, but q is on GPU 1"):
        dequantize(q, out=simulated.empty(q.shape, np.float32))


@pytest.mark.cuda_host
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_work_runs_on_the_current_stream(schedule):
    x = np.random.default_rng(0).standard_normal((4, 5, 9), np.float32)
    options = {"format": "uint4", "axis": 1, "method": "mse"}
    with simulation(schedule) as cupy, cupy.cuda.Stream(non_blocking=True):
        restored = dequantize(quantize(cupy.asarray(x).copy(), **options)).get()
    assert_same_bits(restored, dequantize(quantize(x, **options)))
