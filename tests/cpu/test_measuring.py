import math

import ml_dtypes
import numpy as np
import pytest

from jitcore import dequantize, quantize
from jitcore.cpu.measuring import extremes, sums_of_squares
from jitcore.quant import rounding_sums
from tests.cpu.kit import num_threads

SIZE = 2 * 2**19 + 37  # two pieces for the kernel, and a rest for NumPy
VALUES = np.random.default_rng(0).standard_normal(SIZE, np.float32)
SLOW_TYPES = [np.float16, ml_dtypes.bfloat16, np.float64]
TYPES = [np.float32, *(pytest.param(dtype, marks=pytest.mark.slow) for dtype in SLOW_TYPES)]


@pytest.mark.parametrize("dtype", TYPES)
def test_an_extreme_or_a_nan_is_found_wherever_it_is(dtype):
    plain = VALUES.astype(dtype)
    low, high = float(plain.astype(np.float64).min()), float(plain.astype(np.float64).max())
    assert extremes(plain) == (low, high)
    for index in (0, 63, 2**19 - 1, 2**19, SIZE - 38, SIZE - 1):
        for odd, expected in (
            (-96, (-96, high)),
            (math.inf, (low, math.inf)),
            (math.nan, (math.nan, math.nan)),
        ):
            values = plain.copy()
            values[index] = odd
            np.testing.assert_equal(extremes(values), expected)


@pytest.mark.parametrize("dtype", TYPES)
def test_sums_are_those_of_float64_on_any_number_of_threads(dtype):
    values, others = VALUES.astype(dtype), (VALUES * 1.01).astype(dtype)
    exact = values.astype(np.float64)
    expected = np.sum(exact**2), np.sum((exact - others.astype(np.float64)) ** 2)
    sums = sums_of_squares(values, others)
    assert sums == pytest.approx(expected, rel=1e-12)
    for threads in (1, 3):
        with num_threads(threads):
            assert sums_of_squares(values, others) == sums


def test_the_largest_floats_do_not_overflow_and_strides_do_not_matter():
    values = np.full((1024, 1024), 3e38, np.float32)
    values[0] = 0
    signal, noise = sums_of_squares(values.T, np.ascontiguousarray(values.T))
    assert (signal, noise) == (pytest.approx(1023 * 1024 * 9e76), 0)


def _assert_error_is_that_of_dequantizing(values, format, **grouping):
    rounded = quantize(values, format, **grouping)
    exact = values.astype(np.float64)
    noise = exact - dequantize(rounded, values.dtype).astype(np.float64)
    expected = np.sum(exact**2), np.sum(noise**2)
    assert rounding_sums(values, rounded) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("format", ["int8", pytest.param("uint4", marks=pytest.mark.slow)])
def test_rounding_error_holds_where_pieces_cut_rows_blocks_and_vectors(dtype, format):
    values = (VALUES[: 1021 * 1019] + 0.5).astype(dtype).reshape(1021, 1019)
    for axis, size in ((None, None), (0, None), (1, None), (0, 24), (1, 24)):
        _assert_error_is_that_of_dequantizing(values, format, axis=axis, block_size=size)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["int2", "float8_e4m3fn", "mxfp4", "mxfp8", "nvfp4", "nf4"])
def test_rounding_error_holds_for_each_kind_of_code_and_scale(format):
    for columns in (640, 333):
        values = VALUES[: 1001 * columns].reshape(1001, columns)
        for axis in (0, 1):
            _assert_error_is_that_of_dequantizing(values, format, axis=axis)


def test_rounding_error_is_the_same_on_any_number_of_threads():
    rounded = quantize(VALUES, "int8")
    sums = rounding_sums(VALUES, rounded)
    for threads in (1, 3):
        with num_threads(threads):
            assert rounding_sums(VALUES, rounded) == sums
