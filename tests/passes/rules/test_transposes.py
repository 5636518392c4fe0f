from tests.passes.rules.cases import fires, misses, suite

FIRST = "a = Transpose<perm = [1, 2, 0]>(x) "

CASES = [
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
