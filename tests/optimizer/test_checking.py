import pytest

import jitcore
from jitcore.graph.engine import RuleSet
from jitcore.passes import rules
from tests.graphs import ops
from tests.optimizer.test_pipeline import network


def relu_does_nothing(node, g):
    return node.inputs[0]


def relu_breaks_down(node, g):
    return node.inputs[7]


@pytest.mark.parametrize("config", [jitcore.Config(), jitcore.Config(weights="int8")])
@pytest.mark.parametrize(
    ("rule", "cause"),
    [(relu_does_nothing, "changed the results"), (relu_breaks_down, "IndexError")],
)
def test_a_faulty_rule_is_found_left_out_and_named(monkeypatch, rule, cause, config):
    monkeypatch.setattr(rules, "FUSION", RuleSet(rules.FUSION))
    rules.FUSION.on("Relu")(rule)
    result = jitcore.optimize(network(), config=config)
    assert ops(result.model)[-2:] == ["Conv", "Relu"]
    assert result.report.verification.verified
    assert list(result.report.to_dict()["rules_left_out"]) == [rule.__name__]
    assert f"The rule {rule.__name__} was left out" in str(result.report)
    assert cause in str(result.report)
