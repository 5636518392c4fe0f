from tests.passes.rules.cases import fires, misses, suite

HEADS = "q[N,4,S,8] k[N,4,S,8] v[N,4,S,8]"
SCORES = "t = Transpose<perm = [0, 1, 3, 2]>(k) p = MatMul(q, t) s = Div(p, #2.5) "
END = " w = Softmax(m) y = MatMul(w, v)"
PLAIN = SCORES + "w = Softmax(s) y = MatMul(w, v)"
GUARDED = " u = Softmax(m) n = IsNaN(u) w = Where(n, #0.0, u) y = MatMul(w, v)"
LOWEST = "#-3.4028234663852886e38"
CORE = " y = Attention(q, k, v)"
CACHE = "q[N,4,S,8] a[N,4,S,8] b[N,4,S,8] pk[N,4,P,8] pv[N,4,P,8]"
JOIN = "y2 = Concat<axis = 2>(pk, a) y3 = Concat<axis = -2>(pv, b) "


def repeated(name, axis):
    sizes = [1, 1, 1, 1, 1]
    sizes[axis] = 2
    return f"""{name}1 = Unsqueeze({name}0, #[{axis}]) {name}2 = Expand({name}1, #{sizes})
        {name} = Reshape({name}2, #[0, 4, 5, 8]) """


def split(name, perm="[0, 2, 1, 3]"):
    return f"{name}1 = Reshape({name}0, #[0, 0, 4, 8]) {name} = Transpose<perm = {perm}>({name}1) "


GROUPS = "q[N,4,S,8] k0[N,2,5,8] v0[N,2,5,8]"
MERGED = "q0[N,4,32] k0[N,4,32] v0[N,4,32]"
MERGE = "o = Attention(q, k, v) r = Transpose<perm = [0, 2, 1, 3]>(o) y = Reshape(r, #[0, 0, 32])"

CASES = [
    fires("attention", HEADS, PLAIN, 23, "Attention"),
    fires("attention", HEADS + " z[N,1,1,S]", SCORES + "m = Add(z, s)" + END, 23),
    fires("attention", HEADS + " z[S]", SCORES + "m = Add(z, s)" + END, 23),
    # These masks cover whole rows, which each form treats in its own way.
    fires(
        "attention",
        HEADS + " bool c[N,1,S,1]",
        SCORES + f"z = Where(c, #0.0, {LOWEST}) m = Add(s, z)" + END,
        23,
    ),
    fires(
        "attention",
        HEADS + " bool c[N,1,S,1]",
        SCORES + "z = Where(c, #0.0, #-inf) m = Add(s, z)" + GUARDED,
        23,
    ),
    fires(
        "attention",
        HEADS + " bool c[S,1] z[N,4,S,S]",
        SCORES + f"f = Where(c, {LOWEST}, s) m = Add(f, z)" + END,
        23,
    ),
    misses("attention", HEADS, PLAIN, 22),
    misses("attention", HEADS, PLAIN.replace("Softmax", "Softmax<axis = 2>"), 23),
    misses("attention", HEADS, PLAIN + " y2 = Neg(w)", 23),
    misses("attention", HEADS, PLAIN.replace("#2.5", "#R(4,1,1)"), 23),
    misses("attention", HEADS.replace("q[N", "q[1"), PLAIN, 23),
    misses("attention", HEADS + " z[2,1,1,1,S]", SCORES + "m = Add(s, z)" + END, 23),
    misses("attention", HEADS + " bool c[S,1]", SCORES + "m = Where(c, #-10000.0, s)" + END, 23),
    misses("attention", HEADS + " z[S]", SCORES + "f = Add(s, z) m = Mul(f, #2.0)" + END, 23),
    fires("grouped_heads", GROUPS, repeated("k", 2) + repeated("v", 2) + CORE, 23, "Attention"),
    misses("grouped_heads", GROUPS, repeated("k", 1) + repeated("v", 1) + CORE, 23),
    fires("key_value_cache", CACHE, JOIN + "y = Attention(q, y2, y3)", 23, "Attention"),
    misses("key_value_cache", CACHE, JOIN + "y = Attention<is_causal = 1>(q, y2, y3)", 23),
    misses("key_value_cache", CACHE, JOIN + "e = Sin(y2) y = Attention(e, y2, y3)", 23),
    fires("merged_heads", MERGED, split("q") + split("k") + split("v") + MERGE, 23, "Attention"),
    misses(
        "merged_heads", MERGED, split("q") + split("k") + split("v", "[0, 1, 2, 3]") + MERGE, 23
    ),
    misses("key_value_cache", CACHE, JOIN + "y = Attention(y2, y2, y3)", 23),
    misses(
        "attention",
        "q[N,2,S,4] k[N,2,4,1] v[N,2,6,3] m[S,6]",
        "s = MatMul(q, k) a = Add(s, m) w = Softmax(a) y = MatMul(w, v)",
        23,
    ),
]

test_rule = suite(CASES)
