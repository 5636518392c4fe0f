"""The public functions against ONNX's own test cases, and the small floats against ml_dtypes."""

import importlib
import warnings
from functools import cache
from unittest import mock

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from jitcore.formats import FORMATS
from jitcore.quant import QuantizedTensor
from tests.quant.cases import BACKENDS, assert_same_bits, assert_same_values

pytestmark = pytest.mark.parametrize(
    "backend", [pytest.param(each, id=each.name, marks=each.marks) for each in BACKENDS]
)
each_float = pytest.mark.parametrize("format", [name for name in FORMATS if name[:5] == "float"])


@cache
def onnx_cases(operator):
    """What ONNX exports for an operator. `collect_testcases` would build all the others too."""
    module = importlib.import_module(f"onnx.backend.test.case.node.{operator.lower()}")
    found = {}

    def expect(node, inputs, outputs, name, **_):
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        found[name] = attributes, [*map(as_numpy, inputs)], [*map(as_numpy, outputs)]

    exporter = getattr(module, operator)
    with mock.patch.object(module, "expect", expect), warnings.catch_warnings(action="ignore"):
        for name in vars(exporter):
            if name.startswith("export"):
                getattr(exporter, name)()
    return found


def as_numpy(tensor):
    return numpy_helper.to_array(tensor) if isinstance(tensor, TensorProto) else np.asarray(tensor)


def grouping(attributes):
    return {"axis": attributes.get("axis", 1), "block_size": attributes.get("block_size") or None}


def test_onnx_s_quantize_linear_cases(backend):
    cases = onnx_cases("QuantizeLinear")
    assert len(cases) >= 10
    for attributes, (x, scale, *zero), (expected,) in cases.values():
        options = grouping(attributes) | {"saturate": attributes.get("saturate", 1)}
        zero_point = zero[0] if zero else None
        q = backend.quantize(x, expected.dtype, scale=scale, zero_point=zero_point, **options)
        assert_same_bits(q.codes(), expected)


def test_onnx_s_dequantize_linear_cases(backend):
    cases = onnx_cases("DequantizeLinear")
    assert len(cases) >= 10
    for attributes, (codes, scale, *zero), (expected,) in cases.values():
        options = grouping(attributes) | {"zero_point": zero[0] if zero else None}
        q = QuantizedTensor.from_codes(codes, scale, **options)
        assert_same_bits(backend.dequantize(q, expected.dtype), expected)


def test_onnx_s_dynamic_quantize_linear_cases(backend):
    cases = onnx_cases("DynamicQuantizeLinear")
    assert len(cases) >= 3
    for _, (x,), outputs in cases.values():
        q = backend.quantize(x, "uint8")
        for actual, expected in zip((q.codes(), q.scale, q.zero_point), outputs, strict=True):
            assert_same_bits(actual, expected)


def every_code(row):
    return np.arange(2**row.bits, dtype=np.uint8).view(row.dtype)


@each_float
def test_every_code_has_ml_dtypes_value(backend, format):
    codes = every_code(FORMATS[format])
    assert_same_values(backend.dequantize(QuantizedTensor.from_codes(codes, 1)), np.float32(codes))


@each_float
@pytest.mark.parametrize("saturate", [True, False])
def test_every_value_and_midpoint_gets_ml_dtypes_code(backend, format, saturate):
    row = FORMATS[format]
    exact = every_code(row).astype(np.float32)
    exact = np.unique(np.abs(exact[np.isfinite(exact)]))
    exact = np.append(exact, 2 * exact[-1] - exact[-2])  # the first that is out of range
    points = np.r_[exact, (exact[:-1] + exact[1:]) / 2, np.float32([1e-40, 1e30])]
    x = np.r_[points, np.nextafter(points, 0), np.nextafter(points, np.inf), np.float32(np.inf)]
    x = np.r_[x, -x]
    expected = (np.clip(x, row.lowest, row.highest) if saturate else x).astype(row.dtype)
    assert_same_bits(backend.quantize(x, format, scale=1, saturate=saturate).codes(), expected)


@pytest.mark.parametrize(
    ("format", "saturated", "unsaturated"),
    [  # the tables of ONNX's Cast, and of its page on float4
        ("float8_e4m3fn", "00 80 7f ff 7e fe 7e fe", "00 80 7f ff 7f ff 7f ff"),
        ("float8_e4m3fnuz", "00 00 80 80 7f ff 7f ff", "00 00 80 80 80 80 80 80"),
        ("float8_e5m2", "00 80 7e fe 7b fb 7b fb", "00 80 7e fe 7c fc 7c fc"),
        ("float8_e5m2fnuz", "00 00 80 80 7f ff 7f ff", "00 00 80 80 80 80 80 80"),
        ("float4_e2m1fn", "00 08 07 07 07 0f 07 0f", "00 08 07 07 07 0f 07 0f"),
    ],
)
def test_special_values(backend, format, saturated, unsaturated):
    x = np.float32([0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1e9, -1e9])
    for saturate, expected in ((True, saturated), (False, unsaturated)):
        q = backend.quantize(x, format, scale=2, saturate=saturate)
        assert q.codes().tobytes().hex(" ") == expected


def test_nf4_takes_the_nearest_entry_and_the_lower_at_a_midpoint(backend):
    row = FORMATS["nf4"]
    book, middle = np.float32(row.codebook), row.thresholds
    x = np.r_[book, middle, np.nextafter(middle, 1), np.float32([np.nan, np.inf, -np.inf])]
    q = backend.quantize(x, "nf4", scale=[1])
    expected = np.r_[0:16, 0:15, 1:16, 7, 15, 0]
    assert q.codes().tolist() == expected.tolist()
    assert_same_bits(backend.dequantize(q), book[expected])
