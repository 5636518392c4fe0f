from tests.passes.rules.cases import fires, misses, suite

ROOT = """p = Pow(d, #2.0) v = ReduceMean(p, #[-1]) e = Add(v, #0.01) r = Sqrt(e)"""
UNIT = f"m = ReduceMean(x, #[-1]) d = Sub(x, m) {ROOT} u = Div(d, r) "
LAYER = UNIT + "s = Mul(u, #R(4)) y = Add(s, #R(4))"
RMS = f"{ROOT} i = Reciprocal(r) u = Mul(d, i) y = Mul(#R(4), u)"

CASES = [
    fires("normalization", "x[N,4,4]", LAYER, left="LayerNormalization"),
    fires(
        "normalization",
        "x[N,4,4]",
        LAYER.replace("#[-1]", "#[2, 1]").replace("R(4)", "R(4,4)"),
        left="LayerNormalization",
    ),
    fires("normalization", "d[N,S,4]", RMS, 23, "RMSNormalization"),
    misses("normalization", "d[N,S,4]", RMS, 22),
    misses("normalization", "x[N,4,4]", LAYER.replace("#[-1]", "#[1]"), 23),
    misses("normalization", "x[N,4,4]", LAYER.replace("#[-1]", "#[1]", 1)),
    misses("normalization", "x[4,4]", LAYER.replace("ReduceMean", "ReduceMean<keepdims = 0>"), 23),
    misses("normalization", "x[N,4]", LAYER.replace("#2.0", "#4.0"), 23),
    misses("normalization", "x[N,4]", LAYER + " y2 = Neg(r)", 23),
    fires(
        "gain_into_normalization", "x[N,4]", UNIT + "y = Mul(#R(4), u)", left="LayerNormalization"
    ),
    misses("gain_into_normalization", "x[N,4,4]", UNIT + "y = Mul(u, #R(4,1))"),
    misses(
        "gain_into_normalization", "x[N,4]", "u = LayerNormalization(x, #R(4)) y = Mul(u, #R(4))"
    ),
    fires(
        "bias_into_normalization", "x[N,4]", "u = LayerNormalization(x, #R(4)) y = Add(#R(4), u)"
    ),
    misses(
        "bias_into_normalization",
        "x[N,4]",
        "u = LayerNormalization(x, #R(4), #R(4)) y = Add(#R(4), u)",
    ),
]

test_rule = suite(CASES)
