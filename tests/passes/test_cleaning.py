from tests.graphs import ops, rewrite
from tests.traps.kit import build, rand


def test_unused_nodes_weights_and_imports_go_at_every_depth():
    model = build(
        """(float[3] x, bool c) => (float[3] y) {
        only_for_dead = Mul(x, w)
        y = If(c) <
            then_branch = t () => (float[3] a) { dead = Sin(only_for_dead) a = Neg(x) },
            else_branch = e () => (float[3] b) { i = Identity(x) b = Abs(i) }>
    }""",
        domains={"unused": 1},
        w=rand(3),
        spare=rand(4),
    )
    result = rewrite(model, x=[(3,), (3,)], c=[True, False]).model
    assert ops(result) == ["If", "Neg", "Abs"]
    assert not result.graph.initializer
    assert [item.domain for item in result.opset_import] == [""]
