"""Traps: shapes and Transposes."""

from tests.traps.kit import build, case, feeds, i64, rand


@case
def reshape_zero_chain():
    """Merges two Reshapes although a 0 in the second copies a dimension from the first."""
    model = build(
        """(float[N,3,4] x) => (float[4,?] y) {
        a = Reshape(x, first)
        b = Reshape(a, second)
        y = Neg(b)
    }""",
        first=i64([4, 3, -1]),
        second=i64([0, -1]),
    )
    return model, feeds(x=[(2, 3, 4), (6, 3, 4)])


@case
def reshape_from_dynamic_shape():
    """Replaces a computed dimension by -1, which is ambiguous when another one is 0."""
    model = build(
        """(float[N,M,4] x) => (float[N,M,2,2] y) {
        lead = Shape<end = 2>(x)
        shape = Concat<axis = 0>(lead, tail)
        a = Reshape(x, shape)
        y = Neg(a)
    }""",
        tail=i64([2, 2]),
    )
    return model, feeds(x=[(2, 3, 4), (5, 1, 4), (0, 3, 4)])


@case
def unnamed_dims_differ():
    """Takes two unknown dimensions to be equal and removes a Reshape or Expand between them."""
    model = build("""(float[?,?] x, float[?,?] like, float[?,?] row) => (float[?,?] y) {
        shape = Shape(like)
        a = Reshape(x, shape)
        b = Expand(row, shape)
        y = Concat<axis = 0>(a, b)
    }""")
    return model, feeds(x=[(2, 6), (3, 2)], like=[(3, 4), (2, 3)], row=[(1, 4), (1, 3)])


@case
def minus_one_dim():
    """Folds Shape to -1 in a model whose exporter wrote -1 for "dynamic"."""
    model = build(
        """(float[1,3] x) => (int64 rows) {
        shape = Shape(x)
        n = Gather(shape, zero)
        rows = Add(n, n)
    }""",
        zero=i64(0),
    )
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    return model, feeds(x=[(2, 3), (5, 3)])


@case
def stale_value_info():
    """Believes a batch size of 1 left in value_info after the input was made dynamic."""
    model = build("""(float[N,3] x) => (int64[2] y) <float[1,3] r> {
        r = Relu(x)
        shape = Shape(r)
        y = Neg(shape)
    }""")
    return model, feeds(x=[(1, 3), (4, 3)])


@case
def slice_negative_step_chain():
    """Merges Slices on one axis, spelled 1 and -1, while one of them runs backwards."""
    model = build(
        """(float[3,8] x) => (float[3,3] y) {
        a = Slice(x, six, zero, one, minus)
        b = Slice(a, one, six, minus, two)
        y = Neg(b)
    }""",
        zero=i64([0]),
        one=i64([1]),
        two=i64([2]),
        six=i64([6]),
        minus=i64([-1]),
    )
    return model, feeds(x=[(3, 8)] * 2)


@case
def empty_tensors():
    """Mishandles zero-size values, such as an empty cache, an empty sum or an empty addend."""
    model = build(
        """(float[P,3] past, float[1,3] x) => (float[?,3] y, float[0,3] none) {
        joined = Concat<axis = 0>(empty, past, x)
        total = ReduceSum(empty, axis)
        y = Add(joined, total)
        a = Add(x, empty)
        none = Neg(a)
    }""",
        empty=rand(0, 3),
        axis=i64([0]),
    )
    return model, feeds(past=[(0, 3), (2, 3)], x=[(1, 3)] * 2)


@case
def transpose_pair_not_inverse():
    """Cancels equal Transposes, composes them in the wrong order or misreads a missing perm."""
    model = build("""(float[3,3,3] x) => (float[3,3,3] y) {
        a = Transpose<perm = [1, 2, 0]>(x)
        b = Transpose<perm = [1, 2, 0]>(a)
        c = Transpose<perm = [0, 2, 1]>(x)
        d = Transpose(c)
        y = Sub(b, d)
    }""")
    return model, feeds(x=[(3, 3, 3)] * 2)


@case
def transpose_through_opset18():
    """Pushes a Transpose through Add, Softmax, Concat and Reduce without moving their axes."""
    model = build(
        """(float[3,3,3] x) => (float[3,6,3] y, float[3,3] z) {
        t = Transpose<perm = [2, 0, 1]>(x)
        biased = Add(t, b)
        soft = Softmax(biased)
        both = Concat<axis = -1>(soft, t)
        y = Transpose<perm = [1, 2, 0]>(both)
        peak = ReduceMax<keepdims = 0>(t, axis)
        z = Transpose<perm = [1, 0]>(peak)
    }""",
        b=rand(3),
        axis=i64([1]),
    )
    return model, feeds(x=[(3, 3, 3)] * 2)
