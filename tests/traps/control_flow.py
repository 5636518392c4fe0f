"""Traps: control flow and local functions."""

from tests.traps.kit import build, case, f32, feeds, i64, rand


@case
def if_captures_outer():
    """Deletes a node and a weight that only the branches read."""
    model = build(
        """(float[N,3] x, bool c) => (float[N,3] y) {
        r = Relu(x)
        alias = Identity(r)
        y = If(c) <then_branch = t () => (float[N,3] a) { a = Add(alias, w) },
                   else_branch = e () => (float[N,3] b) { b = Mul(alias, w) }>
    }""",
        w=rand(3),
    )
    return model, feeds(x=[(2, 3), (5, 3)], c=[True, False])


@case
def if_constant_condition():
    """Inlines two decided Ifs and loses or confuses their same-named private values."""
    model = build(
        """(float[N,3] x) => (float[N,3] y) {
        p = If(yes) <
            then_branch = t1 () => (float[N,3] a) <float[3] k = {1, 2, 3}> {
                t = Add(x, k)
                a = Sin(t) },
            else_branch = e1 () => (float[N,3] b) { b = Neg(x) }>
        q = If(no) <
            then_branch = t2 () => (float[N,3] a) { a = Abs(x) },
            else_branch = e2 () => (float[N,3] b) <float[3] k = {7, 8, 9}> {
                t = Mul(x, k)
                b = Cos(t) }>
        y = Sub(p, q)
    }""",
        yes=True,
        no=False,
    )
    return model, feeds(x=[(2, 3), (5, 3)])


@case
def loop_constant_inputs():
    """Folds a Loop whose listed inputs are constant although its body reads a graph input."""
    model = build(
        """(float[3] x) => (float[3] y) {
        s = Loop(n, go, zero) <body = b (int64 i, bool c, float[3] a) => (bool c2, float[3] a2) {
            c2 = Identity(c)
            a2 = Add(a, x) }>
        y = Neg(s)
    }""",
        n=i64(4),
        go=True,
        zero=f32([0, 0, 0]),
    )
    return model, feeds(x=[(3,), (3,)])


@case
def scan_unused_state():
    """Drops a Scan state that nothing outside reads, or the weight its body captures."""
    model = build(
        """(float[T,3] x) => (float[T,3] y) {
        unused, y = Scan(start, x) <num_scan_inputs = 1, scan_input_directions = [1],
            body = b (float[3] h, float[3] row) => (float[3] h2, float[3] out) {
                scaled = Mul(h, w)
                h2 = Add(scaled, row)
                out = Identity(h2) }>
    }""",
        start=f32([0, 0, 0]),
        w=rand(3),
    )
    return model, feeds(x=[(2, 3), (5, 3)])


@case
def function_attributes():
    """Drops a local function, or folds its body as if every call had the same attribute."""
    model = build(
        """(float[N] x) => (float[N] y) {
        a = local.Scale<k = 2.0>(x)
        b = local.Scale<k = 5.0>(x)
        y = Sub(a, b)
    }
    <domain: "local", opset_import: ["": 18]>
    Scale <k> (v) => (out) {
        factor = Constant<value_float: float = @k>()
        three = Constant<value_int = 3>()
        offset = Cast<to = 1>(three)
        shifted = Add(v, offset)
        out = Mul(shifted, factor)
    }""",
        domains={"local": 1},
    )
    return model, feeds(x=[(3,), (6,)])
