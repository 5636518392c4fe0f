from tests.passes.rules.cases import fires, misses, suite

LEAD = "s = Shape<end = 2>(x) "

CASES = [
    fires(
        "reshape_to_constant_shape",
        "x[N,S,6]",
        LEAD + "t = Concat<axis = 0>(s, #[-1, 2]) y = Reshape(x, t)",
        left="Reshape",
    ),
    fires(
        "reshape_to_constant_shape",
        "x[N,S,6]",
        LEAD + "n = ReduceProd(s) t = Concat<axis = 0>(n, #[6]) y = Reshape(x, t)",
        left="Reshape",
    ),
    misses(
        "reshape_to_constant_shape",
        "x[N,S,6]",
        LEAD + "t = Concat<axis = 0>(#[6], s) y = Reshape(x, t)",
    ),
    fires(
        "expand_to_constant_shape",
        "x[N,S,1]",
        LEAD + "t = Concat<axis = 0>(s, #[4]) y = Expand(x, t)",
        left="Expand",
    ),
    misses("expand_to_constant_shape", "x[N,S] z[N,1]", LEAD + "y = Expand(z, s)"),
    fires(
        "gather_with_its_axis",
        "x[N,S]",
        "s = Shape(x) n = Gather(s, #1) y = Unsqueeze(n, #[0])",
        opset=13,
        left="Shape Gather",
    ),
    misses("gather_with_its_axis", "x[1,4]", "n = Gather<axis = 1>(x, #1) y = Unsqueeze(n, #[0])"),
    fires("part_of_shape", "x[N,S,M]", "s = Shape(x) y = Gather(s, #[1, 2])", left="Shape"),
    misses("part_of_shape", "x[N,S,M]", "s = Shape(x) y = Gather(s, #[2, 1])"),
    misses("part_of_shape", "x[N,S,M]", "s = Shape(x) y = Gather(s, #[1])", opset=13),
    fires(
        "shuffled_dimensions",
        "x[N]",
        """n = Shape(x) a = Concat<axis = 0>(#[0, 1], n, #[2])
        b = Reshape(a, #[2, 2]) c = Transpose(b) y = Reshape(c, #[-1])""",
        left="Shape Concat",
    ),
    misses(
        "shuffled_dimensions",
        "x[N] int64 n[1]",
        "a = Concat<axis = 0>(#[0], n) y = Gather(a, #[1, 0])",
    ),
    fires("cast_like_known_type", "x[N] int32 z[1]", "y = CastLike(x, z)", left="Cast"),
    misses("cast_like_known_type", "x[N]", "z = com.microsoft.Gelu(x) y = CastLike(#1, z)"),
    fires(
        "item_of_known_sequence",
        "x[N] z[M]",
        "s = SequenceConstruct(x, z) a = SequenceAt(s, #-1) y = Sin(a)",
        left="Sin",
    ),
    misses(
        "item_of_known_sequence",
        "x[N] z[M] bool c[]",
        "s = SequenceConstruct(x, z) i = Cast<to = 7>(c) y = SequenceAt(s, i)",
    ),
    fires(
        "item_of_known_split",
        "x[N,7]",
        "s = SplitToSequence<axis = 1>(x, #3) y = SequenceAt(s, #-1)",
        left="Slice",
    ),
    misses("item_of_known_split", "x[N,7]", "s = SplitToSequence(x, #2) y = SequenceAt(s, #0)"),
    fires(
        "concat_of_known_sequence",
        "x[N] z[M]",
        "s = SequenceConstruct(x, z) y = ConcatFromSequence<axis = 0>(s)",
        left="Concat",
    ),
    misses(
        "concat_of_known_sequence",
        "x[N]",
        "s = SequenceConstruct(x, x) y = ConcatFromSequence<axis = 0, new_axis = 1>(s)",
    ),
    misses(
        "item_of_known_split",
        "x[3,4]",
        "s = SplitToSequence<keepdims = 0>(x, #1) a = SequenceAt(s, #1) y = Shape(a)",
    ),
]

test_rule = suite(CASES)
