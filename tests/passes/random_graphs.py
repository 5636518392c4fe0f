"""A Hypothesis strategy for valid graphs that are rich in the rules' patterns and near misses."""

import math

from hypothesis import strategies as st

NUMBERS = [0.0, 1.0, -1.0, 0.5, 2.0, 3.0]
STEPS = []


def step(function):
    """A step takes the builder, a value and its shape, and returns a new pair or None."""
    STEPS.append(function)
    return function


class Builder:
    """Writes a body for `tests.passes.rules.cases.graph`. A dimension is an int or "N"."""

    def __init__(self, draw, opset):
        self.draw, self.opset, self.lines, self.values = draw, opset, [], []

    def pick(self, choices):
        return self.draw(st.sampled_from(list(choices)))

    def op(self, op_type, *inputs, outputs=1, **attributes):
        names = [f"v{len(self.lines)}_{index}" for index in range(outputs)]
        held = ", ".join(f"{key} = {value}" for key, value in attributes.items())
        call = f"{op_type}<{held}>" if held else op_type
        self.lines.append(f"{', '.join(names)} = {call}({', '.join(inputs)})")
        return names[0] if outputs == 1 else names

    def reduce(self, op_type, x, axes, keepdims=1):
        if self.opset >= 18 or op_type == "ReduceSum":
            return self.op(op_type, x, f"#{axes}", keepdims=keepdims)
        return self.op(op_type, x, axes=axes, keepdims=keepdims)

    def axis(self, shape, fixed=False):
        """An axis, spelled from either end."""
        axes = [axis for axis, size in enumerate(shape) if not fixed or size != "N"]
        return self.pick(axes) - self.pick([0, len(shape)]) if axes else None

    def operand_for(self, shape):
        if self.pick([True, False]):
            return f"#{self.pick(NUMBERS)}"
        sizes = [1 if size == "N" else self.pick([1, size]) for size in shape]
        return weight(*sizes[self.pick(range(len(sizes) + 1)) :])


def weight(*shape):
    return f"#R({','.join(map(str, shape))})"


def resized(shape, axis, size):
    return tuple(size if index == axis % len(shape) else old for index, old in enumerate(shape))


@step
def unary(b, x, shape):
    return b.op(b.pick(["Relu", "Neg", "Abs", "Tanh", "Sigmoid", "Identity"]), x), shape


@step
def clip(b, x, shape):
    return b.op("Clip", x, f"#{b.pick(NUMBERS)}", f"#{b.pick(NUMBERS)}"), shape


@step
@step
def with_constant(b, x, shape):
    operands = b.pick([1, -1])
    return b.op(b.pick(["Add", "Sub", "Mul", "Max"]), *[x, b.operand_for(shape)][::operands]), shape


@step
def divide(b, x, shape):
    return b.op("Div", x, f"#{b.pick(NUMBERS[1:])}"), shape


@step
def with_earlier(b, x, shape):
    other = b.pick(name for name, sizes in b.values if sizes == shape)
    return b.op(b.pick(["Add", "Sub", "Mul"]), x, other), shape


@step
def casts(b, x, shape):
    return b.op("Cast", b.op("Cast", x, to=b.pick([1, 11])), to=1), shape


@step
@step
def transpose(b, x, shape):
    perm = b.draw(st.permutations(range(len(shape))))
    return b.op("Transpose", x, perm=list(perm)), tuple(shape[axis] for axis in perm)


@step
def between_transposes(b, x, shape):
    perm = list(b.draw(st.permutations(range(len(shape)))))
    x, shape = b.op("Transpose", x, perm=perm), tuple(shape[axis] for axis in perm)
    for _ in range(b.pick([1, 2, 3])):
        b.values.append((x, shape))
        inner = b.pick(
            [unary, with_constant, with_earlier, cut, pad, softmax, concat, reduce, rejoin]
        )
        x, shape = inner(b, x, shape) or (x, shape)
    if len(shape) != len(perm):
        return x, shape
    back = [perm.index(axis) for axis in range(len(perm))]
    return b.op("Transpose", x, perm=back), tuple(shape[axis] for axis in back)


@step
@step
def reshape(b, x, shape):
    fixed = math.prod(size for size in shape if size != "N")
    first = b.pick(size for size in range(1, min(fixed, 12) + 1) if fixed % size == 0)
    result = b.pick([[fixed], [first, fixed // first], [first, 1, fixed // first]])
    if "N" not in shape:
        return b.op("Reshape", x, f"#{result}"), tuple(result)
    at, source = b.pick(range(len(result) + 1)), shape.index("N")
    spelling = b.pick(["computed", -1, 0 if at == source else -1])
    if spelling == "computed":
        size = b.op("Unsqueeze", b.op("Gather", b.op("Shape", x), f"#{source}"), "#[0]")
        parts = [*(f"#[{n}]" for n in result[:at]), size, *(f"#[{n}]" for n in result[at:])]
        target = b.op("Concat", *parts, axis=0)
    else:
        target = f"#{[*result[:at], spelling, *result[at:]]}"
    return b.op("Reshape", x, target), (*result[:at], "N", *result[at:])


@step
def unsqueeze(b, x, shape):
    axis = b.pick(range(len(shape) + 1))
    if len(shape) < 5:
        return b.op("Unsqueeze", x, f"#[{axis}]"), (*shape[:axis], 1, *shape[axis:])
    return None


@step
def squeeze(b, x, shape):
    if 1 not in shape or len(shape) == 1:
        return None
    axis = shape.index(1)
    return b.op("Squeeze", x, f"#[{axis - len(shape)}]"), shape[:axis] + shape[axis + 1 :]


@step
def expand(b, x, shape):
    result = tuple(b.pick([1, 2]) if size == 1 else size for size in shape)
    return b.op("Expand", x, f"#{[1 if size == 'N' else size for size in result]}"), result


@step
@step
def cut(b, x, shape):
    if (axis := b.axis(shape, fixed=True)) is None:
        return None
    size, stride = shape[axis], b.pick([1, 1, 2, -1])
    start, end = b.pick(range(-size, size)), b.pick([-99, -1, 1, 2, 99])
    length = len(range(size)[start:end:stride])
    bounds = (f"#[{number}]" for number in (start, end, axis, stride))
    return (b.op("Slice", x, *bounds), resized(shape, axis, length)) if length else None


@step
def concat(b, x, shape):
    if (axis := b.axis(shape, fixed=True)) is None or shape[axis] > 12:
        return None
    other = b.pick(name for name, sizes in b.values if sizes == shape)
    return b.op("Concat", x, other, axis=axis), resized(shape, axis, 2 * shape[axis])


@step
def rejoin(b, x, shape):
    if (axis := b.axis(shape, fixed=True)) is None or shape[axis] < 2:
        return None
    at = b.pick(range(1, shape[axis]))
    if b.pick([True, False]):
        parts = b.op("Split", x, f"#{[at, shape[axis] - at]}", outputs=2, axis=axis)
    else:
        parts = [
            b.op("Slice", x, f"#[{m}]", f"#[{n}]", f"#[{axis}]") for m, n in ((0, at), (at, 99))
        ]
    return b.op("Concat", *parts[:: b.pick([1, -1])], axis=axis), shape


@step
def pad(b, x, shape):
    if (axis := b.axis(shape, fixed=True)) is None:
        return None
    before, after, none = b.pick([0, 1]), b.pick([0, 1]), (0,) * len(shape)
    pads = [*resized(none, axis, before), *resized(none, axis, after)]
    padded = b.op("Pad", x, f"#{pads}", f"#{b.pick([0.0, 0.0, 1.0])}")
    return padded, resized(shape, axis, shape[axis] + before + after)


@step
def reduce(b, x, shape):
    axis, keepdims = b.axis(shape), b.pick([0, 1]) if len(shape) > 1 else 1
    result = b.reduce(b.pick(["ReduceSum", "ReduceMean", "ReduceMax"]), x, [axis], keepdims)
    return result, tuple(size for size in resized(shape, axis, keepdims) if size)


@step
def softmax(b, x, shape):
    return b.op("Softmax", x, axis=b.axis(shape)), shape


@step
@step
def window(b, x, shape):
    if len(shape) not in (3, 4) or "N" in shape[1:]:
        return None
    x, shape = b.pick([pad, lambda *_: None])(b, x, shape) or (x, shape)
    op, size = b.pick(["Conv", "ConvTranspose", "AveragePool", "MaxPool"]), b.pick([1, 2])
    kernel = [min(size, *shape[2:])] * (len(shape) - 2)
    change = (kernel[0] - 1) * (1 if op == "ConvTranspose" else -1)
    spatial, channels = [length + change for length in shape[2:]], shape[1]
    if "Pool" in op:
        return b.op(op, x, kernel_shape=kernel), (*shape[:2], *spatial)
    groups = b.pick([1, channels])
    inputs = [x, weight(channels, channels // groups, *kernel), weight(channels)]
    return b.op(op, *inputs[: b.pick([2, 3])], group=groups), (*shape[:2], *spatial)


@step
def batch_norm(b, x, shape):
    if len(shape) < 2 or shape[1] == "N":
        return None
    parts = [weight(shape[1])] * 3
    return b.op("BatchNormalization", x, *parts, b.op("Exp", weight(shape[1]))), shape


@step
@step
def product(b, x, shape):
    if shape[-1] == "N":
        return None
    columns = b.pick([1, 3, shape[-1]])
    if len(shape) != 2 or b.pick([True, False]):
        return b.op("MatMul", x, weight(shape[-1], columns)), (*shape[:-1], columns)
    flipped = b.pick([0, 1])
    inputs = x, weight(*[shape[1], columns][:: 1 - 2 * flipped]), weight(b.pick([1, columns]))
    settings = {"transB": flipped, "alpha": b.pick([1.0, 0.5]), "beta": b.pick([1.0, 2.0])}
    return b.op("Gemm", *inputs[: b.pick([2, 3])], **settings), (shape[0], columns)


@step
def normalize(b, x, shape):
    axes = [b.pick([-1, -1, b.axis(shape)])]
    x = b.op("Sub", x, b.reduce("ReduceMean", x, axes)) if b.pick([True, False]) else x
    variance = b.reduce("ReduceMean", b.op("Pow", x, "#2.0"), axes)
    return b.op("Div", x, b.op("Sqrt", b.op("Add", variance, "#1.0"))), shape


@step
def gelu(b, x, shape):
    gate = b.op("Add", b.op("Erf", b.op("Div", x, f"#{b.pick([1.4142135, 1.5])}")), "#1.0")
    return b.op("Mul", b.op("Mul", x, gate), f"#{b.pick([0.5, 0.5, 1.0])}"), shape


@step
def attend(b, x, shape):
    if len(shape) != 4:
        return None
    scores = b.op("MatMul", b.op("Tanh", x), b.op("Transpose", b.op("Sin", x), perm=[0, 1, 3, 2]))
    for _ in range(b.pick([0, 1, 2])):
        scores = with_constant(b, scores, (*shape[:3], shape[2]))[0]
    return b.op("MatMul", b.op("Softmax", scores, axis=b.pick([-1, 3, 2])), x), shape


@step
def branch(b, x, shape):
    bodies, outer, values = {}, b.lines, b.values
    for name in ("then_branch", "else_branch"):
        start, b.values = len(outer), list(values)
        result = b.pick([unary, with_constant, with_earlier, gelu, batch_norm])(b, x, shape)
        result = b.op("Identity", (result or (x,))[0])
        body, outer[start:] = " ".join(outer[start:]), [""] * (len(outer) - start)
        bodies[name] = f"{name} () => (float[] {result}) {{ {body} }}"
    b.values = values
    return b.op("If", b.pick(["#True", "#False", "flag"]), **bodies), shape


@st.composite
def graphs(draw):
    """(inputs, body, opset)."""
    b = Builder(draw, draw(st.sampled_from([13, 17, 20, 23])))
    shape = ("N", *draw(st.lists(st.sampled_from([1, 2, 3, 3]), min_size=1, max_size=3)))
    b.values.append(("x", shape))
    for _ in range(draw(st.integers(3, 12))):
        source = b.values[-1] if draw(st.integers(0, 5)) else b.pick(b.values)
        if result := b.pick(STEPS)(b, *source):
            b.values.append(result)
    also = [f"y2 = Identity({b.pick(b.values)[0]})"] if draw(st.booleans()) else []
    body = "\n".join([*b.lines, f"y = Identity({b.values[-1][0]})", *also])
    return f"x[{','.join(map(str, shape))}] bool flag[]", body, b.opset
