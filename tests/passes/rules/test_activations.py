from tests.passes.rules.cases import fires, misses, suite

ERF = "a = Div(x, #1.4142135) b = Erf(a) c = Add(b, #1.0) d = Mul(x, c) y = Mul(d, #0.5)"
TANH = """h = Mul(x, #0.5) p = Pow(x, #3.0) q = Mul(p, #0.044715) r = Add(x, q)
    s = Mul(r, #0.7978846) t = Tanh(s) u = Add(t, #1.0) y = Mul(h, u)"""
FAST = """h = Mul(x, #0.5) a = Mul(x, #0.7978846) p = Mul(#0.044715, x) q = Mul(p, x)
    r = Add(q, #1.0) s = Mul(a, r) t = Tanh(s) u = Add(t, #1.0) y = Mul(h, u)"""
SWISH = "a = Add(x, #3.0) b = Clip(a, #0.0, #6.0) c = Mul(x, b) y = Div(c, #6.0)"

CASES = [
    *(fires("gelu", "x[S,9]", body, 20, "Gelu") for body in (ERF, TANH, FAST)),
    misses("gelu", "x[S,9]", ERF, 19),
    misses("gelu", "x[S,9]", ERF.replace("1.4142135", "1.4142"), 20),
    misses("gelu", "x[S,9]", ERF.replace("#0.5", "#[[[0.5]]]"), 20),
    misses("gelu", "x[S,9] z[S,9]", ERF.replace("Mul(x, c)", "Mul(z, c)"), 20),
    misses("gelu", "x[S,9]", ERF + " y2 = Neg(b)", 20),
    misses("gelu", "x[S,9]", TANH.replace("#3.0", "#2.0"), 20),
    misses("gelu", "x[S,9]", TANH.replace("0.044715", "0.0447"), 20),
    misses(
        "factor_into_later_layer", "x[S,9]", ERF.replace("y =", "e =") + " y = MatMul(e, #R(9,2))"
    ),
    fires("hard_swish", "x[S,9]", SWISH, left="HardSwish"),
    fires(
        "hard_swish",
        "x[S,9]",
        "a = HardSigmoid<alpha = 0.16666667>(x) y = Mul(a, x)",
        left="HardSwish",
    ),
    misses("hard_swish", "x[S,9]", "a = HardSigmoid(x) y = Mul(a, x)"),
    misses("hard_swish", "x[S,9]", SWISH.replace("#0.0, #6.0", "#0.0, #5.0")),
]

test_rule = suite(CASES)
