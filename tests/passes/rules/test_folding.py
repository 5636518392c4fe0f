from tests.passes.rules.cases import fires, misses, suite

CASES = [
    fires("constant_to_initializer", "x[N]", "c = Constant<value_float = 2.0>() y = Max(x, c)"),
    misses("constant_to_initializer", "x[N]", "y = Constant<value_float = 2.0>()"),
    fires(
        "decided_branch",
        "x[N,3]",
        """s = Shape<start = 1>(x) c = Equal(s, #[3])
        y = If(c) <then_branch = t () => (float[] a) { a = Sin(x) },
                   else_branch = e () => (float[] b) { b = Cos(x) }>""",
        left="Sin",
    ),
    misses(
        "decided_branch",
        "x[N,3]",
        """s = Shape<end = 1>(x) c = Equal(s, #[3])
        y = If(c) <then_branch = t () => (float[] a) { a = Sin(x) },
                   else_branch = e () => (float[] b) { b = Cos(x) }>""",
    ),
    fires("known_elements", "x[N,3]", "s = Shape(x) y = Less(s, #0)", left=""),
    misses("known_elements", "x[N,3]", "s = Shape(x) y = Less(s, #3)"),
    fires(
        "constant_inputs",
        "x[1,1,3,3]",
        'r = Resize<mode = "cubic">(#R(1,1,7,7), "", "", #[1,1,3,3]) y = Add(x, r)',
        left="Add",
    ),
    misses("constant_inputs", "x[1]", "r = Tile(#R(8), #[500]) y = Add(x, r)"),
]

test_rule = suite(CASES)
