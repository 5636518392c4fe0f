"""Every weight format, through every kind of reader."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import jitcore
from jitcore import Config
from jitcore.config import TARGETS
from jitcore.formats import ALL_FORMATS
from jitcore.runtime import Runtime
from tests.compress.test_graphs import LAYERS, as_loaded, compress, layer
from tests.graphs import relative_error, run
from tests.search.models import convnet, error_in_use, perceptron, samples
from tests.traps.kit import build, i64, rand

# The relative error on normally distributed weights, with a margin.
LIMITS = {
    "float16": 3e-4,
    "bfloat16": 2.5e-3,
    "int16": 4e-5,
    "uint16": 4e-5,
    "int8": 0.01,
    "uint8": 0.01,
    "int4": 0.12,
    "uint4": 0.1,
    "int2": 0.42,
    "uint2": 0.42,
    "float8_e4m3fn": 0.035,
    "float8_e4m3fnuz": 0.035,
    "mxfp8": 0.035,
    "float8_e5m2": 0.07,
    "float8_e5m2fnuz": 0.07,
    "float4_e2m1fn": 0.12,
    "mxfp4": 0.14,
    "nvfp4": 0.11,
    "nf4": 0.11,
}


def formats(*quick, slow=ALL_FORMATS):
    """By default every format. Each compiles kernels of its own, so few are quick tests."""
    cases = [*quick, *(pytest.param(f, marks=pytest.mark.slow) for f in slow if f not in quick)]
    return pytest.mark.parametrize("format", cases)


each_kind = formats("bfloat16", "uint8", "int2", "nvfp4")
ROWS, COLUMNS = 150, 131  # no block size and no byte divides a row
EYE = {"x": np.eye(COLUMNS, dtype=np.float32)}
IDS = {"ids": i64(np.arange(ROWS))}


def product(weight):
    """With EYE as its input, its output is the decoded weight."""
    kind = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(weight.dtype))
    kind = kind.lower()
    return build(
        f"({kind}[N,{COLUMNS}] x) => ({kind}[N,{ROWS}] y) {{ y = MatMul(x, w) }}", w=weight
    )


def lookup(table, kind="float"):
    return build(f"(int64[N] ids) => ({kind}[N,{COLUMNS}] y) {{ y = Gather(w, ids) }}", w=table)


def tied(table):
    return build(
        f"""(int64[N] ids, float[M,{COLUMNS}] x) => (float[N,{COLUMNS}] e, float[M,{ROWS}] y) {{
        e = Gather(w, ids) t = Transpose(w) y = MatMul(x, t) }}""",
        w=table,
    )


def record_of(result, name="w"):
    return next(tensor for tensor in result.report.tensors if tensor.name == name)


@formats("float16", "bfloat16", "uint8", "int2", "nvfp4", "float8_e4m3fn")
def test_the_runtime_decodes_exactly_what_was_rounded(format, tmp_path):
    table = rand(ROWS, COLUMNS)
    result = compress(tied(table), weights=format, integer_matmul=False)
    rows, head = run(result.model, IDS | EYE)
    np.testing.assert_array_equal(rows, head.T)
    record = record_of(result)
    assert record.format == format
    assert record.error == pytest.approx(relative_error(table, rows), rel=1e-4)
    assert record.error < LIMITS[format]
    assert result.model.ByteSize() < table.size * (ALL_FORMATS[format].bits + 2.5) / 8 + 3000
    if format != "int2":  # whose scales the optimizer finds by itself
        alone = jitcore.optimize({"w": table}, config=Config(weights=format)).model["w"]
        np.testing.assert_array_equal(rows, alone)
    np.testing.assert_array_equal(run(compress(lookup(table), weights=format).model, IDS)[0], rows)
    plain = compress(product(table.T.copy()), weights=format, integer_matmul=False).model
    np.testing.assert_array_equal(run(plain, EYE)[0], head)
    assert as_loaded(plain, tmp_path) == ["MatMul"]


@each_kind
@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_runs_and_a_second_run_changes_nothing(name, format):
    model, feed = layer(name, 11)
    once = compress(model, weights=format)
    assert record_of(once).format == format
    assert relative_error(run(model, feed)[0], run(once.model, feed)[0]) < 1.6 * LIMITS[format]
    assert compress(once.model, weights=format).model == once.model


@each_kind
def test_no_later_run_rounds_scales_or_levels(format):
    model = tied(rand(ROWS, COLUMNS))
    once = compress(model, weights=format).model
    assert compress(once, weights=format).model == once
    if ALL_FORMATS[format].has_scales:
        twice = compress(once, weights="int8", granularity="tensor", min_elements=0, min_rank=0)
        assert twice.report.precision_preserved


@pytest.mark.parametrize("granularity", ["tensor", "channel", "block"])
@pytest.mark.parametrize(
    "format",
    ["int2", *(pytest.param(f, marks=pytest.mark.slow) for f in ("uint8", "uint4", "uint2"))],
)
@pytest.mark.parametrize("is_tied", [False, True])
def test_integer_matmul_takes_zero_points_and_two_bits(format, granularity, is_tied, tmp_path):
    table = rand(ROWS, COLUMNS) + 1
    model, feed = (tied(table), IDS | EYE) if is_tied else (product(table.T.copy()), EYE)
    fused, plain = (
        compress(model, weights=format, granularity=granularity, integer_matmul=choice).model
        for choice in (True, False)
    )
    loaded = as_loaded(fused, tmp_path)
    assert "DequantizeLinear" not in loaded
    assert "MatMulNBits" in loaded or (is_tied and ("2" in format or granularity == "tensor"))
    for got, want in zip(run(fused, feed), run(plain, feed), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4)


@formats("bfloat16", "int2", slow=["float16", "int16", "uint4", "float8_e4m3fn", "nvfp4"])
@pytest.mark.parametrize(
    ("dtype", "kind"), [(np.float16, "float16"), (ml_dtypes.bfloat16, "bfloat16")]
)
def test_half_precision_models(format, dtype, kind):
    table = rand(ROWS, COLUMNS, dtype=dtype)
    result = compress(lookup(table, kind), weights=format)
    with Runtime().session(result.model.SerializeToString()) as session:
        rows = session.run(IDS)["y"]
    assert rows.dtype == dtype
    assert (record_of(result).reason is None) == (ALL_FORMATS[format].bits < 16)
    assert relative_error(table, rows) < LIMITS[format]


@each_kind
def test_a_weight_in_a_branch(format):
    branches = f"""y = If(flag) <
        then_branch = yes() => (float[N,{ROWS}] a) {{ a = MatMul(x, w) }},
        else_branch = no() => (float[N,{ROWS}] b) {{ n = Neg(x) b = MatMul(n, w) }}>"""
    weight = rand(COLUMNS, ROWS)
    model = build(
        f"(float[N,{COLUMNS}] x, bool flag) => (float[N,{ROWS}] y) {{ {branches} }}", w=weight
    )
    result = compress(model, weights=format)
    (got,) = run(result.model, {**EYE, "flag": np.array(False)})
    assert 0 < relative_error(-weight, got) < LIMITS[format]


@pytest.mark.parametrize(
    ("format", "size", "reason"),
    [
        ("float16", 3e4, "would overflow float16"),
        ("float16", 1e-7, "too close to zero for float16"),
        ("bfloat16", 3e4, None),
        ("bfloat16", 1e-7, None),
    ],
)
def test_values_beyond_float16_stay_in_float32(format, size, reason):
    weight = np.abs(rand(COLUMNS, ROWS)) * np.float32(size) + np.float32(size * 1e-3)
    result = compress(product(weight), weights=format)
    assert record_of(result).reason == reason
    assert relative_error(weight, run(result.model, EYE)[0]) < LIMITS["bfloat16"]
    assert (
        record_of(jitcore.optimize({"w": weight}, config=Config(weights=format))).reason == reason
    )


@formats("int2", slow=["bfloat16", "int8", "uint8", "uint4", "float8_e4m3fn", "nvfp4"])
def test_rounding_never_overflows_a_float16_model(format):
    table = rand(ROWS, COLUMNS, dtype=np.float16)
    table[:, 0], table[:, 1] = 65504, -60000
    result = compress(lookup(table, "float16"), weights=format)
    assert np.isfinite(run(result.model, IDS)[0]).all()


def test_overflow_is_pointed_out_and_a_budget_steps_round_it():
    model = product(rand(COLUMNS, ROWS) * np.float32(1e5))
    assert any("bfloat16" in note for note in compress(model, weights="float16").report.notes)
    config = Config(weights="float16", max_error=0.1)
    result = jitcore.optimize(model, config=config, data={"x": rand(16, COLUMNS)})
    assert result.report.precision_preserved


@each_kind
@pytest.mark.parametrize(("model", "shape"), [(perceptron(), (64,)), (convnet(), (8, 6, 6))])
def test_samples_help_below_16_bits(model, shape, format):
    config, new = Config(weights=format), samples(100, 1, shape)
    plain = jitcore.optimize(model, config=config, verify=False)
    tuned = jitcore.optimize(model, config=config, data=samples(16, 0, shape))
    if ALL_FORMATS[format].bits == 16:
        assert tuned.model == plain.model
    else:
        assert error_in_use(model, tuned, new) < 0.9 * error_in_use(model, plain, new)


@pytest.mark.parametrize(
    ("format", "budget", "expected"),
    [
        ("nvfp4", 0.01, {"nvfp4", "int8"}),
        ("float8_e4m3fn", 2e-3, {"float8_e4m3fn", "float32"}),
        ("float16", 0.01, {"float16"}),
    ],
)
def test_a_budget_goes_down_to_the_named_format_and_replays(format, budget, expected):
    config, data = Config(weights=format, max_error=budget), samples(16)
    result = jitcore.optimize(perceptron(), config=config, data=data)
    assert {record_of(result, name).format for name in ("first", "last", "faint")} == expected
    assert result.report.verification.error <= budget
    plan = Config.from_dict(result.report.plan.to_dict())
    assert jitcore.optimize(perceptron(), config=plan, data=data).model == result.model


def test_overrides_and_activations_mix_formats():
    overrides = {"faint": "NVFP4", "last": "bfloat16"}
    config = Config(weights="uint4", activations="dynamic", overrides=overrides)
    result = jitcore.optimize(perceptron(), config=config)
    formats = [record_of(result, name).format for name in ("first", "last", "faint")]
    assert formats == ["int8", "bfloat16", "nvfp4"]
    assert result.report.verification.rel_l2 < 0.03


def test_a_format_beyond_the_opset_is_refused_with_those_that_work():
    listed = "float16, int8, uint8, int16, uint16, float4_e2m1fn, mxfp4, nvfp4, nf4"
    with pytest.raises(jitcore.UnsupportedOperation, match=f"opset 21.*would work: {listed}.$"):
        compress(layer("conv", 11)[0], weights="uint4", opset=12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"weights": "int2", "target": "wasm"}, "the wasm target stops at opset 21"),
        ({"weights": "mxfp8", "target": "mobile"}, "does not run mxfp8"),
        ({"overrides": {"w": "float8_e5m2"}, "target": "mobile"}, "does not run float8_e5m2"),
        ({"weights": "bfloat16", "opset": 12}, "--opset 12 forbids it"),
    ],
)
def test_a_refusal_lists_exactly_the_formats_that_work(settings, cause):
    model, feed = layer("conv", 11)
    with pytest.raises(jitcore.UnsupportedOperation, match=cause) as refusal:
        compress(model, **settings)
    listed = str(refusal.value).split("would work: ")[1].rstrip(".").split(", ")
    rest = {key: settings[key] for key in ("target", "opset") if key in settings}
    ceiling = settings.get("opset") or TARGETS[settings["target"]].max_opset
    for format in ALL_FORMATS:
        if format in listed:
            result = compress(model, weights=format, **rest).model
            assert result.opset_import[0].version <= ceiling
            assert np.isfinite(run(result, feed)[0]).all()
        else:
            with pytest.raises(jitcore.UnsupportedOperation):
                compress(model, weights=format, **rest)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": "FP16"}, "Did you mean 'float16'"),
        ({"weights": "nvpf4"}, "Did you mean 'nvfp4'"),
        ({"weights": "float16", "granularity": "channel"}, "float16 has no scales"),
        ({"weights": "mxfp4", "block_size": 16}, "always has blocks of 32.*nf4"),
        ({"weights": "nvfp4", "granularity": "tensor"}, "always has blocks of 16"),
        ({"weights": "nf4", "granularity": "channel"}, "nf4 always has blocks, so"),
        ({"weights": "nf4", "integer_matmul": True}, "no integer MatMul for nf4.*uint4"),
        ({"overrides": {"w": {"weights": "bfloat16", "block_size": 8}}}, "block_size=8 of 'w'"),
        ({"overrides": {"w": {"weights": "nf4", "scales": "float16"}}}, "Leave scales out"),
    ],
)
def test_settings_that_do_not_go_with_a_format(settings, message):
    with pytest.raises(jitcore.JitcoreError, match=message):
        Config(**settings)


@formats("bfloat16", "uint8", "nvfp4")
def test_a_mapping_takes_every_format_on_any_target(format, tmp_path):
    tensors = {"w": rand(ROWS, COLUMNS), "bias": rand(70), "gain": np.float32(2.5)}
    config = Config.preset("mobile", weights=format.upper(), min_elements=0, min_rank=0)
    result = jitcore.optimize(tensors, tmp_path / "w.safetensors", config=config)
    saved = jitcore.load(tmp_path / "w.safetensors")
    assert result.report.bytes_after == sum(tensor.nbytes for tensor in saved.values())
    for name in ("w", "bias"):
        stored, record = saved[name], record_of(result, name)
        values = stored if isinstance(stored, np.ndarray) else jitcore.dequantize(stored)
        np.testing.assert_array_equal(values.astype(np.float32), result.model[name])
        assert record.format == format
        assert record.error == pytest.approx(relative_error(tensors[name], values))
