"""Traps: fusions that look valid and are not."""

import numpy as np

from tests.traps.kit import bn, build, case, f32, feeds, i64, rand


@case
def conv_bn_shared_weight():
    """Folds a BatchNorm into a weight that another Conv also uses."""
    model = build(
        """(float[N,2,5,5] x, float[N,2,5,5] z) => (float[N,4,3,3] y) {
        a = Conv(x, w, b)
        normed = BatchNormalization<epsilon = 0.1>(a, s, o, m, v)
        plain = Conv(z, w, b)
        y = Sub(normed, plain)
    }""",
        w=rand(4, 2, 3, 3),
        b=rand(4),
        **bn(4),
    )
    shapes = [(1, 2, 5, 5), (2, 2, 5, 5)]
    return model, feeds(x=shapes, z=shapes)


@case
def gemm_alpha_beta_bn():
    """Folds a BatchNorm into a Gemm as if alpha, beta and transB had their defaults."""
    model = build(
        """(float[N,4] x) => (float[N,4] y) {
        a = Gemm<alpha = 0.5, beta = 3.0, transB = 1>(x, w, c)
        b = BatchNormalization(a, s, o, m, v)
        y = Neg(b)
    }""",
        w=rand(4, 4),
        c=rand(4),
        **bn(4),
    )
    return model, feeds(x=[(2, 4), (5, 4)])


@case
def intermediate_is_output():
    """Fuses across a value that is also a graph output."""
    model = build(
        """(float[N,2,4,4] x, float[N,3] z)
            => (float[N,2,4,4] conv, float[N,2,4,4] y, float[N,3] product, float[N,3] sum) {
        conv = Conv(x, w)
        y = BatchNormalization(conv, s, o, m, v)
        product = MatMul(z, u)
        sum = Add(product, b)
    }""",
        w=rand(2, 2, 1, 1),
        u=rand(3, 3),
        b=rand(3),
        **bn(2),
    )
    return model, feeds(x=[(1, 2, 4, 4), (2, 2, 4, 4)], z=[(1, 3), (2, 3)])


@case
def matmul_add_not_gemm():
    """Makes a Gemm although the bias enlarges the product, which Gemm cannot do."""
    model = build(
        """(float[1,4] x) => (float[5,3] y) {
        p = MatMul(x, w)
        a = Add(p, b)
        y = Neg(a)
    }""",
        w=rand(4, 3),
        b=rand(5, 3),
    )
    return model, feeds(x=[(1, 4)] * 2)


@case
def integer_matmul_add():
    """Makes an integer Gemm, which onnxruntime has no kernel for."""
    model = build(
        """(int32[2,2] x) => (int32[2,2] y) {
        p = MatMul(x, w)
        a = Add(p, b)
        y = Neg(a)
    }""",
        w=np.int32([[1, 2], [3, 4]]),
        b=np.int32([5, 6]),
    )
    return model, feeds(x=[np.int32([[1, 0], [2, 3]]), np.int32([[-4, 5], [6, 7]])])


@case
def pad_nonzero_conv():
    """Moves padding with a non-zero value, or by reflection, into a Conv that pads with zeros."""
    model = build(
        """(float[N,1,4,4] x) => (float[N,2,4,4] y) {
        filled = Pad(x, pads, fill)
        a = Conv(filled, w)
        mirrored = Pad<mode = "reflect">(x, pads)
        b = Conv(mirrored, w)
        y = Add(a, b)
    }""",
        pads=i64([0, 0, 1, 1] * 2),
        fill=f32(1.5),
        w=rand(2, 1, 3, 3),
    )
    return model, feeds(x=[(1, 1, 4, 4), (2, 1, 4, 4)])


@case
def pad_conv_auto_pad():
    """Writes explicit pads on a Conv that uses auto_pad."""
    model = build(
        """(float[N,1,4,4] x) => (float[N,2,6,6] y) {
        p = Pad(x, pads)
        a = Conv<auto_pad = "SAME_UPPER">(p, w)
        y = Neg(a)
    }""",
        pads=i64([0, 0, 1, 1] * 2),
        w=rand(2, 1, 3, 3),
    )
    return model, feeds(x=[(1, 1, 4, 4), (2, 1, 4, 4)])


@case
def pad_zero_maxpool():
    """Moves zero padding into a MaxPool, where padding never wins."""
    model = build(
        """(float[N,1,4,4] x) => (float[N,1,3,3] y) {
        p = Pad(x, pads)
        a = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(p)
        y = Neg(a)
    }""",
        pads=i64([0, 0, 1, 1] * 2),
    )
    return model, feeds(x=[-np.abs(rand(1, 1, 4, 4)), (2, 1, 4, 4)])


@case
def layernorm_other_axis():
    """Fuses a normalization over the middle axis into LayerNormalization."""
    model = build(
        """(float[N,4,4] x) => (float[N,4,4] y) {
        mean = ReduceMean<axes = [1]>(x)
        d = Sub(x, mean)
        sq = Pow(d, two)
        var = ReduceMean<axes = [1]>(sq)
        safe = Add(var, eps)
        std = Sqrt(safe)
        unit = Div(d, std)
        scaled = Mul(unit, g)
        y = Add(scaled, b)
    }""",
        opset=17,
        two=f32(2),
        eps=f32(1e-5),
        g=rand(4),
        b=rand(4, seed=1),
    )
    return model, feeds(x=[(1, 4, 4), (3, 4, 4)])


@case
def gelu_other_constant():
    """Fuses the operators of Gelu without checking that the divisor is the root of two."""
    model = build(
        """(float[N,4] x) => (float[N,4] y) {
        a = Div(x, divisor)
        b = Erf(a)
        c = Add(b, one)
        d = Mul(x, c)
        e = Mul(d, half)
        y = Neg(e)
    }""",
        opset=20,
        ir=9,
        divisor=f32(1.5),
        one=f32(1),
        half=f32(0.5),
    )
    return model, feeds(x=[(2, 4), (5, 4)])


@case
def argmax_after_monotone():
    """Removes a Softmax before an ArgMax over a different axis, or a Relu that creates ties."""
    model = build("""(float[N,5] x) => (int64[N] y, int64[N] z) {
        p = Softmax<axis = 0>(x)
        y = ArgMax<axis = 1, keepdims = 0>(p)
        r = Relu(x)
        z = ArgMax<axis = 1, keepdims = 0>(r)
    }""")
    return model, feeds(x=[(8, 5), -np.abs(rand(6, 5))])
