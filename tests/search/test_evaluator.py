import json

import numpy as np
import onnx_ir as ir
import pytest

import jitcore
from jitcore import Config
from tests.passes.rules.cases import graph
from tests.search.models import (
    STATIC,
    perceptron,
    samples,
)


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
