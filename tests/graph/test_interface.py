import pytest

import jitcore
from tests.graphs import ops, rewrite
from tests.traps.kit import build


def sized():
    return build("""(float[N,3] x, float[N,3] z) => (float[N,3] y, int64[2] s) {
        y = Add(x, z)
        s = Shape(y)
    }""")


def test_fixing_one_input_fixes_the_axes_of_that_name_and_folds_what_follows():
    config = jitcore.Config(input_shapes={"x": (5, 3)})
    model = rewrite(sized(), config, x=[(5, 3)], z=[(5, 3)]).model
    assert ops(model) == ["Add"]
    for value in (model.graph.input[1], model.graph.output[0]):
        assert [dim.dim_value for dim in value.type.tensor_type.shape.dim] == [5, 3]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"w": (1, 3)}, "no tensor input 'w'"),
        ({"x": (1, 4)}, "does not fit"),
        ({"x": (3,)}, "does not fit"),
        ({"x": (1, 3), "z": (2, 3)}, "both 1 and 2"),
    ],
)
def test_shapes_that_do_not_fit(shapes, message):
    with pytest.raises(ValueError, match=message):
        jitcore.optimize(sized(), config=jitcore.Config(input_shapes=shapes))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Add(x)", "cannot have 1 inputs"),
        ("y = Cast(x)", "lacks its attribute to"),
        ("y = Transpose<perm = 1.0>(x)", "not of type INTS"),
    ],
)
def test_a_malformed_node_is_named(body, message):
    with pytest.raises(jitcore.InvalidModel, match=message):
        jitcore.optimize(build(f"(float[2] x) => (float[2] y) {{ {body} }}"))
