from tests.passes.rules.cases import fires, misses, suite

FLATTEN = "t = Transpose<perm = [0, 2, 3, 1]>(x) f = Reshape(t, #[-1, 24]) "

CASES = [
    fires("bias_into_gemm", "x[N,4]", "p = MatMul(x, #R(4,3)) y = Add(#R(3), p)", left="Gemm"),
    misses("bias_into_gemm", "x[M,4]", "p = MatMul(x, #R(4,3)) y = Add(p, #R(3,3))"),
    misses("bias_into_gemm", "x[N,S,4]", "p = MatMul(x, #R(4,3)) y = Add(p, #R(3))"),
    fires(
        "transpose_into_gemm",
        "x[4,N] z[M,4]",
        "a = Transpose(x) b = Transpose(z) y = MatMul(a, b)",
        left="Gemm",
    ),
    fires(
        "transpose_into_gemm",
        "x[N,4] z[4,M]",
        "b = Transpose(z) y = Gemm<transB = 1>(x, b)",
        left="Gemm",
    ),
    misses("transpose_into_gemm", "x[N,S,4] z[M,4]", "b = Transpose(z) y = MatMul(x, b)"),
    misses("transpose_into_gemm", "int32 x[4,N]", "a = Transpose(x) y = MatMul(a, x)"),
    fires(
        "transpose_into_weight",
        "x[N,2,3,4]",
        FLATTEN + "y = MatMul(f, #R(24,5))",
        left="Flatten MatMul",
    ),
    fires(
        "transpose_into_weight",
        "x[N,2,3,4]",
        FLATTEN + "y = Gemm<transB = 1>(f, #R(5,24))",
        left="Flatten Gemm",
    ),
    misses("transpose_into_weight", "x[N,4,3,4]", FLATTEN + "y = MatMul(f, #R(24,5))"),
]

test_rule = suite(CASES)
