"""What holds for every back end and format."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from jitcore.formats import FLOAT_TYPES, FORMATS, pack, reference
from jitcore.quant import QuantizedTensor
from tests.quant.cases import (
    BACKENDS,
    REPRESENTATIVES,
    Case,
    assert_matches_reference,
    assert_same_bits,
    assert_same_tensor,
    cases,
    error_bound,
    parameters,
)

pytestmark = pytest.mark.parametrize(
    "backend", [pytest.param(each, id=each.name, marks=each.marks) for each in BACKENDS]
)
each_format = pytest.mark.parametrize("format", FORMATS)
methods = st.sampled_from(["minmax", "mse"])
fewer = settings(max_examples=40)


@each_format
@fewer
@given(data=st.data(), symmetric=st.booleans(), method=methods)
def test_found_parameters_match_the_reference(backend, format, data, symmetric, method):
    assert_matches_reference(backend, data.draw(cases([format])), symmetric, method)


@pytest.mark.parametrize("dtype", [d for d in FLOAT_TYPES if d != np.float32], ids=str)
@fewer
@given(data=st.data(), method=methods)
def test_other_float_types_match_the_reference(backend, dtype, data, method):
    case = data.draw(cases(REPRESENTATIVES[-1:], dtype))
    assert_matches_reference(backend, case, method=method)


@each_format
@fewer
@given(data=st.data())
def test_given_parameters_match_the_reference(backend, format, data):
    case = data.draw(cases([format], finite=False))
    scale, zero = data.draw(parameters(case))
    q = backend.quantize(case.x, **case.options, scale=scale, zero_point=zero)
    codes = reference.encode(case.x, case.spread(scale), case.spread(zero), case.format)
    assert_same_bits(q.data, pack(codes, case.format))
    restored = reference.decode(codes, case.spread(scale), case.spread(zero))
    assert_same_bits(backend.dequantize(q), restored)


def run_onnxruntime(nodes, x, constants, outputs):
    onnxruntime = pytest.importorskip("onnxruntime")
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info("x", 1, x.shape)],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})


@each_format
@fewer
@given(data=st.data())
def test_given_parameters_match_onnxruntime(backend, format, data):
    case = data.draw(cases([format]).filter(lambda case: case.x.size))
    scale, zero = data.draw(parameters(case))
    zero = np.zeros(scale.shape, case.format.dtype) if zero is None else zero
    # Some of its kernels convert to int32 before they saturate.
    limit = np.minimum(case.spread(scale).astype(np.float64) * 1e9, 3e38).astype(np.float32)
    x = np.asarray(np.clip(case.x, -limit, limit))
    grouping = {"axis": case.axis or 0, "block_size": case.block_size or 0}
    if scale.shape == (1,):  # which it takes for one scale per tensor, and then refuses blocks
        grouping = {}
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "s", "z"], ["q"], **grouping),
        helper.make_node("Cast", ["q"], ["codes"], to=6),
        helper.make_node("DequantizeLinear", ["q", "s", "z"], ["y"], **grouping),
    ]
    codes, restored = run_onnxruntime(nodes, x, {"s": scale, "z": zero}, ["codes", "y"])
    q = backend.quantize(x, **case.options, scale=scale, zero_point=zero)
    np.testing.assert_array_equal(q.codes().astype(np.int32), codes)
    assert_same_bits(backend.dequantize(q), restored)


@fewer
@given(seed=st.integers(0, 2**16), size=st.integers(1, 200), shift=st.floats(-4, 4))
def test_uint8_matches_dynamic_quantize_linear(backend, seed, size, shift):
    x = (np.random.default_rng(seed).standard_normal(size) + shift).astype(np.float32)
    node = helper.make_node("DynamicQuantizeLinear", ["x"], ["q", "s", "z"])
    q = backend.quantize(x, "uint8")
    theirs = run_onnxruntime([node], x, {}, node.output)
    for actual, expected in zip((q.codes(), q.scale, q.zero_point), theirs, strict=True):
        assert_same_bits(actual, expected)


@each_format
@given(data=st.data(), symmetric=st.booleans())
def test_minmax_is_within_its_bound_and_mse_is_no_worse(backend, format, data, symmetric):
    case = data.draw(cases([format]))
    x = case.x.astype(np.float64)
    totals = {}
    for method in ("minmax", "mse"):
        q = backend.quantize(case.x, **case.options, symmetric=symmetric, method=method)
        restored = backend.dequantize(q).astype(np.float64)
        assert (q.scale > 0).all() and np.isfinite(q.scale).all() and np.isfinite(restored).all()
        assert (restored[x == 0] == 0).all()
        if method == "minmax":
            bound = error_bound(case.format, x, case.spread(q.scale).astype(np.float64))
            assert (np.abs(restored - x) <= bound).all()
        totals[method] = np.bincount(case.groups.ravel(), np.ravel((restored - x) ** 2))
    assert (totals["mse"] <= totals["minmax"]).all()


@each_format
@pytest.mark.parametrize("symmetric", [True, False])
def test_every_pair_of_extreme_ends_stays_finite_and_bounded(backend, format, symmetric):
    top = np.finfo(np.float32).max
    near_top = (top.view(np.int32) - np.arange(4, dtype=np.int32)).view(np.float32)
    subnormal = np.r_[0:20, 120:135, 250:260, 380:385, 2**23 - 1].astype(np.int32).view(np.float32)
    ends = np.r_[near_top, top * np.linspace(0.01, 1, 23, dtype=np.float32), subnormal]
    x = np.stack(np.meshgrid(-ends, ends), -1).reshape(-1, 2)
    q = backend.quantize(x, format, axis=0, symmetric=symmetric)
    error = np.abs(backend.dequantize(q).astype(np.float64) - x)
    assert (error <= error_bound(FORMATS[format], x, q.scale[:, None].astype(np.float64))).all()
    assert_matches_reference(backend, Case(x, FORMATS[format], 0), symmetric)


@pytest.mark.parametrize("format", [row.name for row in FORMATS.values() if row.bits <= 4])
def test_mse_gains_on_heavy_tails(backend, format):
    x = np.random.default_rng(0).standard_t(4, (8, 2048)).astype(np.float32)
    minmax, mse = (
        np.square(backend.dequantize(backend.quantize(x, format, axis=0, method=m)) - x).sum()
        for m in ("minmax", "mse")
    )
    assert mse < 0.6 * minmax


@given(case=cases(), symmetric=st.booleans(), method=methods)
def test_codes_are_monotonic_within_a_group(backend, case, symmetric, method):
    q = backend.quantize(case.x, **case.options, symmetric=symmetric, method=method)
    order = np.lexsort((case.x.ravel(), case.groups.ravel()))
    same_group = np.diff(case.groups.ravel()[order]) == 0
    assert (np.diff(q.codes().astype(np.float64).ravel()[order])[same_group] >= 0).all()


@given(case=cases(), symmetric=st.booleans())
def test_unpacked_codes_rebuild_the_tensor(backend, case, symmetric):
    q = backend.quantize(case.x, **case.options, symmetric=symmetric)
    assert (q.codes().dtype, q.codes().shape) == (case.format.dtype, case.x.shape)
    rebuilt = QuantizedTensor.from_codes(
        q.codes(), q.scale, zero_point=q.zero_point, axis=q.axis, block_size=q.block_size
    )
    assert_same_tensor(rebuilt, q)


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


RESTRIDINGS = [
    lambda x: np.array(x, order="F"),
    lambda x: np.flip(np.flip(x).copy()),
    lambda x: np.stack([x, x + 1], -1)[..., 0],
    lambda x: x.astype(x.dtype.newbyteorder()),
    unaligned,
]


@given(case=cases(), restride=st.sampled_from(RESTRIDINGS))
def test_strides_do_not_matter(backend, case, restride):
    expected = backend.quantize(case.x, **case.options)
    assert_same_tensor(backend.quantize(restride(case.x), **case.options), expected)
