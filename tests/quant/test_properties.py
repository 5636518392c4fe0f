"""What holds for every back end and format."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from jitcore.formats import FLOAT_TYPES, FORMATS
from jitcore.quant import QuantizedTensor
from tests.quant.cases import (
    BACKENDS,
    Case,
    assert_converts_as_the_reference,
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
OTHER_TYPES = [dtype for dtype in FLOAT_TYPES if dtype != np.float32]
methods = st.sampled_from(["minmax", "mse"])
fewer = settings(max_examples=40)
few = settings(max_examples=20)


def assert_given_parameters_match_the_reference(backend, case, data):
    scale, zero = data.draw(parameters(case))
    float8 = case.format.name.startswith("float8")
    saturate = data.draw(st.booleans()) if float8 else True
    q = backend.quantize(case.x, **case.options, scale=scale, zero_point=zero, saturate=saturate)
    assert_same_bits(q.scale, scale)
    assert_converts_as_the_reference(backend, case, q, zero, saturate)


def assert_bounded_and_mse_no_worse(backend, case, symmetric):
    x, symmetric = case.x.astype(np.float32).astype(np.float64), case.symmetry(symmetric)
    totals = {}
    for method in ("minmax", "mse"):
        q = backend.quantize(case.x, **case.options, symmetric=symmetric, method=method)
        scales, restored = case.scales(q), backend.dequantize(q).astype(np.float64)
        assert (scales > 0).all() and np.isfinite(scales).all() and np.isfinite(restored).all()
        assert (restored[x == 0] == 0).all()
        if method == "minmax":
            assert (np.abs(restored - x) <= error_bound(case.format, x, scales)).all()
        totals[method] = np.bincount(case.groups.ravel(), np.ravel((restored - x) ** 2))
    assert (totals["mse"] <= totals["minmax"]).all()


@each_format
@few
@given(data=st.data(), symmetric=st.booleans(), method=methods)
def test_found_parameters_match_the_reference(backend, format, data, symmetric, method):
    assert_matches_reference(backend, data.draw(cases([format])), symmetric, method)


@pytest.mark.parametrize("dtype", OTHER_TYPES, ids=str)
@fewer
@given(data=st.data(), method=methods)
def test_other_float_types_match_the_reference(backend, dtype, data, method):
    assert_matches_reference(backend, data.draw(cases(["uint4"], dtype)), method=method)


@pytest.mark.parametrize("format", [n for n, row in FORMATS.items() if not row.has_tensor_scale])
@few
@given(data=st.data())
def test_given_parameters_match_the_reference(backend, format, data):
    case = data.draw(cases([format], finite=False))
    assert_given_parameters_match_the_reference(backend, case, data)


@each_format
@fewer
@given(data=st.data(), symmetric=st.booleans())
def test_minmax_is_within_its_bound_and_mse_is_no_worse(backend, format, data, symmetric):
    assert_bounded_and_mse_no_worse(backend, data.draw(cases([format])), symmetric)


# Every pair compiles kernels of its own, and reading or writing a type is the same in each format.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "dtype"),
    [(name, np.dtype(np.float32)) for name in FORMATS]
    + [*zip(["float8_e5m2", "mxfp4", "nvfp4"], OTHER_TYPES, strict=True)],
    ids=str,
)
@fewer
@given(data=st.data(), symmetric=st.booleans(), method=methods)
def test_every_format_and_type_in_every_layout(backend, format, dtype, data, symmetric, method):
    case = data.draw(cases([format], dtype, every_layout=True))
    assert_matches_reference(backend, case, symmetric, method)
    assert_bounded_and_mse_no_worse(backend, case, symmetric)
    if not case.format.has_tensor_scale:
        case = data.draw(cases([format], dtype, finite=False, every_layout=True))
        assert_given_parameters_match_the_reference(backend, case, data)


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


@pytest.mark.parametrize("format", ["int4", "uint4", "int8", "uint8", "int16", "uint16"])
@few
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


@pytest.mark.parametrize(
    ("format", "symmetric"),
    [(n, s) for n, row in FORMATS.items() for s in (True, False) if s or row.codec == "integer"],
)
def test_every_pair_of_extreme_ends_stays_finite_and_bounded(backend, format, symmetric):
    row, top = FORMATS[format], np.finfo(np.float32).max
    near_top = (top.view(np.int32) - np.arange(4, dtype=np.int32)).view(np.float32)
    subnormal = np.r_[0:20, 120:135, 250:260, 380:385, 2**23 - 1].astype(np.int32).view(np.float32)
    ends = np.r_[near_top, top * np.linspace(0.01, 1, 23, dtype=np.float32), subnormal]
    # Under one tensor scale, the large values would hide what happens to the small ones.
    for part in (ends, subnormal) if row.has_tensor_scale else (ends,):
        x = np.stack(np.meshgrid(-part, part), -1).reshape(-1, 2)
        case = Case(x, row, 1 if row.block_size else 0, row.block_size)
        q = backend.quantize(x, **case.options, symmetric=symmetric)
        error = np.abs(backend.dequantize(q).astype(np.float64) - x)
        assert (error <= error_bound(row, x, case.scales(q))).all()
        assert_matches_reference(backend, Case(x[::7], row, case.axis, case.block_size), symmetric)


@pytest.mark.parametrize("format", ["int2", "uint2", "int4", "uint4"])
def test_mse_gains_on_heavy_tails(backend, format):
    x = np.random.default_rng(0).standard_t(4, (8, 2048)).astype(np.float32)
    minmax, mse = (
        np.square(backend.dequantize(backend.quantize(x, format, axis=0, method=m)) - x).sum()
        for m in ("minmax", "mse")
    )
    assert mse < 0.6 * minmax


@each_format
def test_mse_gains_on_small_blocks(backend, format):
    x = np.random.default_rng(0).standard_normal(4096, np.float32)
    options = {"format": format, "block_size": FORMATS[format].block_size or 32}
    minmax, mse = (
        np.square(backend.dequantize(backend.quantize(x, **options, method=m)) - x).sum()
        for m in ("minmax", "mse")
    )
    assert mse < 0.98 * minmax


@given(case=cases(), symmetric=st.booleans(), method=methods)
def test_values_are_monotonic_within_a_group(backend, case, symmetric, method):
    q = backend.quantize(case.x, **case.options, symmetric=case.symmetry(symmetric), method=method)
    order = np.lexsort((case.x.ravel(), case.groups.ravel()))
    same_group = np.diff(case.groups.ravel()[order]) == 0
    assert (np.diff(backend.dequantize(q).astype(np.float64).ravel()[order])[same_group] >= 0).all()


@given(case=cases(), symmetric=st.booleans())
def test_unpacked_codes_rebuild_the_tensor(backend, case, symmetric):
    q = backend.quantize(case.x, **case.options, symmetric=case.symmetry(symmetric))
    assert (q.codes().dtype, q.codes().shape) == (case.format.dtype, case.x.shape)
    rebuilt = QuantizedTensor.from_codes(
        q.codes(), q.scale, zero_point=q.zero_point, tensor_scale=q.tensor_scale, **case.options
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
