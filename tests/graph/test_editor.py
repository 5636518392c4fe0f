"""Facts outlive an edit only where working them out again would give the same."""

import numpy as np
import pytest

from tests.graphs import editor_of
from tests.traps.kit import build, f32


def edited(body, old, make, how, **weights):
    """What is known of `y` before and after `make(editor, values)` takes the place of `old`."""
    editor = editor_of(build(f"(float[1,2,4,4] x) => (float[?,?,?,?] y) {{ {body} }}", **weights))
    graph = editor.model.graph
    values = {
        value.name: value for node in graph for value in (*node.inputs, *node.outputs) if value
    }
    before = editor.fact(values["y"])
    editor.move_to(values[old].consumers()[0])
    new = make(editor, values)
    if how == "substitute":
        editor.substitute(values[old], new)
    else:
        editor.replace(values[old].producer(), [new])
    return before, editor.fact(values["y"])


@pytest.mark.parametrize("how", ["substitute", "replace"])
class TestFactsDownstream:
    def test_stay_when_the_new_value_looks_the_same(self, how):
        body = "a = Neg(x) b = Abs(a) y = Relu(b)"
        before, after = edited(body, "a", lambda g, values: values["x"], how)
        assert after is before

    def test_follow_a_new_shape(self, how):
        body = "a = Neg(x) b = Abs(a) y = Relu(b)"
        _, after = edited(body, "a", lambda g, values: g.op("Transpose", values["x"]), how)
        assert after.shape == (4, 4, 2, 1)

    def test_follow_a_value_that_becomes_a_constant(self, how):
        scales = f32([1, 1, 2, 2])
        body = "a = Abs(k) b = Resize(x, , a) y = Relu(b)"
        before, after = edited(body, "a", lambda g, _: g.constant(scales), how, k=scales)
        assert (before.static_shape, after.static_shape) == (None, (1, 2, 8, 8))

    def test_follow_the_elements_of_a_float_constant(self, how):
        body = "a = Constant<value_floats = [1.0, 1.0, 2.0, 2.0]>() b = Resize(x, , a) y = Relu(b)"
        before, after = edited(body, "a", lambda g, _: g.constant(np.ones(4, np.float32)), how)
        assert (before.shape, after.shape) == ((1, 2, 8, 8), (1, 2, 4, 4))


@pytest.mark.parametrize("width", [3, 100])
def test_a_reader_of_many_values_is_rewired_like_any_other(width):
    others = ", x" * (width - 3)
    editor = editor_of(
        build(f"(float[4] x) => (float[4] y) {{ a = Neg(x) y = Sum(a, x, a{others}) }}")
    )
    graph = editor.model.graph
    (x,), (negation, total) = graph.inputs, graph
    editor.move_to(negation)
    editor.replace(negation, [x])
    assert list(graph) == [total]
    assert total.inputs == (x,) * width
    assert sorted(index for _, index in x.uses()) == list(range(width))
