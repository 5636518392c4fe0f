from tests.passes.rules.cases import fires, misses, suite

THEN = " y = Sin(a)"

CASES = [
    fires("identity", "x[N]", "a = Identity(x)" + THEN, left="Sin"),
    misses("identity", "x[N]", "y = Identity(x)"),
    fires("inference_dropout", "x[N]", "a = Dropout(x, #0.5, #False)" + THEN, left="Sin"),
    misses("inference_dropout", "x[N]", "a, y2 = Dropout(x)" + THEN),
    misses("inference_dropout", "x[N] bool t[]", "a = Dropout(x, #0.0, t)" + THEN),
    fires("cast_to_own_type", "x[N]", "a = Cast<to = 1>(x)" + THEN, left="Sin"),
    misses("cast_to_own_type", "x[N]", "a = Cast<to = 11>(x)" + THEN),
    fires(
        "neutral_operand", "x[N,2]", "b = Mul(#[1.0, 1.0], x) a = Sub(b, #0.0)" + THEN, left="Sin"
    ),
    misses("neutral_operand", "x[N]", "a = Sub(#0.0, x)" + THEN),
    misses("neutral_operand", "x[M]", "a = Mul(x, #[1.0, 1.0, 1.0])" + THEN),
    misses("neutral_operand", "x[N]", "a = Mul(x, #1.0000002)" + THEN),
    misses("neutral_operand", "x[N]", "z = Mul(x, #0.0) a = Add(z, #0.0) y = Reciprocal(a)"),
    fires("decided_where", "x[N,2]", "a = Where(#[False, False], #1.0, x)" + THEN, left="Sin"),
    misses("decided_where", "x[N,2]", "a = Where(#[False, True], #1.0, x)" + THEN),
    misses("decided_where", "x[N,2]", "a = Where(#True, #1.0, x)" + THEN),
    fires(
        "unchanged_shape",
        "x[N,4]",
        "b = Reshape(x, #[-1, 4]) a = Expand(b, #[4])" + THEN,
        left="Sin",
    ),
    misses("unchanged_shape", "x[N,4]", "a = Reshape(x, #[4, -1])" + THEN),
    fires("whole_slice", "x[N,4]", "a = Slice(x, #[0], #[9], #[1])" + THEN, left="Sin"),
    misses("whole_slice", "x[S,4]", "a = Slice(x, #[0], #[4], #[0])" + THEN),
    misses("whole_slice", "x[N,4]", "a = Slice(x, #[-1], #[-9], #[1], #[-1])" + THEN),
    fires("no_padding", "x[N]", "a = Pad(x, #[0, 0])" + THEN, left="Sin"),
    misses("no_padding", "x[N]", "a = Pad(x, #[1, -1])" + THEN),
    fires("empty_parts", "x[N,2] e[0,2]", "a = Concat<axis = 0>(e, x)" + THEN, left="Sin"),
    misses("empty_parts", "x[0,2] e[0,3]", "a = Concat<axis = 1>(e, x)" + THEN),
    fires("single_operand", "x[N]", "a = Sum(x)" + THEN, left="Sin"),
    misses("single_operand", "x[N]", "a = Sum(x, x)" + THEN),
    fires("single_part", "x[N]", "a = Split<num_outputs = 1>(x)" + THEN, left="Sin"),
    misses("single_part", "x[4]", "a, b = Split<num_outputs = 2>(x)" + THEN),
    fires("double_negation", "x[N]", "b = Neg(x) a = Neg(b)" + THEN, left="Sin"),
    misses("double_negation", "x[N]", "b = Abs(x) a = Neg(b)" + THEN),
    fires("repeated_projection", "x[N]", "b = Relu(x) a = Relu(b)" + THEN, left="Relu Sin"),
    misses("repeated_projection", "x[N]", "b = Floor(x) a = Abs(b)" + THEN),
    fires("pool_of_one", "x[N,2,4]", "a = MaxPool<kernel_shape = [1]>(x)" + THEN, left="Sin"),
    misses("pool_of_one", "x[N,2,4]", "a = MaxPool<kernel_shape = [1], strides = [2]>(x)" + THEN),
]

test_rule = suite(CASES)
