import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jitcore.errors import InvalidModel
from jitcore.io import wire
from jitcore.io.models import from_proto, read_model, serialized_size, to_proto
from tests.io.builders import linear, weights_everywhere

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
