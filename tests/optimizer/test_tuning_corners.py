import numpy as np
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper

import jitcore
from jitcore import Config
from jitcore.search import tuning
from tests.optimizer.test_tuning import convnet, error_in_use, perceptron, samples
from tests.passes.rules.cases import graph
from tests.traps.kit import rand

STATIC = Config(activations="static")
IMAGES = samples(32, 0, (8, 6, 6))


def test_a_faint_channel_keeps_its_bias():
    weight, bias = rand(16, 8, 3, 3), rand(16)
    weight[0] *= 1e-9
    bias[0] = 20
    model = graph("x[N,8,6,6]", "y = Conv(x, w, b)", w=weight, b=bias)[0]
    result = jitcore.optimize(model, config=STATIC, data=IMAGES)
    assert result.report.tensors[0].activations == "static"
    assert error_in_use(model, result, IMAGES) < 0.03


def test_a_tied_table_in_a_graph_that_starts_with_a_convolution():
    body = """a = Conv(x, #R(16,8,3,3)) f = Flatten(a) e = Gather(tied, ids) s = Add(f, e)
        t = Transpose(tied) y = MatMul(s, t)"""
    model = graph("x[N,8,6,6], int64 ids[N]", body, tied=rand(64, 256))[0]
    data = {**IMAGES, "ids": np.arange(32)}
    result = jitcore.optimize(model, config=STATIC, data=data)
    assert sum(tensor.activations == "static" for tensor in result.report.tensors) == 2
    assert error_in_use(model, result, data) < 0.05


@pytest.mark.parametrize("settings", [{"weights": "int8"}, {"max_error": 0.02}])
def test_branches_keep_their_own_weights_of_one_name(settings):
    def rows(name):
        return helper.make_tensor_value_info(name, 1, ["N", 64])

    def branch(name, seed):
        product = helper.make_node("MatMul", ["x", "w"], [name])
        weight = numpy_helper.from_array(rand(64, 64, seed=seed), "w")
        return helper.make_graph([product], name, [], [rows(name)], [weight])

    node = helper.make_node(
        "If", ["c"], ["y"], then_branch=branch("p", 1), else_branch=branch("q", 2)
    )
    inputs = [rows("x"), helper.make_tensor_value_info("c", 9, [])]
    model = helper.make_model(
        helper.make_graph([node], "g", inputs, [rows("y")]),
        opset_imports=[helper.make_opsetid("", 18)],
        ir_version=10,
    )
    data = [{"x": rand(2, 64, seed=i), "c": np.array(i % 2 == 0)} for i in range(8)]
    result = jitcore.optimize(model, config=Config(**settings), data=data)
    assert all(0 < error_in_use(model, result, feed) < 0.02 for feed in data[:2])


def labels_differ(want, got):
    return float(np.mean(want["y"] != got["y"]))


@pytest.mark.parametrize(
    "settings",
    [
        {"weights": "int8"},
        {"activations": "static"},
        {"max_error": 0.1, "metric": "top1"},
        {"max_error": 0.1, "metric": labels_differ},
    ],
)
def test_a_model_that_gives_only_labels(settings):
    model = graph("x[N,64]", "a = MatMul(x, #R(64,64)) y = ArgMax<axis = 1, keepdims = 0>(a)")[0]
    report = jitcore.optimize(model, config=Config(**settings), data=samples(64)).report
    assert report.verification.top1 <= 0.1
    assert report.bytes_after < 0.35 * report.bytes_before


def test_random_outputs_rule_out_a_budget_but_not_static_activations():
    model = graph("x[N,64]", "a = MatMul(x, #R(64,64)) n = RandomNormalLike(a) y = Add(a, n)")[0]
    report = jitcore.optimize(model, config=STATIC, data=samples(16)).report
    assert [(t.activations, t.calibrated) for t in report.tensors] == [("static", False)]
    with pytest.raises(jitcore.UnsupportedOperation, match="outputs are random"):
        jitcore.optimize(model, config=Config(max_error=0.1), data=samples(16))


def test_a_replay_watches_the_values_that_its_search_did(monkeypatch):
    watched, honest = [], tuning.find_grids
    monkeypatch.setattr(
        tuning, "find_grids", lambda *given: watched.append(given[1]) or honest(*given)
    )
    config = Config(activations="static", max_error=0.02)
    report = jitcore.optimize(convnet(), config=config, data=IMAGES).report
    assert 0 < sum(tensor.activations is not None for tensor in report.tensors) < 3
    jitcore.optimize(convnet(), config=report.plan, data=IMAGES)
    assert watched[0] == watched[1]


def test_a_plan_keeps_the_metric_that_chose_its_rounding():
    config = Config(max_error=0.05, metric="kl")
    assert (
        jitcore.optimize(perceptron(), config=config, data=samples(16)).report.plan.metric == "kl"
    )


def test_overrides_alone_are_not_called_float():
    config = Config(max_error=0.05, overrides=dict.fromkeys(["first", "last", "faint"], "int8"))
    report = jitcore.optimize(perceptron(), config=config, data=samples(16)).report
    assert "Nothing lossy" not in str(report)


def test_an_earlier_lossy_pass_counts_against_the_budget():
    class Shrink(jitcore.Pass):
        name, lossy = "shrink", True

        def run(self, model, config):
            weight = model.graph.initializers["last"]
            weight.const_value = ir.tensor(weight.const_value.numpy() * np.float32(0.96))

    pipeline = jitcore.Pipeline(Config(max_error=0.045)).add_pass(Shrink())
    report = pipeline.run(perceptron(), data=samples(32)).report
    assert 0.035 < report.verification.error <= 0.045
    assert report.bytes_after < 0.35 * report.bytes_before
