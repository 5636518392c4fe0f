from tests.passes.rules.cases import fires, misses, suite

HALVES = "a = Slice(x, #[0], #[2], #[1]) b = Slice(x, #[2], #[9], #[-1]) "
MOVE = "a = Transpose<perm = [2, 0, 1, 3]>(x) "
ROWS = "a = Reshape(x, #[0, 0, 3, 4]) "
PACKED = """b = Unsqueeze(a, #[0]) c = Transpose<perm = [3, 1, 2, 0, 4]>(b) d = Squeeze(c, #[3])
    y = Gather(d, #0) y2 = Gather(d, #1) y3 = Gather(d, #2)"""

CASES = [
    fires(
        "slice_chain",
        "x[S,8]",
        "a = Slice(x, #[1], #[4], #[0]) y = Slice(a, #[2], #[-1], #[1])",
        left="Slice",
    ),
    fires(
        "slice_chain",
        "x[N,9]",
        """a = Slice(x, #[7], #[-99], #[1], #[-1])
        y = Slice(a, #[1], #[99], #[-1], #[3])""",
        left="Slice",
    ),
    misses(
        "slice_chain", "x[S,8]", "a = Slice(x, #[1], #[-1], #[0]) y = Slice(a, #[-2], #[9], #[-2])"
    ),
    fires("slices_to_split", "x[N,5]", HALVES + "y = Sin(b) y2 = Cos(a)", left="Split Sin Cos"),
    misses("slices_to_split", "x[N,10]", HALVES + "y = Sin(b) y2 = Cos(a)"),
    fires(
        "concat_chain",
        "x[N,2] z[N,3]",
        "a = Concat<axis = -1>(x, z) y = Concat<axis = 1>(z, a)",
        left="Concat",
    ),
    misses(
        "concat_chain", "x[N,2] z[N,4]", "a = Concat<axis = 1>(x, x) y = Concat<axis = 0>(z, a)"
    ),
    fires(
        "concat_of_all_parts",
        "x[N,5]",
        HALVES + "c = Concat<axis = 1>(a, b) y = Sin(c)",
        left="Sin",
    ),
    misses("concat_of_all_parts", "x[N,4]", HALVES + "c = Concat<axis = 1>(b, a) y = Sin(c)"),
    fires(
        "split_of_concat",
        "x[N,2] z[N,3]",
        """c = Concat<axis = 1>(x, z)
        a, b = Split<axis = 1>(c, #[2, 3]) y = Sin(a) y2 = Cos(b)""",
        left="Sin Cos",
    ),
    misses(
        "split_of_concat",
        "x[N,2] z[N,3]",
        "c = Concat<axis = 1>(x, z) y, y2 = Split<axis = 1>(c, #[3, 2])",
    ),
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
