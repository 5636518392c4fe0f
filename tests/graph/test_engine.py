import pytest

from jitcore.graph.engine import RuleFault, RuleSet
from jitcore.io.writing import to_proto
from tests.graphs import editor_of, ops
from tests.traps.kit import build, f32


def editor():
    model = build("(float[2] x) => (float[2] y) { a = local.Neg(x) y = Neg(a) }")
    return editor_of(model)


def test_what_a_rule_builds_and_abandons_is_removed():
    rules, g = RuleSet(), editor()

    @rules.on("Neg")
    def hesitates(node, g):
        g.op("Add", node.inputs[0], f32(1))

    assert not rules.apply(g)
    g.finish()
    assert ops(to_proto(g.model)) == ["Neg", "Neg"]
    assert not g.model.graph.initializers


def test_rules_see_only_the_standard_domain_and_can_be_disabled():
    rules, g = RuleSet(), editor()

    @rules.on("Neg")
    def to_abs(node, g):
        return g.op("Abs", node.inputs[0])

    assert not rules.apply(g, disabled={"to_abs"})
    assert rules.apply(g) == {"to_abs": 1}
    assert ops(to_proto(g.model)) == ["Neg", "Abs"]
    assert g.model.graph.outputs[0].name == "y"


@pytest.mark.parametrize("order", [("Abs", "Exp"), ("Exp", "Abs")])
def test_the_order_of_the_parts_decides_between_two_rules(order):
    parts, g = {"Abs": RuleSet(), "Exp": RuleSet()}, editor()
    parts["Abs"].on("Neg")(lambda node, g: g.op("Abs", node.inputs[0]))
    parts["Exp"].on("Neg")(lambda node, g: g.op("Exp", node.inputs[0]))
    RuleSet(*(parts[name] for name in order)).apply(g)
    assert ops(to_proto(g.model)) == ["Neg", order[0]]


def test_a_loop_is_detected():
    rules = RuleSet()

    @rules.on("Neg")
    def forever(node, g):
        return g.op("Neg", node.inputs[0])

    with pytest.raises(RuleFault, match="forever"):
        rules.apply(editor())


def test_a_slow_loop_in_a_large_graph_is_detected_early():
    chain = " ".join(f"x{i + 1} = Neg(x{i})" for i in range(50))
    model = build(f"(float[2] x0) => (float[2] x50) {{ {chain} }}")
    rules, rounds = RuleSet(), []

    @rules.sweep
    def once_a_round(g):
        rounds.append(g)
        return 1

    with pytest.raises(RuleFault, match="once_a_round"):
        rules.apply(editor_of(model))
    assert len(rounds) < 100
