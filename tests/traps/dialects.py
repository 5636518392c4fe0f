"""Traps: other element types, domains and opsets."""

import numpy as np

from tests.traps.kit import build, case, feeds, i64, rand


@case
def fp16_fold_overflows():
    """Multiplies float16 constants together, which overflows although the model never does."""
    model = build(
        """(float16[N,1,2,2] x) => (float16[N,1,2,2] y) {
        a = Conv(x, w)
        b = BatchNormalization(a, s, o, m, v)
        y = Neg(b)
    }""",
        w=np.float16([[[[300]]]]),
        s=np.float16([300]),
        o=np.float16([1]),
        m=np.float16([0]),
        v=np.float16([1]),
    )
    return model, feeds(x=[rand(n, 1, 2, 2, dtype=np.float16) / 100 for n in (1, 3)])


@case
def fp64_precision():
    """Computes folded float64 constants in float32, or fails on float64 Clip bounds."""
    model = build(
        """(double[N] x) => (double[N] y) {
        third = Div(one, three)
        a = Mul(x, third)
        b = Mul(a, nearly_one)
        c = Relu(b)
        y = Clip(c, minus, three)
    }""",
        one=np.float64(1),
        three=np.float64(3),
        minus=np.float64(-1),
        nearly_one=np.float64(1 + 3e-8),
    )
    return model, feeds(x=[np.float64([1, 8, -2]), rand(5, dtype=np.float64)])


@case
def string_tensors():
    """Compares or folds string constants through raw bytes, which they do not have."""
    model = build(
        """(int64[N] ids) => (string[N] y, string[N] z) {
        all = Concat<axis = 0>(first, second)
        y = Gather(all, ids)
        z = Gather(second, ids)
    }""",
        first=np.array(["ab", "c"], object),
        second=np.array(["a", "bç"], object),
    )
    return model, feeds(ids=[i64([0, 1]), i64([-1, -2, 0])])


@case
def sequences():
    """Tries to store a constant sequence as a tensor, and loses it."""
    model = build(
        """(float[2] x, int64 n) => (seq(float[2]) items, float[?] y) {
        none = SequenceEmpty<dtype = 1>()
        one = SequenceInsert(none, w)
        items = Loop(n, go, one) <
            body = b (int64 i, bool c, seq(float[2]) s) => (bool c2, seq(float[2]) s2) {
                c2 = Identity(c)
                s2 = SequenceInsert(s, x) }>
        y = ConcatFromSequence<axis = 0>(items)
    }""",
        go=True,
        w=rand(2),
    )
    return model, feeds(x=[(2,)] * 2, n=[1, 3])


@case
def contrib_ops():
    """Fails on operators without an ONNX schema, or drops their domain's import."""
    model = build(
        """(float[N,4] x) => (float[N,4] y) {
        k = com.microsoft.Gelu(b)
        p = com.microsoft.FusedMatMul<alpha = 0.5, transB = 1>(x, w)
        y = Add(p, k)
    }""",
        domains={"com.microsoft": 1},
        w=rand(4, 4),
        b=rand(4),
    )
    return model, feeds(x=[(1, 4), (3, 4)])


@case
def opset7_attributes():
    """Reads or writes inputs where opset 7 has attributes: Pad, Slice, Clip, Unsqueeze."""
    model = build(
        """(float[1,1,4,4] x) => (float[1,1,1,2,2,3] y) {
        p = Pad<pads = [0, 0, 1, 1, 0, 0, 1, 1], value = 2.0>(x)
        c = Conv(p, w)
        a = Slice<starts = [1], ends = [3], axes = [2]>(c)
        b = Slice<starts = [0], ends = [3], axes = [3]>(a)
        r = Relu(b)
        k = Clip<min = -1.0, max = 9.0>(r)
        u = Unsqueeze<axes = [0]>(k)
        v = Unsqueeze<axes = [0]>(u)
        y = Neg(v)
    }""",
        opset=7,
        ir=4,
        w=rand(2, 1, 3, 3),
    )
    return model, feeds(x=[(1, 1, 4, 4)] * 2)


@case
def opset12_fold_softmax():
    """Folds a constant Softmax by the rule of opset 13, although opset 12 flattens first."""
    model = build(
        """(float[2,3,4] x) => (float[2,3,4] y) {
        p = Softmax<axis = 1>(w)
        y = Add(x, p)
    }""",
        opset=12,
        ir=7,
        w=rand(2, 3, 4),
    )
    return model, feeds(x=[(2, 3, 4)] * 2)
