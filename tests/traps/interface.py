"""Traps: the model's interface and metadata."""

from onnx import helper

from tests.traps.kit import build, case, f32, feeds, rand


@case
def overridable_initializer():
    """Treats an input's default value as a constant."""
    model = build(
        """(float[N,3] x, float[3] gain) => (float[N,3] y) {
        squared = Mul(gain, gain)
        y = Mul(x, squared)
    }""",
        gain=f32([1, 1, 1]),
    )
    return model, feeds(x=[(2, 3)]) + feeds(x=[(4, 3)], gain=[(3,)])


@case
def ir3_initializers():
    """Adds a folded weight to an IR 3 model without listing it as an input."""
    model = build(
        """(float[N,3] x, float[4,3] w) => (float[N,4] y) {
        wt = Transpose(w)
        k = Constant<value = float[4] {1, 2, 3, 4}>()
        p = MatMul(x, wt)
        y = Mul(p, k)
    }""",
        opset=8,
        ir=3,
        w=rand(4, 3),
    )
    return model, feeds(x=[(2, 3), (5, 3)])


@case
def output_is_input_or_weight():
    """Loses outputs that no node produces, or that fold to a constant."""
    model = build(
        """(float[N] x) => (float[N] x, float[3] w, float[3] twin, float[3] folded) {
        folded = Neg(w)
    }""",
        w=rand(3),
        twin=rand(3),
    )
    return model, feeds(x=[(2,), (5,)])


@case
def identity_to_output():
    """Renames an input or an output while removing the no-op between them."""
    model = build(
        """(float[N] x) => (float[N] copy, float[N] y) {
        copy = Identity(x)
        r = Relu(x)
        same = Cast<to = 1>(r)
        one = Div(two, two)
        y = Mul(same, one)
    }""",
        two=f32(2),
    )
    return model, feeds(x=[(2,), (5,)])


@case
def unused_input():
    """Removes inputs that callers still feed."""
    model = build("""(float[N] idle, float[2,3] sized, float[6] x) => (float[2,3] y) {
        shape = Shape(sized)
        y = Reshape(x, shape)
    }""")
    return model, feeds(idle=[(1,), (4,)], sized=[(2, 3)] * 2, x=[(6,)] * 2)


@case
def metadata_props():
    """Rebuilds the model without the key-value pairs that applications read labels from."""
    model = build("(float[N] x) => (float[N] y) { a = Identity(x) y = Relu(a) }")
    helper.set_model_props(model, {"labels": "cat,dog", "stride": "32"})
    return model, feeds(x=[(2,), (5,)])


@case
def doc_strings():
    """Rebuilds the model without its version, domain and descriptions."""
    model = build("(float[N] x) => (float[N] y) { a = Identity(x) y = Relu(a) }")
    model.doc_string, model.domain, model.model_version = "Licence: MIT", "org.example", 7
    model.graph.doc_string = "A rectifier"
    model.graph.input[0].doc_string = "volts"
    model.graph.output[0].doc_string = "volts, never negative"
    return model, feeds(x=[(2,), (5,)])
