"""Traps: weight compression."""

import numpy as np
from onnx import helper

from tests.traps.kit import build, case, f32, feeds, i64, rand, tensor


@case(lossy=True)
def w_plain():
    """Loses metadata; otherwise the control, which shows a method's ordinary error."""
    model = build("(float[N,128] x) => (float[N,64] y) { y = MatMul(x, w) }", w=rand(128, 64))
    helper.set_model_props(model, {"labels": "cat,dog"})
    return model, feeds(x=[(4, 128), (9, 128)])


@case(lossy=True)
def w_tied_embedding():
    """Compresses a tied weight for one reader and keeps or breaks it for the other."""
    model = build(
        """(int64[N] ids, float[N,128] x) => (float[N,64] e, float[N,64] y) {
        e = Gather(w, ids)
        y = MatMul(x, w)
    }""",
        w=rand(128, 64),
    )
    return model, feeds(ids=[i64([0, 127]), i64([3, 4, 5])], x=[(2, 128), (3, 128)])


@case(lossy=True)
def w_gemm_transb():
    """Ignores transB, alpha or beta, or transposes a weight but not its value_info."""
    model = build(
        """(float[N,128] x) => (float[N,64] y) <float[64,64] u, float[64,128] w> {
        h = Gemm<transB = 1>(x, w, b)
        y = Gemm<transB = 1, alpha = 0.5, beta = 2.0>(h, u, b)
    }""",
        w=rand(64, 128),
        u=rand(64, 64),
        b=rand(64),
    )
    return model, feeds(x=[(4, 128), (9, 128)])


@case(lossy=True)
def w_constant_node():
    """Overlooks or breaks a weight held by a Constant node."""
    model = build("(float[N,128] x) => (float[N,64] y) { y = MatMul(x, w) }")
    model.graph.node.insert(
        0, helper.make_node("Constant", [], ["w"], "weight", value=tensor("w", rand(128, 64)))
    )
    return model, feeds(x=[(4, 128), (9, 128)])


@case(lossy=True)
def w_in_subgraph():
    """Overlooks or misplaces weights that a branch owns or captures."""
    model = build(
        """(float[N,128] x, bool c) => (float[N,64] y) {
        y = If(c) <then_branch = t () => (float[N,64] a) { a = MatMul(x, inner) },
                   else_branch = e () => (float[N,64] b) { b = MatMul(x, outer) }>
    }""",
        outer=rand(128, 64),
    )
    then_branch = model.graph.node[0].attribute[0].g
    then_branch.initializer.append(tensor("inner", rand(128, 64, seed=1)))
    return model, feeds(x=[(4, 128), (9, 128)], c=[True, False])


@case(lossy=True)
def w_mask_constant():
    """Quantizes attention masks that hold -inf or the lowest float as if they were weights."""
    future = np.triu(np.ones((64, 64), bool), 1)
    model = build(
        """(float[N,64] x, int64[N] at) => (float[N,64] y, float[N,64] z) {
        rows = Gather(lowest, at)
        a = Add(x, rows)
        y = Softmax(a)
        more = Gather(infinite, at)
        b = Add(x, more)
        z = Softmax(b)
    }""",
        lowest=np.where(future, f32(-3.4e38), rand(64, 64)),
        infinite=np.where(future, f32(-np.inf), f32(0)),
    )
    return model, feeds(x=[(2, 64), (3, 64)], at=[i64([5, 40]), i64([0, 20, 63])])


@case(lossy=True)
def w_outlier():
    """Lets one huge weight set the scale for every other output channel."""
    w = rand(128, 64)
    w[7, 0] = 500
    model = build(
        """(float[N,128] x) => (float[N,1] hot, float[N,63] rest) {
        p = MatMul(x, w)
        hot, rest = Split<axis = 1>(p, sizes)
    }""",
        w=w,
        sizes=i64([1, 63]),
    )
    return model, feeds(x=[(4, 128), (9, 128)])


@case(lossy=True)
def w_ragged_blocks():
    """Assumes that K is a multiple of the block size and that 4-bit values come in pairs."""
    model = build("(float[N,131] x) => (float[N,67] y) { y = MatMul(x, w) }", w=rand(131, 67))
    return model, feeds(x=[(4, 131), (9, 131)])


@case(lossy=True)
def w_depthwise():
    """Shares one scale between depthwise filters of very different sizes."""
    gain = np.logspace(-3, 0, 64, dtype=np.float32)
    model = build(
        """(float[N,64,10,10] x) => (float[N,64,2,2] y) {
        a = Conv<group = 64>(x, w)
        y = Div(a, gain)
    }""",
        w=rand(64, 1, 9, 9) * gain.reshape(64, 1, 1, 1),
        gain=gain.reshape(64, 1, 1),
    )
    return model, feeds(x=[(1, 64, 10, 10), (2, 64, 10, 10)])


@case(lossy=True)
def w_fp16_tiny():
    """Stores a scale in float16, where it underflows, or emits float32-only operators."""
    model = build(
        "(float16[N,128] x) => (float16[N,64] y) { y = MatMul(x, w) }",
        w=(rand(128, 64) * 6e-7).astype(np.float16),
    )
    return model, feeds(x=[rand(n, 128, dtype=np.float16) * 1000 for n in (4, 9)])


@case(lossy=True)
def w_opset11():
    """Uses newer operators in opset 11, or raises the opset without converting the old nodes."""
    model = build(
        """(float[N,128] x) => (float[1,N,64] y) {
        p = MatMul(x, w)
        y = Unsqueeze<axes = [0]>(p)
    }""",
        opset=11,
        ir=6,
        w=rand(128, 64),
    )
    return model, feeds(x=[(4, 128), (9, 128)])


@case(lossy=True)
def w_lstm():
    """Mixes up the direction and gate axes of LSTM weights."""
    model = build(
        """(float[T,1,64] x) => (float[T,2,1,64] y) {
        y = LSTM<hidden_size = 64, direction = "bidirectional">(x, w, r, b)
    }""",
        w=rand(2, 256, 64) / 8,
        r=rand(2, 256, 64, seed=1) / 8,
        b=rand(2, 512) / 8,
    )
    return model, feeds(x=[(3, 1, 64), (7, 1, 64)])
