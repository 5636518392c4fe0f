from tests.passes.rules.cases import fires, misses, suite

TABLES = "t = Concat<axis = -1>(f, f) c = Cos(t) s = Sin(t) "
TURN = """a = Slice(x, #[0], #[4], #[3]) b = Slice(x, #[4], #[99], #[3]) n = Neg(b)
    r = Concat<axis = -1>(n, a) u = Mul(x, c) v = Mul(r, s) y = Add(u, v)"""
RULE, X = "rotary_embedding", "x[N,2,S,8] "
SPLIT = """a = Reshape(x, #[0, 0, 4, 8]) b = Transpose<perm = [0, 2, 1, 3]>(a)
    y = RotaryEmbedding(b, c, s)"""


def tables(steps, axis=-1):
    """Tables whose angles `t` are made by `steps` from `d`, which is f twice."""
    return f"d = Concat<axis = {axis}>(f, f) {steps} c = Cos(t) s = Sin(t) " + TURN


CASES = [
    fires(RULE, X + "f[4,S]", tables("t = Transpose(d)", axis=0), 23),
    misses(RULE, "x[N,2,8,8] f[8,4]", tables("t = Transpose(d)"), 23),
    fires(RULE, X + "f[S,4]", tables("e = Mul(d, #0.5) t = Unsqueeze(e, #[0])"), 23),
    misses(RULE, X + "f[S,4]", tables("t = Mul(d, #R(8))"), 23),
    fires(RULE, "x[N,2,3,8] f[9,4]", tables("t = Slice(d, #[2], #[5], #[0])"), 23),
    misses(RULE, X + "f[S,5]", tables("t = Slice(d, #[0], #[8], #[1])"), 23),
    fires(RULE, "x[N,2,3,8] f[9,4]", tables("t = Gather(d, #[4, 0, 7])"), 23),
    misses(RULE, X + "f[S,4]", tables("t = Gather<axis = 1>(d, #[1, 0, 2, 3, 4, 5, 6, 7])"), 23),
    misses(RULE, "x[N,2,3,8] f[6,2]", tables("t = Reshape(d, #[3, 8])"), 23),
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
