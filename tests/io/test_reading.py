import io
import lzma
import os
import pickle
import tarfile
import tracemalloc
import zipfile

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import safetensors.numpy
from onnx import TensorProto, helper

from jitcore.errors import InvalidModel, InvalidType
from jitcore.io.decode import MAX_SUBGRAPH_DEPTH
from jitcore.io.reading import copy_model, file_size, from_proto, read_model
from jitcore.io.writing import stage_model, to_proto
from tests.io.builders import info, linear, model_of, save, save_external, weight


def zipped(name):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr(name, b"content")
    return data.getvalue()


NOT_MODELS = {
    "empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n",
    "HTML": b"\n<!DOCTYPE html><html>Not found</html>",
    r"\.ort file": b"\x14\0\0\0ORTM" + bytes(40),
    "PyTorch checkpoint": zipped("archive/data.pkl"),
    "zip archive": zipped("model.onnx"),
    "pickle": pickle.dumps({"w": [1.0]}, protocol=2),
    "safetensors": safetensors.numpy.save({"w": np.ones(3)}),
    "no graph": onnx.OperatorSetIdProto(domain="a", version=1).SerializeToString(),
    "protobuf other than": weight("w").SerializeToString(),
    "text.*ir_version": onnx.printer.to_text(linear()).encode(),
    "text.*Entry not found": b"Entry not found",
    "external data": weight("w").raw_data,
    "unfinished download": bytes(2000),
    "xz archive": lzma.compress(linear().SerializeToString()),
    "tar archive": tarfile.TarInfo("model.onnx").tobuf(),
    r"\.npz archive": zipped("x.npy"),
    "cut off": linear().SerializeToString()[:2000],
}


@pytest.mark.parametrize("message", NOT_MODELS)
def test_a_file_that_is_no_model_is_named_for_what_it_is(message, tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "m.onnx"
    path.write_bytes(NOT_MODELS[message])
    with pytest.raises(InvalidModel, match=rf"m\.onnx' is .*{message}"):
        read_model(path)


def test_paths_that_are_no_files(tmp_path):
    with pytest.raises(InvalidModel, match="does not exist"):
        read_model(tmp_path / "missing.onnx")
    with pytest.raises(InvalidModel, match="is a folder"):
        read_model(tmp_path)
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(InvalidModel, match="is a pipe"):
        read_model(tmp_path / "fifo")
    with pytest.raises(InvalidType, match="bytes"):
        read_model(b"\x08\x07")


@pytest.mark.parametrize("name", ["m.json", "m.txtpb", "Modèle Final.ONNX", "model"])
def test_the_name_does_not_choose_the_format(name, tmp_path):
    assert to_proto(read_model(str(save(linear(), tmp_path / name)))) == linear()


def undefined_input(proto):
    proto.graph.node[0].input[0] = "ghost"


def undefined_output(proto):
    proto.graph.output[0].name = "ghost"


def defined_twice(proto):
    proto.graph.node.append(proto.graph.node[0])


def cycle(proto):
    proto.graph.node[0].input[0] = "y"


def short_data(proto):
    proto.graph.initializer[0].raw_data = bytes(2000)


def huge_shape(proto):
    proto.graph.initializer[0].dims.extend([2**62, 2**62])


def negative_shape(proto):
    proto.graph.initializer[0].dims[:] = [-32, -32]


def no_data(proto):
    proto.graph.initializer[0].ClearField("raw_data")


def short_constant(proto):
    tensor = TensorProto(data_type=TensorProto.STRING, dims=[2], string_data=[b"one"])
    proto.graph.node.append(helper.make_node("Constant", [], ["c"], value=tensor))


def unknown_type(proto):
    proto.graph.initializer[0].data_type = 999


def no_opset(proto):
    proto.ClearField("opset_import")


DAMAGE = {
    undefined_input: "reads 'ghost', which no input",
    undefined_output: "defines its output 'ghost'",
    defined_twice: "'y' is defined twice",
    cycle: "form a cycle",
    short_data: "'w' holds 2,000 bytes, but its shape .32, 32. needs 4,096",
    huge_shape: "'w' holds 4,096 bytes",
    negative_shape: "sizes of 0 or more",
    no_data: "'w' holds 0 values",
    short_constant: "holds 1 strings",
    unknown_type: "type 999 is unknown",
    no_opset: "names no opset",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_an_inconsistent_model_is_refused(damage, tmp_path):
    proto = linear()
    damage(proto)
    with pytest.raises(InvalidModel, match=DAMAGE[damage]):
        from_proto(proto)
    with pytest.raises(InvalidModel, match=DAMAGE[damage]):
        read_model(save(proto, tmp_path / "m.onnx"))


@pytest.mark.parametrize("damage", [undefined_input, undefined_output, cycle, short_data, no_data])
def test_an_inconsistent_ir_model_is_refused(damage):
    proto = linear()
    damage(proto)
    with pytest.raises(InvalidModel, match=DAMAGE[damage]):
        copy_model(ir.from_proto(proto))


def nested(depth):
    proto = model_of([], [], [])
    graph = proto.graph
    for _ in range(depth):
        node = graph.node.add(op_type="Nest")
        graph = node.attribute.add(name="body", type=onnx.AttributeProto.GRAPH).g
    graph.input.append(info("x"))
    return proto


def test_nesting_up_to_the_limit_can_be_written_and_deeper_is_refused():
    with stage_model(from_proto(nested(MAX_SUBGRAPH_DEPTH)), None) as staged:
        assert to_proto(read_model(staged.path)) == nested(MAX_SUBGRAPH_DEPTH)
    with pytest.raises(InvalidModel, match="nested more than"):
        from_proto(nested(MAX_SUBGRAPH_DEPTH + 1))


def test_external_data_is_read_and_counted(tmp_path, monkeypatch):
    path = save_external(tmp_path / "m.onnx", offset=0, length=4096)
    monkeypatch.chdir(tmp_path)
    models = [read_model("m.onnx"), copy_model(ir.load("m.onnx"))]
    monkeypatch.chdir(tmp_path.parent)
    assert [to_proto(model) for model in models] == [linear(), linear()]
    assert file_size(path) == path.stat().st_size + 4096


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "other.bin"}, "'other.bin' is missing"),
        ({"location": ""}, "not a file name"),
        ({"location": "."}, "is a folder"),
        ({"location": "../weights.bin"}, "outside the model's folder"),
        ({"location": "link.bin"}, "outside the model's folder"),
        ({"offset": 1}, "too short"),
        ({"length": 100}, "holds 100 bytes"),
        ({"offset": -4}, "whole numbers"),
        ({"offset": "four"}, "whole numbers"),
    ],
)
def test_bad_external_data_is_refused(entries, message, tmp_path):
    save_external(tmp_path / "neighbour.onnx")
    path = save_external(tmp_path / "inner" / "m.onnx", **entries)
    path.with_name("link.bin").symlink_to(tmp_path / "weights.bin")
    with pytest.raises(InvalidModel, match=message):
        read_model(path)


def test_an_absolute_location_is_refused(tmp_path):
    with pytest.raises(InvalidModel, match="under a relative name"):
        read_model(save_external(tmp_path / "m.onnx", location=tmp_path / "weights.bin"))


def test_external_data_that_is_an_lfs_pointer_says_so(tmp_path):
    path = save_external(tmp_path / "m.onnx")
    path.with_name("weights.bin").write_bytes(NOT_MODELS["Git LFS pointer"])
    with pytest.raises(InvalidModel, match="git lfs pull"):
        read_model(path)


def test_a_proto_without_its_external_data_asks_for_the_path(tmp_path):
    proto = onnx.load(save_external(tmp_path / "m.onnx"), load_external_data=False)
    with pytest.raises(InvalidModel, match="Pass the model's path"):
        from_proto(proto)


def test_a_hugging_face_cache_is_read_and_its_blobs_are_never_written(tmp_path):
    blobs = tmp_path / "models--a--b" / "blobs"
    save_external(blobs / "0a1b")
    before = (blobs / "0a1b").read_bytes()
    folder = blobs.parent / "snapshots" / "main" / "onnx"
    folder.mkdir(parents=True)
    (blobs / "weights.bin").rename(blobs / "2c3d")
    (folder / "m.onnx").symlink_to("../../../blobs/0a1b")
    (folder / "weights.bin").symlink_to("../../../blobs/2c3d")
    model = read_model(folder / "m.onnx")
    assert to_proto(model) == to_proto(copy_model(ir.load(folder / "m.onnx"))) == linear()
    assert file_size(folder / "m.onnx") == len(before) + 4096
    with stage_model(model, folder / "m.onnx") as staged:
        staged.commit()
    assert (blobs / "0a1b").read_bytes() == before


def test_one_file_per_tensor_does_not_exhaust_descriptors(tmp_path):
    stored = [weight(f"w{i}", i) for i in range(100)]
    proto = model_of([], [info("x")], [info("x")], initializer=stored)
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    model = read_model(tmp_path / "m.onnx")
    assert list(to_proto(model).graph.initializer) == stored
    assert len(os.listdir("/dev/fd")) - before < 50  # noqa: PTH208


def test_inline_weights_pass_through_without_being_held(tmp_path):
    proto = linear()
    proto.graph.initializer.add(name="big", data_type=1, dims=[6 << 20], raw_data=bytes(24 << 20))
    path = save(proto, tmp_path / "m.onnx")
    tracemalloc.start()
    try:
        with stage_model(copy_model(read_model(path)), None) as staged:
            assert staged.size == path.stat().st_size
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 12 << 20


def test_a_model_outlives_its_file(tmp_path):
    path = save(linear(), tmp_path / "m.onnx")
    model = read_model(path)
    path.unlink()
    assert to_proto(model) == linear()


def test_a_file_overwritten_while_in_use_is_an_error(tmp_path):
    path = save(linear(), tmp_path / "m.onnx")
    model = read_model(path)
    save(linear(seed=1), path)
    os.utime(path, (1, 1))
    with pytest.raises(InvalidModel, match="changed while it was in use"):
        to_proto(model)


def test_reading_works_without_positional_reads(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "preadv")
    assert to_proto(read_model(save(linear(), tmp_path / "m.onnx"))) == linear()


def test_a_weight_that_several_threads_read_comes_back_whole(tmp_path):
    array = np.arange(5 << 20, dtype=np.float32)
    stored = [onnx.numpy_helper.from_array(array, "w")]
    path = save(model_of([], [info("x")], [info("x")], initializer=stored), tmp_path / "m.onnx")
    np.testing.assert_array_equal(read_model(path).graph.initializers["w"].const_value, array)
