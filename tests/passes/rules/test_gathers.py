from tests.passes.rules.cases import fires, misses, suite

MOVE = "a = Transpose<perm = [2, 0, 1, 3]>(x) "
ROWS = "a = Reshape(x, #[0, 0, 3, 4]) "
PACKED = """b = Unsqueeze(a, #[0]) c = Transpose<perm = [3, 1, 2, 0, 4]>(b) d = Squeeze(c, #[3])
    y = Gather(d, #0) y2 = Gather(d, #1) y3 = Gather(d, #2)"""

CASES = [
    fires("gather_of_transposed", "x[N,P,3,4]", MOVE + "y = Gather(a, #-1)", left="Gather"),
    misses("gather_of_transposed", "x[N,S,3,4]", MOVE + "y = Gather(a, #[1])"),
    misses("gather_of_transposed", "x[N,S,3,4]", MOVE + "y = Gather<axis = 1>(a, #1)"),
    fires("gather_of_unflattened", "x[S,N,12]", ROWS + PACKED, left="Split"),
    fires("gather_of_unflattened", "x[P,N,12]", ROWS + "y = Gather<axis = -2>(a, #-1)"),
    misses("gather_of_unflattened", "x[S,N,12]", ROWS + "y = Gather<axis = 3>(a, #1)"),
    misses("gather_of_unflattened", "x[S,N,12]", ROWS + "y = Gather<axis = 2>(a, #[1])"),
    misses(
        "gather_of_unflattened",
        "x[2,4,3]",
        "a = Reshape(x, #[2, 3, 4]) y = Gather<axis = 1>(a, #1)",
    ),
]

test_rule = suite(CASES)
