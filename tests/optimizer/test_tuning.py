import json

import numpy as np
import pytest

import jitcore
from jitcore import Config, runtime
from jitcore.compress import calibration, gptq
from jitcore.compress.scheme import Scheme
from jitcore.search.budget import Option, Step, cheapest_first, longest_fit
from tests.compress.test_graphs import as_loaded
from tests.graphs import ops, relative_error
from tests.passes.rules.cases import graph
from tests.traps.kit import CASES, rand


def perceptron():
    """The path through `faint` hardly reaches the output."""
    body = """a = MatMul(x, first) r = Relu(a) b = Gemm<transB = 1>(r, last, #R(64))
        c = MatMul(x, faint) y = Add(b, c)"""
    weights = {"first": rand(64, 96), "last": rand(64, 96, seed=1), "faint": rand(64, 64) / 100}
    return graph("x[N,64]", body, 13, **weights)[0]


def convnet():
    body = """a = Conv<pads = [1, 1, 1, 1]>(x, #R(16,8,3,3), #R(16)) r = Relu(a)
        p = MaxPool<kernel_shape = [2, 2]>(r)
        b = Conv<pads = [1, 1, 1, 1], group = 2>(p, #R(16,8,3,3))
        s = Add(b, p) t = Relu(s) y = Conv(t, #R(64,16,1,1), #R(64))"""
    return graph("x[N,8,6,6]", body)[0]


def samples(count, seed=0, shape=(64,)):
    size = int(np.prod(shape))
    return {"x": (rand(count, 6, seed=seed) @ rand(6, size)).reshape(count, *shape)}


def error_in_use(model, result, feed):
    want, got = (
        runtime.Session(m.SerializeToString()).run(feed)["y"] for m in (model, result.model)
    )
    return relative_error(want, got)


@pytest.mark.parametrize(("model", "shape"), [(perceptron(), (64,)), (convnet(), (8, 6, 6))])
def test_sixteen_samples_help(model, shape):
    config, new = Config(weights="int4"), samples(100, 1, shape)
    plain = jitcore.optimize(model, config=config, verify=False)
    calibrated = jitcore.optimize(model, config=config, data=samples(16, 0, shape))
    assert error_in_use(model, calibrated, new) < 0.8 * error_in_use(model, plain, new)
    assert (
        calibrated.report.verification.description == "6 given samples that calibration did not see"
    )
    assert calibrated.report.bytes_after == plain.report.bytes_after


def test_calibration_that_does_harm_is_dropped(monkeypatch):
    honest = gptq.round_weights
    monkeypatch.setattr(gptq, "round_weights", lambda *given: honest(*given) // 2)
    config = Config(weights="int8")
    result = jitcore.optimize(perceptron(), config=config, data=samples(16))
    assert result.model == jitcore.optimize(perceptron(), config=config).model
    assert "Plain rounding did better" in str(result.report)


def test_statistics_gathered_in_rounds_are_the_same(monkeypatch):
    whole = jitcore.optimize(perceptron(), config=Config(weights="int4"), data=samples(16))
    monkeypatch.setattr(calibration, "_BYTES_AT_ONCE", 1)
    parts = jitcore.optimize(perceptron(), config=Config(weights="int4"), data=samples(16))
    assert parts.model == whole.model


def test_a_larger_budget_gives_a_smaller_model_and_each_is_kept():
    model, sizes = perceptron(), []
    for budget in (1e-4, 0.01, 0.5):
        result = jitcore.optimize(model, config=Config(max_error=budget), data=samples(256))
        assert 0 < result.report.verification.error <= budget
        assert error_in_use(model, result, samples(500, 1)) <= 1.2 * budget
        sizes.append(result.report.bytes_after)
    assert sizes == sorted(set(sizes), reverse=True)
    assert sizes[-1] < 0.16 * model.ByteSize()


def test_the_tensor_that_matters_least_gives_up_most():
    report = jitcore.optimize(perceptron(), config=Config(max_error="1%"), data=samples(64)).report
    formats = {tensor.name: tensor.format for tensor in report.tensors}
    assert (formats["faint"], formats["first"], formats["last"]) == ("int4", "int8", "int8")


def test_when_nothing_fits_the_lossless_result_is_written():
    result = jitcore.optimize(perceptron(), config=Config(max_error=1e-12), data=samples(16))
    assert result.report.precision_preserved
    assert result.model == jitcore.optimize(perceptron()).model
    assert "Nothing lossy kept within the budget" in str(result.report)


@pytest.mark.parametrize(
    "settings", [{"max_error": 0.03}, {"activations": "static", "max_error": 0.05}]
)
def test_a_search_repeats_and_its_plan_replays(settings):
    def optimize(config):
        return jitcore.optimize(perceptron(), config=config, data=samples(32))

    result = optimize(Config(**settings))
    plan = Config.from_dict(json.loads(json.dumps(result.report.to_dict()))["plan"])
    assert plan.max_error is None
    assert result.model == optimize(Config(**settings)).model == optimize(plan).model


def test_overrides_and_exclusions_hold_under_a_budget():
    config = Config(max_error=0.5, overrides={"first": "int8", "typo": "int4"}, exclude=["last"])
    report = jitcore.optimize(perceptron(), config=config, data=samples(16)).report
    formats = {tensor.name: tensor.format for tensor in report.tensors}
    assert (formats["first"], formats["last"], formats["faint"]) == ("int8", "float32", "int4")
    assert "typo" in str(report)


@pytest.mark.parametrize("verify", [True, False])
def test_overrides_that_break_the_budget_are_not_written(verify):
    config = Config(max_error=1e-4, overrides={"first": "int4"})
    with pytest.raises(jitcore.VerificationError, match="above the budget"):
        jitcore.optimize(perceptron(), config=config, data=samples(16), verify=verify)


def largest_difference(want, got):
    return float(np.abs(want["y"] - got["y"]).max())


@pytest.mark.parametrize(
    ("metric", "budget"), [("kl", 0.05), ("top1", 0.0), (largest_difference, 8.0)]
)
def test_other_metrics(metric, budget):
    config = Config(max_error=budget, metric=metric)
    report = jitcore.optimize(perceptron(), config=config, data=samples(32)).report
    assert report.verification.error <= budget
    assert not report.precision_preserved
    json.dumps(report.to_dict())


@pytest.mark.parametrize("settings", [{"max_error": 0.1}, {"activations": "static"}])
def test_what_needs_samples_says_why(settings):
    with pytest.raises(ValueError, match=r"real samples.*--data"):
        jitcore.optimize(perceptron(), config=Config(**settings))


def test_a_large_error_points_to_the_budget():
    assert "--max-error" in str(
        jitcore.optimize(perceptron(), config=Config(weights="int4")).report
    )


@pytest.mark.parametrize(
    "settings", [{"max_error": 0.05}, {"activations": "dynamic"}, {"activations": "static"}]
)
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.lossy])
def test_the_weight_traps(name, settings):
    model, feeds = CASES[name]()
    report = jitcore.optimize(model, config=Config(**settings), data=feeds * 4).report
    assert report.verification.verified
    assert report.verification.rel_l2 <= 0.05


@pytest.mark.parametrize(
    ("mode", "data"), [("dynamic", None), ("dynamic", samples(32)), ("static", samples(32))]
)
def test_products_run_on_integers(mode, data, tmp_path):
    result = jitcore.optimize(perceptron(), config=Config(activations=mode), data=data)
    assert ops(result.model).count("MatMulInteger") == 3
    assert not {"MatMul", "Gemm"} & set(as_loaded(result.model, tmp_path))
    assert error_in_use(perceptron(), result, samples(100, 1)) < 0.05


def test_convolutions_stay_in_integers_from_one_to_the_next(tmp_path):
    data = samples(64, 0, (8, 6, 6))
    result = jitcore.optimize(convnet(), config=Config(activations="static"), data=data)
    layers = ["QLinearConv", "MaxPool", "QLinearConv", "QLinearAdd", "QLinearConv"]
    assert as_loaded(result.model, tmp_path) == ["QuantizeLinear", *layers, "DequantizeLinear"]
    assert error_in_use(convnet(), result, samples(50, 1, (8, 6, 6))) < 0.06


def test_convolutions_are_never_dynamic():
    result = jitcore.optimize(convnet(), config=Config(activations="dynamic"))
    assert ops(result.model).count("Conv") == 3
    assert "No layer gains" in str(result.report)


def test_a_layer_with_an_outlier_among_its_inputs_stays_in_float():
    gains, last = np.float32([300] + [1] * 63), rand(64, 64, seed=5)
    last[0] /= 300
    body = """a = MatMul(x, #R(64,64)) b = MatMul(a, #R(64,64)) c = MatMul(b, #R(64,64))
        s = Abs(c) d = Mul(s, gains) y = MatMul(d, last)"""
    model = graph("x[N,64]", body, gains=gains, last=last)[0]
    report = jitcore.optimize(model, config=Config(activations="dynamic"), data=samples(32)).report
    compressed = [tensor for tensor in report.tensors if tensor.reason is None]
    assert [tensor.name for tensor in compressed if not tensor.activations] == ["last"]


def test_steps_skip_options_that_are_never_worth_it():
    small, large, poor = (Scheme("int4", "block", size) for size in (64, 32, 16))
    options = [
        Option(None, 100, 0),
        Option(poor, 60, 9),
        Option(large, 50, 1),
        Option(small, 40, 3),
    ]
    assert cheapest_first({"w": options}) == [Step("w", large, 50, 1), Step("w", small, 10, 2)]


@pytest.mark.parametrize("expected", [0, 1e-9, 1, 1e9])
@pytest.mark.parametrize("limit", [0, 1, 37, 100])
def test_the_search_finds_the_limit_however_wrong_the_expectation(limit, expected):
    steps = [Step("w", None, 1, expected)] * 100
    assert limit - 2 <= longest_fit(steps, lambda count: count / (limit + 0.5), 50, 0) <= limit


def test_with_samples_int4_spares_tiny_and_tied_tensors():
    body = """e = Gather(tied, ids) a = MatMul(e, tiny) b = MatMul(a, up) c = MatMul(b, down)
        t = Transpose(tied) y = MatMul(c, t)"""
    shapes = {"tied": (100, 32), "tiny": (32, 32), "up": (32, 1024), "down": (1024, 32)}
    model = graph("int64 ids[N,3]", body, **{name: rand(*s) for name, s in shapes.items()})[0]
    data = {"ids": np.arange(48).reshape(16, 3)}
    report = jitcore.optimize(model, config=Config(weights="int4"), data=data).report
    assert [tensor.name for tensor in report.tensors if tensor.format == "int8"] == ["tied", "tiny"]


def test_a_layer_stays_in_float_only_if_that_lowers_the_real_error(monkeypatch):
    wrongly_blamed = {"first": 0.0, "last": 0.0, "faint": 1.0}
    monkeypatch.setattr("jitcore.search.tuning.input_harms", lambda *_: wrongly_blamed)
    result = jitcore.optimize(perceptron(), config=Config(activations="dynamic"), data=samples(32))
    assert ops(result.model).count("MatMulInteger") == 3
