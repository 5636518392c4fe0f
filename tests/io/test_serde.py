"""The faults of onnx_ir.serde for which decode.py and encode.py walk the graph themselves.

A failure here is good news: the library has mended that fault, and our code for it may go.
test_round_trip.py shows that jitcore keeps the same models exactly.
"""

import numpy as np
import onnx_ir as ir
import pytest
from onnx.helper import make_node

from tests.io.builders import info, linear, model_of, sparse
from tests.io.test_round_trip import documented, maps, sparse_weights


def through_serde(proto):
    return ir.to_proto(ir.from_proto(proto))


def custom(outputs=("y",), **attributes):
    node = make_node("Custom", ["x"], outputs, domain="custom", **attributes)
    return model_of([node], [info("x")], [info("y")], domains={"custom": 1})


@pytest.mark.parametrize("build", [maps, sparse_weights, lambda: custom(blobs=[b"\x80"])])
def test_it_cannot_read_maps_sparse_attributes_or_binary_strings(build):
    with pytest.raises(ir.serde.SerdeError):
        ir.from_proto(build())


def test_it_cannot_write_text_that_was_not_utf8():
    proto = linear()
    proto.MergeFromString(b"\x32\x04caf\xe9")
    model = ir.from_proto(proto)
    with pytest.raises(ir.serde.SerdeError):
        ir.to_proto(model)


def test_it_drops_sparse_initializers_and_training_info():
    proto = model_of([], [info("x")], [info("x")], sparse_initializer=[sparse("s")])
    proto.training_info.add().algorithm.name = "step"
    written = through_serde(proto)
    assert not written.graph.sparse_initializer
    assert not written.training_info


def test_it_accepts_an_undefined_name():
    proto = linear()
    proto.graph.node[0].input[0] = "undefined"
    assert ir.from_proto(proto).graph[0].inputs[0].name == "undefined"


def test_a_rename_writes_into_the_callers_proto():
    proto = linear()
    ir.from_proto(proto).graph.initializers["w"].name = "renamed"
    assert proto.graph.initializer[0].name == "renamed"


def test_writing_loads_every_weight_and_renames_its_tensor():
    def load():
        loads.append(1)
        return ir.Tensor(np.ones((32, 32), np.float32))

    model, loads = ir.from_proto(linear()), []
    tensor = ir.LazyTensor(load, ir.DataType.FLOAT, ir.Shape([32, 32]), name="own")
    model.graph.initializers["w"].const_value = tensor
    ir.to_proto(model)
    assert loads
    assert tensor.name == "w"


def test_it_adds_a_value_info_for_each_initializer():
    assert [value.name for value in through_serde(linear()).graph.value_info] == ["w"]


def test_it_drops_unnamed_outputs_at_the_end():
    assert through_serde(custom(["y", "", ""])).graph.node[0].output == ["y"]


def test_it_sorts_metadata_and_repeats_that_of_initializers():
    written = through_serde(documented())
    assert [entry.key for entry in written.metadata_props] == ["a", "z"]
    assert len(written.graph.initializer[0].metadata_props) == 4
