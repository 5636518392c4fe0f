import numpy as np

import jitcore
from jitcore.graph.shapes import SHAPE_RULES
from tests.graphs import assert_same
from tests.passes.rules.cases import fires, graph, misses, suite
from tests.traps.kit import build

RULE = "transposes_through_region"
TO_LAST, TO_FIRST = "Transpose<perm = [0, 2, 3, 1]>", "Transpose<perm = [0, 3, 1, 2]>"
X = "x[N,4,4,4]"


def around(middle):
    return f"a = {TO_LAST}(x) {middle} y = {TO_FIRST}(b)"


def conv(source, result):
    """A convolution as a converted TensorFlow model has it."""
    return f"""{result}_in = {TO_FIRST}({source}) {result}_out = Conv({result}_in, #R(4,4,1,1))
        {result} = {TO_LAST}({result}_out) """


RESIDUAL = (
    conv("x", "c1")
    + "b1 = Add(c1, #R(4)) r1 = Relu(b1) "
    + conv("r1", "c2")
    + "s = Add(c2, r1) r2 = Relu(s) "
    + conv("r2", "c3")
    + "t = Add(c3, r2) y = ReduceMean<keepdims = 0>(t, #[1, 2])"
)
NORM = "m = ReduceMean(a, #[-1]) b = Sub(a, m)"
FIRST = "a = Transpose<perm = [1, 2, 0]>(x) "

CASES = [
    fires(RULE, X, RESIDUAL, left="Transpose Conv Relu Conv Add Relu Conv Add ReduceMean"),
    *(
        fires(RULE, X, around(middle), left=left)
        for middle, left in {
            "b = Mul(a, #R(4,1))": "Mul",
            "b = PRelu(a, #R(4))": "PRelu",
            "b = Softmax(a)": "Softmax",
            "b = Concat<axis = -1>(a, a)": "Concat",
            "b, c = Split<axis = 1>(a, #[1, 3])": "Split",
            "b = ReduceMax(a, #[1])": "ReduceMax",
            "b = ArgMax<axis = 3>(a)": "ArgMax",
            "b = Pad(a, #[0, 1, 2, 0, 0, 0, 1, 3], #2.0)": "Pad",
            "b = Pad(a, #[1, 2], #2.0, #[-1])": "Pad",
            "b = Slice(a, #[0, 1], #[1, 3])": "Slice",
            "b = Tile(a, #[1, 2, 1, 3])": "Tile",
            'b = Resize(a, "", #[1.0, 2.0, 3.0, 1.0])': "Resize",
        }.items()
    ),
    fires(
        RULE,
        X,
        f"a = {TO_LAST}(x) b = ReduceSum<keepdims = 0>(a, #[1]) y = Transpose<perm = [0, 2, 1]>(b)",
        left="ReduceSum",
    ),
    misses(RULE, X, around("b = Softmax<axis = 2>(a)"), 12),
    misses(RULE, X, around(NORM)),
    misses(RULE, X + " z[4]", around("b = Add(a, z)")),
    misses(RULE, X, around("b = CumSum(a, #1)")),
    misses(RULE, X, around("b = com.microsoft.Gelu(a)")),
    misses(RULE, X, f"a = {TO_LAST}(x) y = Relu(a)"),
    fires(RULE, X, around("b = Slice(a, s, e, s)"), left="Slice", s=np.int32([1]), e=np.int32([3])),
    fires(
        RULE, X, around("b = Slice(a, s, e)"), left="Slice", s=np.int32([0, 1]), e=np.int32([3, 3])
    ),
    fires(RULE, X, around("m = ReduceMax(a, #[0, 1, 2, 3]) b = Div(a, m)"), left="ReduceMax Div"),
    fires(
        "identity_transpose", "x[3,3]", "a = Transpose<perm = [0, 1]>(x) y = Trilu(a)", left="Trilu"
    ),
    misses("identity_transpose", "x[3,3]", "a = Transpose(x) y = Trilu(a)"),
    fires(
        "transpose_pair",
        "x[3,3,3]",
        FIRST + "b = Transpose<perm = [2, 0, 1]>(a) y = Trilu(b)",
        left="Trilu",
    ),
    fires("transpose_pair", "x[3,3,3]", FIRST + "y = Transpose(a)", left="Transpose"),
    misses("transpose_pair", "x[3,3,3]", FIRST + "b = Trilu(a) y = Transpose<perm = [2, 0, 1]>(b)"),
    fires("identity_transpose", "x[1,N,1]", "a = Transpose(x) y = Trilu(a)", left="Trilu"),
    misses("identity_transpose", "x[1,N,M]", "a = Transpose(x) y = Trilu(a)"),
]

test_rule = suite(CASES)


def test_a_reader_of_every_region_does_not_make_the_work_quadratic(monkeypatch):
    """The work is counted in the shapes that are inferred for Trilu."""
    inferred, infer = [], SHAPE_RULES["Trilu"]
    monkeypatch.setitem(SHAPE_RULES, "Trilu", lambda call: inferred.append(1) or infer(call))
    counts = []
    for layers in (10, 40):
        steps = (
            f"a{i} = Transpose(x{i}) b{i} = Sin(a{i}) "
            f"c{i} = Transpose(b{i}) x{i + 1} = Trilu(c{i}) "
            for i in range(layers)
        )
        taps = ", ".join(f"b{i}" for i in range(layers))
        body = "".join(steps) + f"s = SequenceConstruct({taps}) y = SequenceAt(s, i)"
        inferred.clear()
        jitcore.optimize(
            build(f"(float[3,3] x0, int64 i) => (float[3,3] y) {{ {body} }}", 18, 10), verify=False
        )
        counts.append(len(inferred))
    assert 0 < counts[1] < 5 * counts[0]


def test_two_regions_do_not_both_count_the_transposes_between_them():
    """An adaptive normalization. If each region counts the other's gain, neither stops."""
    turn = "Transpose<perm = [0, 2, 1]>"
    body = f"""u = Unsqueeze(s, #[2]) p, q = Split<axis = 1>(u, #[4, 4])
        gain = {turn}(p) shift = {turn}(q) n = LayerNormalization(x, #R(4))
        a = Add(gain, #1.0) b = Mul(a, n) c = Add(b, shift) d = Concat<axis = 2>(c, z)
        e = {turn}(d) y = MatMul(e, x) y2 = Transpose<perm = [1, 0, 2]>(d)"""
    model, runs = graph("x[1,S,4] s[1,8] z[1,S,2]", body)
    result = jitcore.optimize(model, verify=False)
    assert not result.report.rules_left_out
    assert_same(model, result.model, runs)
