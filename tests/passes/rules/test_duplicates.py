import numpy as np

import jitcore
from tests.graphs import run
from tests.passes.rules.cases import fires, misses, suite
from tests.traps.kit import build, rand

W = rand(40, 24)
BRANCHES = """y = If(c) <then_branch = t () => (float[] a) { p = Sin(x) a = Abs(p) },
                         else_branch = e () => (float[] b) { q = Sin(x) b = Neg(q) }>"""

CASES = [
    fires("equal_constants", "x[N]", "a = Max(x, #2.0) y = Pow(a, #2.0)"),
    misses("equal_constants", "x[N]", "y = Div(#0.0, x) y2 = Div(#-0.0, x)"),
    fires("equal_weights", "x[N,40] z[M,40]", "y = MatMul(x, u) y2 = MatMul(z, v)", u=W, v=W),
    fires(
        "equal_weights",
        "x[N,S,24] int64 i[N]",
        "y2 = Gather(u, i) y = MatMul(x, v)",
        left="Transpose Gather MatMul",
        v=W.T,
        u=W,
    ),
    misses(
        "equal_weights",
        "x[N,40] z[M,24]",
        "y = MatMul(x, u) y2 = MatMul(z, v)",
        u=W,
        v=W.reshape(24, 40),
    ),
    misses(
        "equal_weights", "x[N,40]", "y = MatMul(x, u) y2 = MatMul(x, v)", u=W, v=W + (W[30, 2] == W)
    ),
    fires(
        "common_subexpressions",
        "x[N] z[N]",
        "a = Add(x, z) b = Add(z, x) y = Max(a, b)",
        left="Add Max",
    ),
    fires(
        "common_subexpressions",
        "x[N,S] z[S,N]",
        """s = Shape(x) a = Gather(s, #0)
        t = Shape(z) b = Gather(t, #1) y = Add(a, b)""",
        left="Shape Gather Add",
    ),
    fires(
        "common_subexpressions", "x[N] bool c[]", "y2 = Sin(x) " + BRANCHES, left="Sin If Abs Neg"
    ),
    misses("common_subexpressions", "x[N] bool c[]", BRANCHES + " y2 = Sin(x)"),
    misses("common_subexpressions", "x[N] z[N]", "a = Sub(x, z) b = Sub(z, x) y = Max(a, b)"),
    misses("common_subexpressions", "x[N]", "y = Elu<alpha = 0.5>(x) y2 = Elu<alpha = 0.6>(x)"),
]

test_rule = suite(CASES)


def test_equal_sequences_that_are_outputs_both_stay():
    """Identity takes sequences only since opset 14, and never a sequence of maps."""
    outputs = "seq(float[2]) y, seq(float[2]) z"
    body = "y = SequenceConstruct(x) z = SequenceConstruct(x)"
    result = jitcore.optimize(
        build(f"(float[2] x) => ({outputs}) {{ {body} }}", 11, 8), verify=False
    )
    x = np.float32([1, 2])
    np.testing.assert_array_equal(run(result.model, {"x": x}), [[x], [x]])
