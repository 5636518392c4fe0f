from tests.passes.rules.cases import fires, misses, suite

TABLES = "t = Concat<axis = -1>(f, f) c = Cos(t) s = Sin(t) "
TURN = """a = Slice(x, #[0], #[4], #[3]) b = Slice(x, #[4], #[99], #[3]) n = Neg(b)
    r = Concat<axis = -1>(n, a) u = Mul(x, c) v = Mul(r, s) y = Add(u, v)"""
RULE, X = "rotary_embedding", "x[N,2,S,8] "
SPLIT = """a = Reshape(x, #[0, 0, 4, 8]) b = Transpose<perm = [0, 2, 1, 3]>(a)
    y = RotaryEmbedding(b, c, s)"""

CASES = [
    fires(RULE, X + "f[N,1,S,4]", TABLES + TURN, 23),
    fires(RULE, X + "f[S,4]", TABLES + TURN, 23),
    misses(RULE, X + "f[S,4]", TABLES + TURN, 22),
    misses(RULE, X + "c[S,8] s[S,8]", TURN, 23),
    misses(RULE, X + "f[S,4] g[S,4]", TABLES.replace("f, f", "f, g") + TURN, 23),
    misses(RULE, X + "f[N,2,S,4]", TABLES + TURN, 23),
    misses(RULE, X + "f[S,4]", TABLES + TURN.replace("(n, a)", "(a, n)"), 23),
    misses(
        RULE,
        X + "f[S,4]",
        TABLES + TURN.replace("Neg(b)", "Neg(a)").replace("(n, a)", "(n, b)"),
        23,
    ),
    fires(
        "rotary_before_split",
        "x[N,S,32] c[N,S,4] s[N,S,4]",
        SPLIT,
        23,
        "RotaryEmbedding Reshape Transpose",
    ),
    misses("rotary_before_split", "x[N,S,32] c[N,S,4] s[N,S,4]", SPLIT + " y2 = Neg(b)", 23),
]

test_rule = suite(CASES)
