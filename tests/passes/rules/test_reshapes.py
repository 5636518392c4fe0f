from tests.passes.rules.cases import fires, misses, suite

TURN = "a = Reshape(x, #[-1, 4, 5]) b = Transpose<perm = [0, 2, 1]>(a) "
FLAT = "s = Shape<end = 2>(x) t = Concat<axis = 0>(s, #[3]) a = Reshape(x, #[-1, 4]) "

CASES = [
    fires(
        "reshape_chain",
        "x[N,6]",
        "a = Unsqueeze(x, #[1]) y = Reshape(a, #[0, 2, 3])",
        left="Reshape",
    ),
    fires(
        "reshape_chain",
        "x[N,S]",
        "a = Unsqueeze(x, #[0]) y = Unsqueeze(a, #[-1])",
        left="Unsqueeze",
    ),
    fires(
        "reshape_chain",
        "x[N,1,1,4]",
        "a = Transpose<perm = [0, 3, 1, 2]>(x) y = Flatten(a)",
        left="Squeeze",
    ),
    misses("reshape_chain", "x[N,2,1,4]", "a = Transpose<perm = [0, 3, 1, 2]>(x) y = Flatten(a)"),
    misses("reshape_chain", "x[N,S,M]", "a = Unsqueeze(x, #[0]) y = Reshape(a, #[0, 0, -1])"),
    fires(
        "unsqueeze_chain",
        "x[N]",
        """u = com.microsoft.Gelu(x)
        a = Unsqueeze(u, #[1]) y = Unsqueeze(a, #[0, 2])""",
        left="Gelu Unsqueeze",
    ),
    misses(
        "unsqueeze_chain",
        "x[N]",
        "u = com.microsoft.Gelu(x) a = Unsqueeze(u, #[-1]) y = Unsqueeze(a, #[0])",
    ),
    fires(
        "reshapes_around_transpose",
        "x[N,3,4,5]",
        TURN + "y = Reshape(b, #[-1, 3, 5, 4])",
        left="Transpose",
    ),
    misses("reshapes_around_transpose", "x[N,3,5,4]", TURN + "y = Reshape(b, #[-1, 3, 4, 5])"),
    fires(
        "expand_before_broadcast", "x[N,4] z[N,1]", "a = Expand(z, #[4]) y = Mul(x, a)", left="Mul"
    ),
    misses("expand_before_broadcast", "x[N,M] z[N,1]", "a = Expand(z, #[3]) y = Mul(x, a)"),
    fires(
        "reshapes_around_gemm",
        "x[N,S,4]",
        FLAT + "b = Gemm(a, #R(4,3), #R(3)) y = Reshape(b, t)",
        left="MatMul Add",
    ),
    misses(
        "reshapes_around_gemm",
        "x[N,S,4]",
        FLAT + "b = Gemm<alpha = 2.0>(a, #R(4,3)) y = Reshape(b, t)",
    ),
    misses(
        "reshapes_around_gemm",
        "x[2,3,4]",
        "a = Reshape(x, #[6, 4]) b = Gemm(a, #R(4,3), #R(6,3)) y = Reshape(b, #[2, 3, 3])",
    ),
    fires(
        "unit_axes_around_transpose",
        "x[N,S,4]",
        "a = Unsqueeze(x, #[-3]) b = Transpose(a) y = Squeeze(b, #[-2])",
        left="Transpose",
    ),
    misses(
        "unit_axes_around_transpose",
        "x[1,S,4]",
        "a = Unsqueeze(x, #[2]) b = Transpose(a) y = Squeeze(b, #[3])",
    ),
]

test_rule = suite(CASES)
