import pytest

import jitcore
from jitcore import Config
from jitcore.search.budget import smallest_within_budget
from jitcore.search.choices import INT8
from tests.search.models import (
    DYNAMIC,
    INT4,
    Table,
    error_in_use,
    perceptron,
    samples,
)


def chosen(table, budget):
    return smallest_within_budget(table, table.measure, Config(max_error=budget))


@pytest.mark.parametrize(
    ("budget", "expected"),
    [(0, [None, None]), (0.01, [INT8, None]), (0.15, [INT4, INT8]), (3, [INT4, INT4])],
)
def test_the_budget_goes_to_the_layers_that_lose_least(budget, expected):
    assert list(chosen(Table({"robust": 0.02, "fragile": 1}), budget).values()) == expected


def test_a_measurement_overrules_the_expected_loss():
    table = Table({"a": 0.001, "b": 0.002}, real={"a": 0.001, "b": 1})
    assert table.measure(chosen(table, 0.15)).error <= 0.15
    assert chosen(table, 0.15)["b"] == INT8


def test_integer_layers_are_served_before_smaller_weights():
    table = Table({"robust": 0.02, "fragile": 1}, requested=DYNAMIC)
    assert chosen(table, 0.15) == {"robust": DYNAMIC, "fragile": INT8}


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


def test_a_large_error_points_to_the_budget():
    assert "--max-error" in str(
        jitcore.optimize(perceptron(), config=Config(weights="int4")).report
    )
