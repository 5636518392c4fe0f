"""Traps: folding that grows the file or undoes quantization."""

import numpy as np

from tests.traps.kit import build, case, f32, feeds, i64, rand


@case
def blowup_constantofshape():
    """Stores 256 KiB that one ConstantOfShape described in a few bytes."""
    model = build(
        """(float[256] x) => (float[256,256] y) {
        big = ConstantOfShape<value = float[1] {0.5}>(shape)
        y = Max(x, big)
    }""",
        shape=i64([256, 256]),
    )
    return model, feeds(x=[(256,)] * 2)


@case
def blowup_tied_transpose():
    """Folds the Transpose of a tied embedding and so stores the table twice."""
    model = build(
        """(int64[N] ids) => (float[N,96] y) {
        e = Gather(table, ids)
        head = Transpose<perm = [1, 0]>(table)
        y = MatMul(e, head)
    }""",
        table=rand(96, 32),
    )
    return model, feeds(ids=[i64([0, 95]), i64([3, 4, 5])])


@case
def blowup_fp16_storage():
    """Folds the Cast of a weight stored as float16 and so doubles the file."""
    model = build(
        """(float[N,64] x) => (float[N,64] y) {
        wide = Cast<to = 1>(w)
        y = MatMul(x, wide)
    }""",
        w=rand(64, 64, dtype=np.float16),
    )
    return model, feeds(x=[(1, 64), (3, 64)])


@case
def qdq_survives():
    """Cancels a Q/DQ pair, or folds a quantized weight back to float."""
    model = build(
        """(float[N,8] x) => (float[N,8] y) {
        xq = QuantizeLinear(x, scale, zero)
        xd = DequantizeLinear(xq, scale, zero)
        wd = DequantizeLinear(stored, scale, zero)
        h = MatMul(xd, wd)
        uq = QuantizeLinear(trained, scale, zero)
        ud = DequantizeLinear(uq, scale, zero)
        y = MatMul(h, ud)
    }""",
        scale=f32(0.1),
        zero=np.int8(0),
        trained=rand(8, 8, seed=1),
        stored=(rand(8, 8) * 20).astype(np.int8),
    )
    return model, feeds(x=[(1, 8), (3, 8)])
