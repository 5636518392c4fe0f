import numpy as np

from tests.passes.rules.cases import fires, misses, suite
from tests.traps.kit import bn

NORM = " y = BatchNormalization<epsilon = 0.1>(a, s, o, m, v)"
CONV = "a = Conv<group = 2>(x, #R(4,2,1,1), #R(4))"
UP = "a = ConvTranspose<group = 2>(x, #R(4,2,2,2))"
GEMM = "a = Gemm<alpha = 0.5, beta = 2.0, transB = 1>(x, #R(4,4), #R(4))"
LINEAR = "p = MatMul(x, #R(4,4)) a = Add(#R(4), p)"
IMAGE = "x[N,4,4,4]"

CASES = [
    fires("batch_norm_into_layer", IMAGE, CONV + NORM, left="Conv", **bn(4)),
    fires("batch_norm_into_layer", IMAGE, UP + NORM, left="ConvTranspose", **bn(4)),
    fires("batch_norm_into_layer", "x[N,4]", GEMM + NORM, left="Gemm", **bn(4)),
    fires("batch_norm_into_layer", "x[N,4]", "a = MatMul(x, #R(4,4))" + NORM, left="Gemm", **bn(4)),
    misses("batch_norm_into_layer", "x[N,4,4]", LINEAR + NORM, **bn(4)),
    misses("batch_norm_into_layer", IMAGE, CONV + NORM + " y2 = Neg(a)", **bn(4)),
    fires(
        "constant_into_layer",
        IMAGE,
        CONV + " b = Mul(a, #R(4,1,1)) y = Sub(#R(1,4,1,1), b)",
        left="Conv",
    ),
    fires(
        "constant_into_layer",
        IMAGE,
        UP + " b = Div(a, #R(4,1,1)) y = Add(b, #2.0)",
        left="ConvTranspose",
    ),
    fires(
        "constant_into_layer",
        "x[N,4]",
        GEMM + " b = Mul(a, #R(4)) y = Sub(b, #R(1,4))",
        left="Gemm",
    ),
    fires("constant_into_layer", "x[N,S,4]", LINEAR + " y = Mul(a, #R(4))", left="MatMul Add"),
    fires(
        "constant_into_layer",
        IMAGE,
        "a = BatchNormalization(x, s, o, m, v) y = Mul(a, #R(4,1,1))",
        left="BatchNormalization",
        **bn(4),
    ),
    misses("constant_into_layer", IMAGE, CONV + " y = Mul(a, #R(4))"),
    misses("constant_into_layer", IMAGE, CONV + " y = Add(a, #R(1,1,1,1,1))"),
    misses("constant_into_layer", IMAGE, CONV + " y = Div(#2.0, a)"),
    misses("constant_into_layer", IMAGE, CONV + " y = Div(a, #0.0)"),
    misses("constant_into_layer", "x[4,4]", GEMM + " y = Mul(a, #R(4,1))"),
    fires(
        "factor_into_earlier_layer",
        "x[N,S,4]",
        LINEAR + " t = Transpose(a) y = Mul(t, #0.3)",
        left="MatMul Add Transpose",
    ),
    misses(
        "factor_into_earlier_layer", "x[N,S,4]", LINEAR + " y2 = Transpose(a) y = Mul(y2, #0.3)"
    ),
    fires(
        "factor_into_later_layer",
        IMAGE,
        "a = Div(x, #3.0) y = Conv<pads = [1,1,1,1]>(a, #R(2,4,3,3), #R(2))",
        left="Conv",
    ),
    misses("factor_into_later_layer", IMAGE, "a = Mul(x, #R(4)) y = Conv(a, #R(2,4,3,3))"),
    misses(
        "constant_into_layer",
        "x[N]",
        "a = BatchNormalization(x, #[2.0], #[1.0], #[0.5], #[2.0]) y = Mul(a, #3.0)",
    ),
    misses(
        "constant_into_layer",
        "x[N,2]",
        "a = BatchNormalization(x, s, s, #[0.5, 1.0], #[2.0, 1.0]) y = Mul(a, #3.1234)",
        s=np.float16([1.1, 2.3]),
    ),
]

test_rule = suite(CASES)
