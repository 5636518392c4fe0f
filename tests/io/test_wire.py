import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from jitcore.errors import InvalidModel
from jitcore.io import wire
from jitcore.io.reading import from_proto, read_model
from jitcore.io.weights import FileTensor
from jitcore.io.writing import serialized_size, to_proto
from tests.io.builders import info, linear, model_of, save, weights_everywhere

MODEL = weights_everywhere().SerializeToString()

# Sizes around the threshold, and around the points where a length takes one more byte.
SIZES = st.sampled_from([0, 127, 1024, 1025, 16384]).flatmap(
    lambda edge: st.integers(max(edge - 40, 0), edge + 2)
)


@settings(max_examples=60, deadline=None)
@given(st.lists(st.tuples(SIZES, st.integers(0, 3), st.booleans()), max_size=5))
def test_cutting_and_splicing_restores_the_bytes(tensors):
    proto = onnx.ModelProto(ir_version=10)
    for i, (size, depth, is_constant) in enumerate(tensors):
        graph = proto.graph
        for _ in range(depth):
            graph = graph.node.add().attribute.add().g
        tensor = graph.node.add().attribute.add().t if is_constant else graph.initializer.add()
        tensor.raw_data, tensor.doc_string = bytes([i + 1]) * size, "follows the data"
    data = proto.SerializeToString()
    skeleton = onnx.ModelProto.FromString(wire.cut_weights(data))
    pieces = wire.open_gaps(skeleton.SerializeToString())
    filled = [data[p.where : p.where + p.size] if isinstance(p, wire.Gap) else p for p in pieces]
    assert b"".join(filled) == data
    assert wire.total_size(pieces) == len(data)
    gaps = sum(isinstance(piece, wire.Gap) for piece in pieces)
    assert gaps == sum(size > wire.SMALL for size, _, _ in tensors)


@settings(max_examples=40, deadline=None)
@given(
    st.sampled_from(["float32", "float64", "float16", "int64", "uint8", "complex64"]),
    SIZES,
    st.booleans(),
)
def test_a_tensor_reads_as_onnx_reads_it_in_any_field(tmp_path_factory, dtype, nbytes, raw):
    values = np.random.default_rng(nbytes).random(nbytes // np.dtype(dtype).itemsize) * 200
    values, kind = values.astype(dtype), helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    stored = [helper.make_tensor("w", kind, values.shape, values, raw=raw)]
    path = tmp_path_factory.getbasetemp() / "typed.onnx"
    save(model_of([], [info("x")], [info("x")], initializer=stored), path)
    tensor = read_model(path).graph.initializers["w"].const_value
    expected = numpy_helper.to_array(onnx.load(path).graph.initializer[0])
    np.testing.assert_array_equal(tensor.numpy(), expected, strict=True)
    is_bytes = raw or dtype in ("float32", "float64")
    assert isinstance(tensor, FileTensor) == (is_bytes and values.nbytes > wire.SMALL)


def test_names_in_rare_types_need_not_be_utf8(tmp_path):
    opaque = onnx.TypeProto(denotation="@@")
    opaque.opaque_type.name = opaque.opaque_type.domain = "@@"
    sparse = helper.make_sparse_tensor_type_proto(onnx.TensorProto.FLOAT, ["@@"], ["@@"])
    inputs = [helper.make_value_info("a", opaque), helper.make_value_info("b", sparse)]
    path = tmp_path / "m.onnx"
    path.write_bytes(model_of([], inputs, inputs).SerializeToString().replace(b"@@", b"H\x92"))
    a, b = (value.type for value in to_proto(read_model(path)).graph.input)
    assert a.opaque_type.name == b.sparse_tensor_type.shape.dim[0].dim_param == "H\\x92"


def test_concatenated_messages_merge_as_protobuf_merges_them(tmp_path):
    extra = onnx.ModelProto()
    extra.graph.initializer.add(name="v", data_type=2, dims=[2000], raw_data=b"\7" * 2000)
    path = tmp_path / "m.onnx"
    path.write_bytes(linear().SerializeToString() + extra.SerializeToString())
    assert to_proto(read_model(path)) == onnx.load(path)


def test_every_cut_is_refused(tmp_path):
    data = linear().SerializeToString()
    path = tmp_path / "m.onnx"
    for size in [*range(1, 60), *range(len(data) - 60, len(data))]:
        path.write_bytes(data[:size])
        with pytest.raises(InvalidModel):
            read_model(path)


def structure_offsets():
    offsets, position = [], 0
    for piece in wire.open_gaps(wire.cut_weights(MODEL)):
        if isinstance(piece, bytes):
            offsets += range(position, position + len(piece))
        position += wire.total_size([piece])
    return offsets


@settings(max_examples=200, deadline=None)
@given(st.dictionaries(st.sampled_from(structure_offsets()), st.integers(0, 255), max_size=3))
def test_damage_gives_a_model_that_onnx_also_reads_or_a_clear_error(tmp_path_factory, changes):
    data = bytearray(MODEL)
    for offset, byte in changes.items():
        data[offset] = byte
    path = tmp_path_factory.getbasetemp() / "damaged.onnx"
    path.write_bytes(data)
    try:
        model = read_model(path)
    except InvalidModel:
        assert data != MODEL
        return
    proto = to_proto(model)
    assert serialized_size(model) == proto.ByteSize()
    assert proto == to_proto(from_proto(onnx.load(path)))
