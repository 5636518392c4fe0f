import dataclasses

import pytest

from jitcore import Config, optimize
from jitcore.findings.next_steps import NextStep
from jitcore.report.next_steps import next_steps
from tests.traps.kit import rand


def first_step(model, config, **options):
    return next_steps(optimize(model, config=config, **options).report)[0]


@pytest.mark.parametrize(
    ("settings", "options", "code"),
    [
        ({}, {}, NextStep.COMPRESS),
        ({}, {"verify": False}, NextStep.COMPARE),
        ({"weights": "int8"}, {}, NextStep.GIVE_SAMPLES),
        ({"weights": "int4"}, {}, NextStep.CAP_ERROR),
        ({"weights": "int8"}, {"data": "x.npz"}, NextStep.SEARCH_INSTEAD),
    ],
)
def test_the_first_step_fits_the_run(settings, options, code):
    assert first_step("states.onnx", Config(**settings), **options).code is code


@pytest.mark.parametrize(
    ("settings", "code"),
    [
        ({}, NextStep.LOWER_LEVEL),
        ({"weights": "int8"}, NextStep.FLOAT_MATMUL),
        ({"activations": "dynamic"}, NextStep.NO_ACTIVATIONS),
    ],
)
def test_a_slower_result_gets_a_remedy(settings, code):
    report = optimize("states.onnx", config=Config(**settings), data="x.npz").report
    assert code not in [step.code for step in next_steps(report)]
    assert next_steps(dataclasses.replace(report, speedup=0.5))[0].code is code


def test_a_suggested_budget_gives_a_smaller_model():
    def run(budget):
        return optimize("logits.onnx", config=Config(max_error=budget), data="x.npz").report

    first = run(0.02)
    assert run(next_steps(first)[0].values["budget"]).bytes_after < first.bytes_after


def test_the_tensor_that_is_far_worse_than_the_rest_is_named():
    tensors = {name: rand(64, 256, seed=seed) for seed, name in enumerate(["a", "b", "c[0]"])}
    tensors["c[0]"][:, 0] = 100
    step = first_step(tensors, Config(weights="int8"))
    assert (step.code, step.values["pattern"]) == (NextStep.EXCLUDE_WORST, "'c[[]0]'")
