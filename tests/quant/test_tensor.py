import pickle

import ml_dtypes
import numpy as np
import pytest

from jitcore.errors import InvalidType, InvalidValue
from jitcore.formats import FORMATS
from jitcore.quant import QuantizedTensor, dequantize, quantize
from tests.quant.cases import assert_same_tensor

Q = {"format": "uint4", "axis": 0, "block_size": 2}
X = np.random.default_rng(0).standard_normal((3, 5)).astype(np.float32)
MX = {"codes": np.ones(33), "scale": np.ones(2), "format": "mxfp4"}
NV = {"codes": np.ones(33), "scale": np.ones(3), "format": "nvfp4"}


def test_small_floats_are_given_as_values_or_as_bits():
    bits = QuantizedTensor.from_codes(np.uint8([0x7, 0x9]), np.uint8([129]), format="mxfp4")
    assert_same_tensor(QuantizedTensor.from_codes([6, -0.5], [4.0], format="mxfp4"), bits)
    assert dequantize(bits).tolist() == [24, -2]


def test_float_codes_take_e8m0_scales_of_any_granularity_as_in_onnx():
    scale = np.uint8([0, 128]).view(ml_dtypes.float8_e8m0fnu)
    q = QuantizedTensor.from_codes(np.ones((2, 2), ml_dtypes.float8_e4m3fn), scale, axis=0)
    assert dequantize(q)[:, 0].tolist() == [2.0**-127, 2]


def test_the_unused_bits_of_a_narrow_zero_point_are_ignored():
    zero_point = np.uint8([0xF3]).view(ml_dtypes.uint4)
    q = QuantizedTensor.from_codes([5], 1, zero_point=zero_point, format="uint4")
    assert (q.zero_point.tobytes(), dequantize(q).tolist()) == (b"\3", [2])


@pytest.mark.parametrize("part", ["data", "scale", "zero_point"])
def test_a_resized_array_never_reaches_a_kernel(part):
    q = QuantizedTensor(np.zeros(8, np.uint8), np.ones(4), np.ones(4, np.int16), "int16", (4,), 0)
    getattr(q, part).resize(2, refcheck=False)
    with pytest.raises(InvalidValue, match=f"q.{part} was resized"):
        dequantize(q)


def test_only_a_single_scale_can_do_without_onnx_s_default_axis():
    assert QuantizedTensor.from_codes(np.int8([1, 2]), [0.5], axis=1).axis is None
    for scale, axis in (([1, 1], 1), (1, 2)):
        with pytest.raises(InvalidValue, match="out of range"):
            QuantizedTensor.from_codes(np.int8([1, 2]), scale, axis=axis)


def test_from_codes_takes_the_format_from_the_dtype():
    codes = np.array([[-8, 7, 1]], ml_dtypes.int4)
    q = QuantizedTensor.from_codes(codes, [2, -1, 0], zero_point=[1, -1, 0], axis=-1)
    assert (q.format, q.axis, q.data.tolist()) == ("int4", 1, [0x78, 0x01])
    assert dequantize(q).tolist() == [[-18, -8, 0]]
    assert q.nbytes == 2 + 12 + 3


def test_from_codes_copies_any_integers_that_fit_a_named_format():
    codes = np.int8([[1, 2], [3, 4]])
    same, narrower = (QuantizedTensor.from_codes(codes.T, 1, format=f) for f in ("int8", "int4"))
    codes[:] = 0
    assert same.codes().tolist() == narrower.codes().tolist() == [[1, 3], [2, 4]]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"codes": [1, 2]}, InvalidType, "pass format="),
        ({"codes": [1.0], "format": "int8"}, InvalidType, "must hold integers"),
        ({"format": "int4"}, InvalidValue, "codes is 8 at index 1; it must be from -8 to 7"),
        ({"scale": np.nan}, InvalidValue, "finite"),
        ({"scale": [1, 1, 1], "axis": 0}, InvalidValue, r"needs \(2,\)"),
        ({"tensor_scale": 2.0}, InvalidValue, "int8 has no tensor_scale"),
        ({"codes": [1, 16], "format": "nf4", "scale": [1]}, InvalidValue, "from 0 to 15 in nf4"),
        ({"format": "nf4"}, InvalidValue, r"needs \(1,\)"),
        ({"format": "float8_e5m2"}, InvalidType, "as floats, or their bits as uint8"),
        ({"codes": [1.0, 9.0], "format": "float8_e5m2"}, InvalidValue, "9.0 at index 1"),
        ({"codes": [np.nan], "format": "float4_e2m1fn"}, InvalidValue, "holds exactly"),
        ({"codes": np.uint8([0x21]), "format": "float4_e2m1fn"}, InvalidValue, "unpacked"),
        ({"codes": np.ones(2, ml_dtypes.float4_e2m1fn), "format": "int4"}, InvalidType, "integers"),
        ({"codes": np.ones(2, ml_dtypes.float8_e5m2), "zero_point": 1}, InvalidValue, "must be 0"),
        (MX | {"scale": [1.0]}, InvalidValue, r"needs \(2,\)"),
        (MX | {"scale": [1.0, 3.0]}, InvalidValue, "3.0 at index 1"),
        (MX | {"scale": [1, 2]}, InvalidType, "as floats, or their bits"),
        (MX | {"scale": np.uint8([127, 255])}, InvalidValue, "nan at index 1; it must be finite"),
        (MX | {"block_size": 17}, InvalidValue, "blocks of 32"),
        (MX | {"zero_point": 0}, InvalidValue, "no zero points"),
        (NV, InvalidValue, "pass tensor_scale="),
        (NV | {"tensor_scale": [1, 1]}, InvalidValue, "one number"),
        (NV | {"tensor_scale": np.nan}, InvalidValue, "finite"),
        (NV | {"tensor_scale": 1e37}, InvalidValue, "448 times it"),
        (NV | {"tensor_scale": "1"}, InvalidType, "real numbers"),
    ],
)
def test_unfit_arguments_to_from_codes(arguments, error, message):
    with pytest.raises(error, match=message):
        QuantizedTensor.from_codes(**{"codes": np.int8([1, 8]), "scale": 1, **arguments})


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_pickles(format):
    q = quantize(X, format)
    copy = pickle.loads(pickle.dumps(q))
    assert_same_tensor(copy, q)
    assert repr(copy) == repr(q)


@pytest.mark.parametrize("protocol", [2, 5])
def test_pickling(protocol):
    q = quantize(X, **Q)
    copy = pickle.loads(pickle.dumps(q, protocol))
    assert_same_tensor(copy, q)
    expected = "QuantizedTensor(format='uint4', shape=(3, 5), axis=0, block_size=2, nbytes=58)"
    assert repr(copy) == repr(q) == expected


@pytest.mark.parametrize(
    ("position", "value"),
    [
        (0, np.zeros(7, np.uint8)),
        (0, np.zeros(8, np.int32)),
        (1, np.ones((1, 5))),
        (2, np.zeros((1, 5), np.uint8)),
        (3, "uint8"),
        (4, (3, 6)),
        (4, (-3, -5)),
        (4, (2**62, 2**62, 0)),
        (4, 15),
        (5, 1),
        (6, 1),
        (3, "mxfp4"),
        (3, "uint2"),
        (7, 1.0),
    ],
)
def test_inconsistent_state_is_refused_when_unpickled(position, value):
    rebuild, state = quantize(X, **Q).__reduce__()
    with pytest.raises((InvalidValue, InvalidType)):
        rebuild(*state[:position], value, *state[position + 1 :])


@pytest.mark.parametrize("name", ["data", "scale", "tensor_scale", "format", "shape", "axis"])
def test_attributes_cannot_be_reassigned(name):
    with pytest.raises(AttributeError):
        setattr(quantize(X), name, None)
