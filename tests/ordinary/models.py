"""Small models with the layers that real ones have."""

import numpy as np

from tests.traps.kit import bn, build, f32, i64, rand


def dense(batch="N", **options):
    text = f"(float[{batch},64] x) => (float[{batch},64] y) "
    return build(
        text + "{ a = MatMul(x, w) b = Identity(a) y = Relu(b) }", w=rand(64, 64), **options
    )


def classifier(width=32):
    model = build(
        """(float[N,4,8,8] x) => (float[N,40] y) {
            a = Conv<pads=[1,1,1,1]>(x, k) b = BatchNormalization(a, s, o, m, v) c = Relu(b)
            d = Conv<pads=[1,1,1,1]>(c, k2, bias) e = Add(c, d) f = Relu(e)
            g = GlobalAveragePool(f) h = Flatten(g) y = Gemm<transB=1>(h, w, shift)
        }""",
        opset=13,
        k=rand(width, 4, 3, 3),
        k2=rand(width, width, 3, 3) / 8,
        bias=rand(width),
        w=rand(40, width),
        shift=rand(40),
        **bn(width),
    )
    return model, {"x": rand(8, 4, 8, 8)}


def language_model(width=64):
    """With a tied table, and a Gelu that only opset 20 has an operator for."""
    model = build(
        """(int64[N,S] ids) => (float[N,S,48] y) {
            e = Gather(table, ids) p = Gather(other, ids) x = Add(e, p)
            a = MatMul(x, up) b = Add(a, bias)
            c = Div(b, root) d = Erf(c) f = Add(d, one) g = Mul(b, f) h = Mul(g, half)
            i = MatMul(h, down) j = Mul(i, half) k = Add(j, x)
            t = Transpose(table) y = MatMul(k, t)
        }""",
        opset=17,
        table=rand(48, width),
        other=rand(48, width, seed=1),
        up=rand(width, 96) / 8,
        bias=rand(96),
        down=rand(96, width) / 8,
        root=f32(np.sqrt(2)),
        one=f32(1),
        half=f32(0.5),
    )
    return model, {"ids": i64(np.arange(56).reshape(8, 7) % 48)}
