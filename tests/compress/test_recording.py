import numpy as np
import onnx_ir as ir

from jitcore.compress.recording import input_rows, record
from jitcore.config import TARGETS
from jitcore.graph.editor import Editor
from jitcore.runtime import Runtime
from tests.graphs import run
from tests.passes.rules.cases import graph
from tests.traps.kit import rand


def test_inner_values_are_computed_by_the_runtime_that_was_given():
    sessions = []

    class Counting(Runtime):
        def session(self, model, **options):
            sessions.append(model)
            return super().session(model, **options)

    model, feeds = graph("x[N,4]", "h = Relu(x) y = Neg(h)")
    editor = Editor(ir.from_proto(model), TARGETS["cpu"], Counting())
    for feed, values in zip(feeds, record(editor, {"h"}, feeds), strict=True):
        np.testing.assert_array_equal(values["h"], np.maximum(feed["x"], 0))
    assert len(sessions) == 1


def test_a_convolutions_rows_are_what_its_weight_multiplies():
    weight = rand(6, 2, 3, 2)
    body = "y = Conv<group = 2, strides = [2, 1], dilations = [1, 2], pads = [1, 0, 2, 1]>(x, w)"
    model, (feed, _) = graph("x[N,4,7,6]", body, w=weight)
    rows = input_rows(ir.from_proto(model).graph.node(0), (3, 2), feed["x"], 10**6)
    products = rows @ weight.reshape(2, 3, -1).transpose(0, 2, 1)
    expected = np.moveaxis(run(model, feed)[0], 1, -1).reshape(-1, 6)
    np.testing.assert_allclose(np.concatenate(products, axis=1), expected, atol=1e-4)
