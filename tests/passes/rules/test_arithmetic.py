from tests.passes.rules.cases import fires, misses, suite

CASES = [
    fires("cast_chain", "x[N]", "a = Cast<to = 11>(x) b = Cast<to = 1>(a) y = Sin(b)", left="Sin"),
    fires("cast_chain", "bool x[N]", "a = Cast<to = 7>(x) y = Cast<to = 1>(a)", left="Cast"),
    misses("cast_chain", "x[N]", "a = Cast<to = 10>(x) y = Cast<to = 1>(a)"),
    misses("cast_chain", "int64 x[N]", "a = Cast<to = 11>(x) y = Cast<to = 7>(a)"),
    misses("cast_chain", "int8 x[N]", "a = Cast<to = 2>(x) y = Cast<to = 6>(a)"),
    fires("times_reciprocal", "x[N] z[1]", "r = Div(#1.0, z) y = Mul(r, x)", left="Div"),
    misses("times_reciprocal", "x[N] z[1]", "r = Div(#[[1.0]], z) y = Mul(r, x)"),
    fires("scalar_factors", "x[N]", "a = Mul(#3.0, x) y = Div(a, #7.0)", left="Mul"),
    misses("scalar_factors", "int64 x[S]", "a = Div(x, #2) y = Mul(a, #2)"),
    misses("scalar_factors", "x[S]", "a = Mul(x, #3e38) y = Mul(a, #1e-38)"),
    fires("where_not", "bool c[S] x[S]", "n = Not(c) y = Where(n, x, #1.0)", left="Where"),
    misses("where_not", "bool c[S] x[S]", "y2 = Not(c) y = Where(y2, x, #1.0)"),
    fires("clip_chain", "x[S,9]", "a = Relu(x) y = Clip(a, #-1.0, #1.0)", left="Clip"),
    fires("clip_chain", "x[S,9]", "a = Clip(x, #-2.0, #-1.0) y = Relu(a)", left="Clip"),
    misses("clip_chain", "x[S,9]", "a = Relu(x) y = Clip(a, #2.0, #1.0)"),
]

test_rule = suite(CASES)
