import onnx

import jitcore
from tests.traps.kit import build, rand


def layer(body="y = MatMul(x, w)", **more):
    return build(f"(float[N,64] x) => (float[N,64] y) {{ {body} }}", w=rand(64, 64), **more)


def notes(model, **settings):
    return " ".join(jitcore.optimize(model, config=jitcore.Config(**settings)).report.notes)


def test_compression_settings_without_compression_are_pointed_out():
    assert notes(layer()) == ""
    assert notes(layer(), block_size=16) == (
        "block_size had no effect, as compression did not run (switched off). "
        "Ask for it with --weights int8."
    )


def test_weights_that_are_inputs_come_with_a_remedy():
    model = layer()
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, [64, 64]))
    assert "keep_initializers_as_inputs=False" in notes(model, weights="int8")
