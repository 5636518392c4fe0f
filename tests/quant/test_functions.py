import ctypes
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from jitcore.errors import InvalidType, InvalidValue
from jitcore.quant import QuantizedTensor, dequantize, quantize
from jitcore.support.arrays import _capsule_pointer
from tests.quant.cases import as_if_large, assert_same_bits, assert_same_tensor

X = np.random.default_rng(0).standard_normal((4, 6)).astype(np.float32)


def test_default_is_symmetric_int8_with_one_scale():
    q = quantize(np.float32([-254, 1, 3, 5, 0]))
    assert q.codes().tolist() == [-127, 0, 2, 2, 0]
    assert (q.format, q.scale.shape, float(q.scale), q.zero_point) == ("int8", (), 2, None)
    assert (q.shape, q.axis, q.block_size, q.nbytes) == ((5,), None, None, 5 + 4)


def test_given_parameters_saturate_and_send_nan_to_the_zero_point():
    x = np.array([np.inf, -np.inf, np.nan, 1e300, 0.5, 1.5])
    assert quantize(x, "uint8", scale=1, zero_point=3).codes().tolist() == [255, 0, 3, 255, 3, 5]


def test_symmetric_unsigned_puts_zero_on_the_middle_code():
    q = quantize(np.float32([-7, 0, 7]), ml_dtypes.uint4, symmetric=True)
    assert (q.codes().tolist(), int(q.zero_point)) == ([1, 8, 15], 8)


def test_scalars_lists_and_negative_axes():
    assert dequantize(quantize(127.0)).tolist() == 127
    assert dequantize(quantize([[127.0, 254.0]], axis=-1)).tolist() == [[127, 254]]
    assert quantize(X, axis=np.int64(-1), block_size=4).scale.shape == (4, 2)
    assert quantize(X[0], block_size=10**30).axis == 0


def test_one_given_scale_is_for_the_whole_tensor_as_in_onnx():
    assert_same_tensor(quantize(X, axis=1, scale=[0.1]), quantize(X, scale=0.1))


@pytest.mark.parametrize(("format", "zero_point"), [("int4", -3), ("uint8", np.uint8(200))])
def test_a_number_is_as_good_as_an_array_of_it(format, zero_point):
    arrays = quantize(X, format, scale=np.array(0.1), zero_point=np.array(zero_point))
    assert_same_tensor(quantize(X, format, scale=0.1, zero_point=zero_point), arrays)


def test_given_parameters_are_copied():
    scale = np.ones(4, np.float32)
    q = quantize(X, axis=0, scale=scale)
    scale[:] = 2
    assert (q.scale == 1).all()


@pytest.mark.parametrize("grouping", [{}, {"axis": 0}, {"axis": 1}, {"axis": 0, "block_size": 2}])
@pytest.mark.parametrize("format", ["int8", "uint4"])
@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_is_named_by_its_index(grouping, format, value):
    x = np.ones((40, 35), np.float32)
    x[38, 34] = x[39, 0] = value
    with as_if_large(3), pytest.raises(InvalidValue, match=r"at index \(38, 34\)"):
        quantize(x, format, **grouping)


@pytest.mark.parametrize("format", ["float8_e5m2", "mxfp4", "nvfp4", "nf4"])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_no_format_finds_a_scale_for_what_is_not_finite(format, value):
    x = np.ones((3, 70), np.float32)
    x[1, 69] = value
    with pytest.raises(InvalidValue, match=r"at index \(1, 69\)"):
        quantize(x, format)


@pytest.mark.parametrize(
    ("format", "block_size", "scale_dtype", "nbytes"),
    [
        ("mxfp8", 32, "float8_e8m0fnu", 210 + 9),
        ("mxfp4", 32, "float8_e8m0fnu", 105 + 9),
        ("nvfp4", 16, "float8_e4m3fn", 105 + 15 + 4),
        ("nf4", 64, "float32", 105 + 6 * 4),
    ],
)
def test_blocks_run_along_the_last_axis_by_default(format, block_size, scale_dtype, nbytes):
    q = quantize(np.ones((3, 70), np.float32), format)
    assert (q.axis, q.block_size, q.scale.dtype.name, q.nbytes) == (
        1,
        block_size,
        scale_dtype,
        nbytes,
    )
    np.testing.assert_allclose(dequantize(q), 1, rtol=2e-7)


def test_the_microscaling_scale_is_rounded_down_and_mse_may_double_it():
    x = np.float32([-15.9, 1, 0.4])
    q, searched = quantize(x, "mxfp4"), quantize(x, "mxfp4", method="mse")
    assert (q.scale.tolist(), dequantize(q).tolist()) == ([2], [-12, 1, 0])
    assert (searched.scale.tolist(), dequantize(searched).tolist()) == ([4], [-16, 0, 0])


def test_nvfp4_has_two_levels_of_scales():
    x = np.repeat(np.float32([2 * 448 * 6, -2 * 3 * 6, 0]), 16)
    q = quantize(x, "nvfp4")
    assert (q.tensor_scale, q.scale.tolist()) == (2, [448, 3, 2**-6])
    assert_same_bits(dequantize(q), x)


def test_a_zero_point_turns_negative_zero_positive_in_float4_alone_as_in_onnx():
    x = np.float32([-0.0, -0.1])
    for format, codes in (("float4_e2m1fn", "00 08"), ("float8_e4m3fn", "80 9d")):
        q = quantize(x, format, scale=1, zero_point=0)
        assert (q.codes().tobytes().hex(" "), q.zero_point) == (codes, None)


def test_float64_beyond_float32_is_named():
    x = np.zeros(100_000)
    x[70_001] = -1e39
    with pytest.raises(InvalidValue, match=r"-1e\+39 at index 70001.*float32's range"):
        quantize(x, "uint4")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": np.arange(3)}, InvalidType, "got dtype int"),
        ({"x": None}, InvalidType, "got NoneType"),
        ({"x": [[1.0], [1.0, 2.0]]}, InvalidType, "cannot be read as an array"),
        ({"format": "int3"}, InvalidValue, "'int3'; choose one of int8"),
        ({"format": 8}, InvalidType, "got 8"),
        ({"axis": 2}, InvalidValue, r"axis 2 is out of range for shape \(4, 6\)"),
        ({"axis": 1.0}, InvalidType, "axis must be an integer"),
        ({"axis": True}, InvalidType, "axis must be an integer"),
        ({"block_size": 2}, InvalidValue, "pass axis="),
        ({"axis": 0, "block_size": 0}, InvalidValue, "at least 1"),
        ({"method": "best"}, InvalidValue, "unknown method 'best'"),
        ({"symmetric": "no"}, InvalidType, "symmetric must be"),
        ({"zero_point": 1}, InvalidValue, "without scale"),
        ({"scale": 0}, InvalidValue, "scale is 0.0; it must be positive"),
        ({"scale": [1, -1, 1, 1], "axis": 0}, InvalidValue, "-1.0 at index 1"),
        ({"scale": 1e-46}, InvalidValue, "scale is 0.0; it must be positive"),
        ({"scale": float("nan")}, InvalidValue, "finite float32"),
        ({"scale": 1.0, "zero_point": -129}, InvalidValue, "from -128 to 127"),
        ({"scale": 1.0, "zero_point": True}, InvalidType, "must hold integers"),
        ({"scale": 1e39}, InvalidValue, "finite float32"),
        ({"scale": "1"}, InvalidType, "real numbers"),
        ({"scale": np.ones(4)}, InvalidValue, "pass axis="),
        ({"scale": np.ones(4), "axis": 1}, InvalidValue, r"needs \(6,\)"),
        ({"scale": 1, "axis": 1, "block_size": 4}, InvalidValue, r"needs \(4, 2\)"),
        ({"scale": 1.0, "method": "mse"}, InvalidValue, "scale was given"),
        ({"scale": 1, "zero_point": 128}, InvalidValue, "from -128 to 127"),
        ({"scale": 1, "zero_point": 0.5}, InvalidType, "must hold integers"),
        ({"scale": 1, "zero_point": [0, 0]}, InvalidValue, r"zero_point has shape \(2,\)"),
        ({"scale": 1.0, "zero_point": 1, "symmetric": True}, InvalidValue, "0 for symmetric int8"),
        ({"saturate": None}, InvalidType, "saturate must be True or False"),
        ({"saturate": False}, InvalidValue, "int8 always saturates"),
        ({"format": "mxfp8", "saturate": False}, InvalidValue, "mxfp8 always saturates"),
        ({"format": "float8_e5m2", "symmetric": False}, InvalidValue, "float8_e5m2 has none"),
        (
            {"format": "float8_e5m2", "scale": 1, "zero_point": 0.5},
            InvalidValue,
            "0.5; it must be 0",
        ),
        ({"format": "mxfp4", "block_size": 16}, InvalidValue, "blocks of 32, got block_size=16"),
        ({"format": "mxfp4", "scale": np.full((4, 1), 3.0)}, InvalidValue, "e8m0fnu holds exactly"),
        ({"format": "mxfp4", "scale": np.zeros((4, 1))}, InvalidValue, "0.0 at index"),
        ({"format": "nvfp4", "scale": np.ones((4, 1))}, InvalidValue, "two levels of scales"),
        (
            {"format": "nf4", "scale": np.ones((4, 1)), "zero_point": 7},
            InvalidValue,
            "no zero points",
        ),
        ({"format": "nf4", "x": 1.0}, InvalidValue, r"shape \(\) has none"),
    ],
)
def test_unfit_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        quantize(**{"x": X, **arguments})


def test_memory_mapped_input(tmp_path):
    np.save(tmp_path / "x.npy", X)
    assert_same_tensor(quantize(np.load(tmp_path / "x.npy", mmap_mode="r")), quantize(X))


@pytest.mark.parametrize("shape", [(301, 1100), (70, 30, 21)])
def test_large_transposed_input(shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32).T
    assert_same_tensor(quantize(x, axis=1), quantize(x.copy(order="C"), axis=1))


def test_dlpack_input():
    class Foreign:
        __dlpack__, __dlpack_device__ = X.__dlpack__, X.__dlpack_device__

    assert_same_tensor(quantize(Foreign()), quantize(X))


def test_bfloat16_through_dlpack():
    x = X.astype(ml_dtypes.bfloat16)

    class Foreign:
        __dlpack_device__ = X.__dlpack_device__

        def __dlpack__(self, stream=None):
            capsule = x.view(np.uint16).__dlpack__()
            ctypes.c_uint8.from_address(_capsule_pointer(capsule, b"dltensor") + 20).value = 4
            return capsule

    assert_same_tensor(quantize(Foreign(), "uint4"), quantize(x, "uint4"))


@pytest.mark.parametrize("grouping", [{}, {"axis": 0}, {"axis": 1}, {"axis": 0, "block_size": 32}])
def test_no_temporary_is_near_the_size_of_the_input(grouping):
    x = np.ones((2048, 512), np.float16)
    quantize(x, "uint4", method="mse", **grouping)
    tracemalloc.start()
    try:
        q = quantize(x, "uint4", method="mse", **grouping)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak - q.nbytes < x.size / 4


@pytest.mark.parametrize("out", [np.zeros((4, 6), np.float32), np.zeros((6, 8), np.float64).T[::2]])
def test_dequantize_fills_and_returns_out(out):
    q = quantize(X, "uint4")
    assert dequantize(q, out=out) is out
    assert_same_bits(out, dequantize(q).astype(out.dtype))


def test_out_may_overlap_the_codes():
    out = np.random.default_rng(0).random(64, np.float32)
    q = QuantizedTensor(out.view(np.uint8)[:64], 1.0, None, "int8", (64,))
    expected = dequantize(q)
    assert_same_bits(dequantize(q, out=out), expected)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"q": X}, InvalidType, "must be a QuantizedTensor"),
        ({"dtype": np.int8}, InvalidType, "dtype must be one of"),
        ({"dtype": "real"}, InvalidType, "got 'real'"),
        ({"out": []}, InvalidType, "must be a NumPy array"),
        ({"out": np.zeros((4, 6), ">f4")}, InvalidType, "dtype of out"),
        ({"out": np.zeros((4, 6)), "dtype": np.float32}, InvalidType, "out has dtype float64"),
        ({"out": np.zeros((6, 4))}, InvalidValue, r"out has shape \(6, 4\)"),
        ({"out": np.broadcast_to(0.0, (4, 6))}, InvalidValue, "read-only"),
    ],
)
def test_unfit_arguments_to_dequantize(arguments, error, message):
    with pytest.raises(error, match=message):
        dequantize(**{"q": quantize(X), **arguments})
