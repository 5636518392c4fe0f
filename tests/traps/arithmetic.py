"""Traps: arithmetic, randomness and things that only look equal."""

import numpy as np

from tests.traps.kit import build, case, f32, feeds, i64, rand


@case
def neutral_op_broadcasts():
    """Removes x*1 or x+0 although the constant enlarges the result."""
    model = build(
        """(float[3] x) => (float[?,?] y, float[?,?] z) {
        a = Mul(x, ones)
        y = Neg(a)
        b = Add(x, zero)
        z = Neg(b)
    }""",
        ones=np.ones((2, 3), np.float32),
        zero=f32([[0]]),
    )
    return model, feeds(x=[(3,)] * 2)


@case
def false_identities():
    """Applies school algebra: x*0 with infinities, 0-x as x, integer (1/a)*b as b/a."""
    model = build(
        """(float[N] x, int64[N] a) => (float[N] y, float[N] z, int64[N] q) {
        nothing = Mul(x, zero)
        y = Neg(nothing)
        negated = Sub(zero, x)
        z = Exp(negated)
        inverse = Div(one, a)
        product = Mul(inverse, twelve)
        q = Neg(product)
    }""",
        zero=f32(0),
        one=i64(1),
        twelve=i64(12),
    )
    return model, feeds(x=[f32([np.inf, np.nan, 1]), (2,)], a=[i64([1, 2, 3]), i64([-4, 6])])


@case
def cast_chain_lossy():
    """Skips the middle type of a Cast chain, and with it a rounding or a wrap-around."""
    model = build("""(float[N] x, int32[N] n) => (float[N] y, bool[N] z, float[N] h, int32[N] u) {
        whole = Cast<to = 6>(x)
        y = Cast<to = 1>(whole)
        long = Cast<to = 7>(x)
        z = Cast<to = 9>(long)
        half = Cast<to = 10>(x)
        h = Cast<to = 1>(half)
        byte = Cast<to = 2>(n)
        u = Cast<to = 6>(byte)
    }""")
    return model, feeds(
        x=[f32([0.4, -1.7, 2049]), f32([7e4, 0.9])], n=[np.int32([-1, 300, 5]), np.int32([256, 1])]
    )


@case
def integer_div_mod_negative():
    """Folds integer division by flooring or through floats, or mixes up the two kinds of Mod."""
    model = build(
        """(int64[4] x) => (int64[3,4] y) {
        q = Div(a, b)
        r = Mod(a, b)
        f = Mod<fmod = 1>(small, b)
        all = Concat<axis = 0>(q, r, f)
        y = Add(all, x)
    }""",
        a=i64([[-7, 7, -7, 2**53 + 1]]),
        small=i64([[-7, 7, -7, 9]]),
        b=i64([2, -2, -2, 1]),
    )
    return model, feeds(x=[i64([0, 0, 0, 0]), i64([1, 2, 3, 4])])


@case
def fold_resize():
    """Folds a constant Resize with an evaluator that disagrees with the runtime, or hangs."""
    model = build(
        """(float[1,1,5,7] x) => (float[1,1,5,7] y) {
        grid = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(
            table, "", "", sizes)
        y = Add(x, grid)
    }""",
        table=rand(1, 1, 3, 3),
        sizes=i64([1, 1, 5, 7]),
    )
    return model, feeds(x=[(1, 1, 5, 7)] * 2)


@case(random=["y", "z"])
def random_not_folded():
    """Folds a random operator because none of its inputs vary."""
    model = build(
        """(float[64] x) => (float[64] y, float[64] z) {
        noise = RandomNormal<shape = [64]>()
        y = Add(x, noise)
        like = RandomUniformLike(w)
        z = Add(x, like)
    }""",
        w=rand(64),
    )
    return model, feeds(x=[(64,)] * 2)


@case(random=["a", "b", "c", "d"])
def random_not_merged():
    """Merges two independent draws because their nodes look the same."""
    model = build("""(float[64] x) => (float[64] a, float[64] b, float[64] c, float[64] d) {
        n1 = RandomNormalLike(x)
        n2 = RandomNormalLike(x)
        a = Add(x, n1)
        b = Add(n2, x)
        p = Sigmoid(x)
        coin1 = Bernoulli(p)
        coin2 = Bernoulli(p)
        c = Add(x, coin1)
        d = Add(coin2, x)
    }""")
    return model, feeds(x=[(64,)] * 2)


@case
def cse_same_bytes():
    """Merges constants with equal bytes but another shape or element type."""
    data = f32([1, 2, 3])
    model = build(
        """(float[3,3] x, int32[3] n) => (float[3,3] y, int32[3] k) {
        a = Add(x, row)
        b = Add(x, column)
        y = Mul(a, b)
        k = Add(n, bits)
    }""",
        row=data.reshape(1, 3),
        column=data.reshape(3, 1),
        bits=data.view(np.int32),
    )
    return model, feeds(x=[(3, 3)] * 2, n=[np.int32([1, 2, 3]), np.int32([0, -1, 7])])
