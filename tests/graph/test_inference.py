"""Sizes that are folded must be those that onnxruntime computes, whatever onnx infers."""

from tests.passes.rules.cases import fires, misses, suite

RULE, IMAGE = "known_elements", "x[1,2,10,20]"
SHAPE = " y = Shape(c)"
SAME = 'auto_pad = "SAME_UPPER"'
STRIDED = f"{SAME}, strides = [2, 2]"
VALID = 'auto_pad = "VALID", pads = [1, 1, 1, 1]'


def einsum(equation):
    return f'c = Einsum<equation = "{equation}">(a, b)' + SHAPE


CASES = [
    fires(RULE, "a[1,4] b[3,4]", einsum("ij,ij->ij")),
    fires(RULE, "a[1,3,2,4] b[5,1,4,3]", einsum("...ij, ...jk -> ...ik")),
    fires(RULE, "a[5,2,4] b[4,3]", einsum("...kj,ji")),
    misses(RULE, "a[1,2,4] b[N,4,3]", einsum("bij,bjk->bik")),
    fires(RULE, IMAGE, "c = Resize(x, , #[1.0, 1.0, 0.5, 2.0])" + SHAPE),
    misses(RULE, IMAGE, "c = Resize(x, , #[1.0, 1.0, 0.7, 0.7])" + SHAPE),
    misses(RULE, IMAGE, "c = Upsample(x, #[1.0, 1.0, 1.3, 2.3])" + SHAPE, 9),
    misses(RULE, IMAGE, "c = Upsample<scales = [1.0, 1.0, 1.3, 2.3]>(x)" + SHAPE, 7),
    misses(
        RULE,
        IMAGE,
        f"c = ConvTranspose<{STRIDED}, output_padding = [1, 1]>(x, #R(2, 2, 3, 3))" + SHAPE,
    ),
    fires(RULE, IMAGE, "y2, c = MaxPool<kernel_shape = [2, 2]>(x) s = Shape(c) y = Gather(s, #3)"),
    misses(
        RULE,
        IMAGE,
        f"c, y2 = MaxPool<{SAME}, kernel_shape = [2, 2], dilations = [2, 2]>(x)" + SHAPE,
    ),
    misses(RULE, "x[]", "c = NonZero(x) s = Shape(c) y = Gather(s, #0)"),
    misses(RULE, IMAGE, f"c = MaxPool<{VALID}, kernel_shape = [2, 2]>(x)" + SHAPE),
    misses(
        "pad_into_window",
        IMAGE,
        f"p = Pad(x, #[0, 0, 1, 0, 0, 0, 1, 0], #-inf) "
        f"y = MaxPool<{VALID}, kernel_shape = [3, 3]>(p)",
    ),
]

test_rule = suite(CASES)
