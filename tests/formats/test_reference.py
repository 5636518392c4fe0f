from statistics import NormalDist

import numpy as np
import pytest

from jitcore.formats import FORMATS, reference, scaling


@pytest.mark.parametrize(
    ("low", "high", "format", "symmetric", "expected"),
    [
        (-254, 3, "int8", True, (2, 0)),
        (-1, 14, "int4", True, (2, 0)),
        (-10, 500, "uint8", False, (2, 5)),
        (-10, 20, "int4", False, (2, -3)),
        (-7, 0, "uint4", True, (1, 8)),
        (-1, 3, "int2", True, (3, 0)),
        (-2, 4, "uint2", False, (2, 1)),
        (-65534, 3, "int16", True, (2, 0)),
        (-10, 131060, "uint16", False, (2, 5)),
        (-896, 3, "float8_e4m3fn", True, (2, 0)),
        (0, 480, "float8_e4m3fnuz", True, (2, 0)),
        (0, 57344, "float8_e5m2", True, (1, 0)),
        (-3, 1, "float4_e2m1fn", True, (0.5, 0)),
        (-3, 1, "nf4", True, (3, 0)),
        (0, 0, "uint8", False, (1, 0)),
        (0, 2.0**-149, "int8", True, (2.0**-149, 0)),
    ],
)
def test_fit(low, high, format, symmetric, expected):
    assert reference.fit(np.float32(low), np.float32(high), FORMATS[format], symmetric) == expected


@pytest.mark.parametrize(
    ("largest", "format", "exponent"),
    [
        (256, "mxfp8", 0),
        (511.9, "mxfp8", 0),
        (3.99, "mxfp4", -1),
        (3e38, "mxfp4", 125),
        (1e-38, "mxfp4", -127),
        (0, "mxfp8", -127),
    ],
)
def test_the_microscaling_rule(largest, format, exponent):
    assert float(scaling.fit_e8m0(np.array(largest, np.float32), FORMATS[format])) == 2.0**exponent


def test_the_nf4_code_book_is_made_of_quantiles_of_the_normal_distribution():
    outermost = 1 - (1 / 30 + 1 / 32) / 2
    below, above = (
        np.array([NormalDist().inv_cdf(p) for p in np.linspace(0.5, outermost, count)])
        for count in (8, 9)
    )
    expected = np.r_[-below[:0:-1], above] / above[-1]
    np.testing.assert_allclose(FORMATS["nf4"].codebook, expected, atol=1e-6)


@pytest.mark.parametrize(
    "row", [f for f in FORMATS.values() if f.codec == "float"], ids=lambda f: f.name
)
def test_the_fields_of_a_float_describe_its_dtype(row):
    values = np.arange(2**row.bits, dtype=np.uint8).view(row.dtype).astype(np.float64)
    assert values[1] == 2.0 ** (1 - row.bias - row.mantissa_bits)
    assert values[row.bias << row.mantissa_bits] == 1
    assert (values == 0).sum() == 1 + row.has_negative_zero
    assert np.isnan(values[row.nan_code]) if row.nan_code else not np.isnan(values).any()
    assert values[row.infinity_code] == np.inf if row.infinity_code else not np.isinf(values).any()


def test_search_comes_close_to_trying_every_scale():
    x = np.random.default_rng(0).laplace(size=4096).astype(np.float32)
    minmax = float(np.abs(x).max() / 7)

    def error(scale):
        return np.square(np.clip(np.rint(x / scale), -8, 7) * scale - x).sum()

    found = reference.search(x, minmax, 0, FORMATS["int4"], x.size)
    assert error(found) < 1.01 * min(map(error, minmax * np.linspace(0.05, 1.5, 500)))
