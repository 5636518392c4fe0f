"""decode.py, encode.py, fields.py and weights.py: what goes in comes out."""

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node

from jitcore.io.reading import copy_model, from_proto, read_model
from jitcore.io.writing import serialized_size, stage_model, to_proto
from tests.io.builders import (
    FLOAT,
    info,
    linear,
    model_of,
    run,
    save,
    sparse,
    weight,
    weights_everywhere,
)


def maps():
    one = helper.make_map_type_proto(TensorProto.STRING, helper.make_tensor_type_proto(FLOAT, []))
    many = helper.make_sequence_type_proto(one)
    maybe = helper.make_optional_type_proto(many)
    nodes = [
        make_node("ZipMap", ["x"], ["z"], domain="ai.onnx.ml", classlabels_strings=["a", "é"]),
        make_node("Optional", ["z"], ["y"], type=many),
    ]
    return model_of(
        nodes,
        [info("x", ["N", 2]), helper.make_value_info("m", one)],
        [helper.make_value_info("y", maybe)],
        value_info=[helper.make_value_info("z", many)],
        domains={"ai.onnx.ml": 3},
    )


def other_types():
    tensor = helper.make_tensor_type_proto(FLOAT, [-1, None, "N", 0], ["A", "B", "C", "D"])
    tensor.denotation = "IMAGE"
    opaque = onnx.TypeProto()
    opaque.opaque_type.name = "Handle"
    only_shape = onnx.TypeProto()
    only_shape.tensor_type.shape.dim.add(dim_value=2)
    types = [
        tensor,
        opaque,
        only_shape,
        helper.make_tensor_type_proto(FLOAT, []),
        helper.make_tensor_type_proto(FLOAT, None),
        helper.make_sparse_tensor_type_proto(FLOAT, [2, "N"]),
        helper.make_optional_type_proto(helper.make_sequence_type_proto(tensor)),
    ]
    inputs = [helper.make_value_info(f"x{i}", proto) for i, proto in enumerate(types)]
    return model_of([], inputs, inputs)


def sparse_weights():
    nodes = [
        make_node("Constant", [], ["c"], sparse_value=sparse("k")),
        make_node("MatMul", ["x", "s"], ["a"]),
        make_node("MatMul", ["a", "c"], ["y"]),
    ]
    return model_of(nodes, [info("x")], [info("y")], sparse_initializer=[sparse("s")])


def documented():
    proto = weights_everywhere()
    graph, function = proto.graph, proto.functions[0]
    graph.value_info.extend([info("w", (32, 32)), info("a")])
    function.value_info.append(info("p"))
    parts = [proto, graph, function, graph.node[0], graph.input[0], graph.output[0]]
    for i, part in enumerate([*parts, *graph.initializer, *graph.value_info]):
        part.doc_string = f"doc {i}"
        part.metadata_props.add(key="z", value=str(i))
        part.metadata_props.add(key="a", value="")
    graph.node[1].attribute[0].doc_string = "an attribute"
    proto.producer_name, proto.producer_version, proto.domain, proto.model_version = (
        "p",
        "1",
        "d",
        7,
    )
    for name in ("x", "a", "y"):
        note = graph.quantization_annotation.add(tensor_name=name)
        note.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="w")
    proto.training_info.add().algorithm.name = "step"
    proto.configuration.add(name="pair", num_devices=2)
    placement = graph.node[0].device_configurations.add(configuration_id="pair", pipeline_stage=1)
    placement.sharding_spec.add(tensor_name="w", device=[0, 1])
    return proto


def attributes():
    words = helper.make_tensor(
        "words", TensorProto.STRING, [300], [b"\xff\x00", b"", b"long" * 9] * 100
    )
    empty = helper.make_graph([], "empty", [info("i")], [info("i")])
    node = make_node(
        "Custom",
        ["x", "", "words"],
        ["y", "", ""],
        domain="custom",
        blob=b"\xff\xfe",
        blobs=[b"fine", b"\x80"],
        zero=0,
        floats=[0.1, float("inf")],
        tensors=[weight("t"), words],
        graphs=[empty, empty],
        sparses=[sparse("s")],
        types=[helper.make_tensor_type_proto(FLOAT, [1])],
    )
    return model_of([node], [info("x")], [info("y")], initializer=[words], domains={"custom": 1})


def function_attributes():
    proto = weights_everywhere()
    function = proto.functions[0]
    function.overload = proto.graph.node[-1].overload = "fast"
    function.attribute.append("required")
    function.attribute_proto.append(helper.make_attribute("table", weight("default")))
    function.node[1].attribute.add(name="a", ref_attr_name="required", type=onnx.AttributeProto.INT)
    return proto


def ir3():
    proto = linear()
    proto.ir_version, proto.opset_import[0].version = 3, 8
    proto.graph.input.append(info("w", (32, 32)))
    return proto


def input_with_default():
    proto = linear()
    proto.graph.input.append(info("w", (32, "M")))
    return proto


def constant_output():
    return model_of([], [], [info("w", ("N", 32))], initializer=[weight("w")])


def varints():
    stored = [helper.make_tensor(f"n{n}", TensorProto.INT64, [n], [1] * n) for n in (0, 3, 3000)]
    return model_of([], [info("x")], [info("x")], initializer=stored)


CASES = [
    attributes,
    constant_output,
    documented,
    function_attributes,
    input_with_default,
    ir3,
    maps,
    other_types,
    sparse_weights,
    varints,
    weights_everywhere,
]


@pytest.mark.parametrize("build", CASES)
def test_every_way_in_and_out_is_exact(build, tmp_path):
    proto = build()
    read = read_model(save(proto, tmp_path / "m.onnx"))
    for model in (read, from_proto(proto), copy_model(read)):
        assert to_proto(model) == proto
        assert serialized_size(model) == proto.ByteSize()
        with stage_model(model, None) as staged:
            assert staged.path.read_bytes() == proto.SerializeToString()
            assert staged.size == proto.ByteSize()


NUMERIC = [dtype for dtype in ir.DataType if dtype.name not in ("UNDEFINED", "STRING")]


@pytest.mark.parametrize("dtype", NUMERIC, ids=str)
def test_every_element_type_reads_the_same_in_every_storage(dtype, tmp_path):
    for size in (3, 4099):
        array = (np.arange(size) % 3 > 0).astype(np.float32).astype(dtype.numpy())
        if dtype == ir.DataType.FLOAT8E8M0:
            array = np.ones_like(array)  # it has no zero
        raw = ir.serde.serialize_tensor(ir.Tensor(array, name="raw"))
        typed = helper.make_tensor("typed", dtype.value, [size], array)
        proto = model_of([], [info("x")], [info("x")], initializer=[raw, typed])
        read = read_model(save(proto, tmp_path / "m.onnx"))
        assert serialized_size(read) == to_proto(read).ByteSize() <= proto.ByteSize()
        with stage_model(read, None, external_data=True) as staged:
            for model in (read, from_proto(proto), read_model(staged.path)):
                for tensor in model.graph.initializers.tensors():
                    assert tensor.numpy().dtype == array.dtype
                    assert tensor.numpy().tobytes() == array.tobytes()
                    assert tensor.tobytes() == raw.raw_data
                    assert tensor.numpy().flags.aligned
                    assert not tensor.numpy().flags.writeable


def test_ir3_weights_are_constants_and_new_ones_get_listed():
    model = from_proto(ir3())
    assert [value.name for value in model.graph.inputs] == ["x"]
    new = ir.Value(name="new", type=ir.TensorType(ir.DataType.FLOAT))
    new.const_value = ir.tensor(np.ones(2, np.float32))
    model.graph.register_initializer(new)
    proto = to_proto(model)
    onnx.checker.check_model(proto, full_check=True)
    assert [value.name for value in proto.graph.input] == ["x", "w", "new"]
    model.ir_version = 4
    assert [value.name for value in to_proto(model).graph.input] == ["x"]


def test_a_sparse_initializer_is_no_constant_and_follows_a_rename():
    model = from_proto(sparse_weights())
    value = model.graph.initializers["s"]
    assert value.const_value is None
    assert (value.dtype, value.shape) == (ir.DataType.FLOAT, [32, 32])
    value.name = "renamed"
    assert to_proto(model).graph.sparse_initializer[0].values.name == "renamed"


def test_a_map_type_prints_and_has_no_dtype():
    (output,) = from_proto(maps()).graph.outputs
    assert str(output.type) == "Optional(Sequence(Map(STRING, FLOAT)))"
    assert output.dtype is None


def test_unsorted_nodes_are_sorted_even_when_only_a_subgraph_shows_it():
    proto = weights_everywhere()
    nodes = list(proto.graph.node)
    for order in ([4, 3, 2, 1, 0], [3, 4, 0, 1, 2]):
        shuffled = weights_everywhere()
        shuffled.graph.ClearField("node")
        shuffled.graph.node.extend(nodes[i] for i in order)
        result = to_proto(from_proto(shuffled))
        onnx.checker.check_model(result)
        np.testing.assert_array_equal(run(result), run(proto))


def test_the_long_name_of_the_standard_domain_is_normalized():
    proto = linear()
    proto.opset_import[0].domain = proto.graph.node[0].domain = "ai.onnx"
    assert to_proto(from_proto(proto)) == linear()


def test_a_doc_string_that_is_not_utf8_is_kept_readable():
    proto = linear()
    proto.MergeFromString(b"\x32\x04caf\xe9")
    assert to_proto(from_proto(proto)).doc_string == "caf\\xe9"


def test_initializers_of_a_function_body_become_constants():
    model = from_proto(weights_everywhere())
    (function,) = model.functions.values()
    value = ir.Value(name="moved", const_value=function[0].attributes["value"].as_tensor())
    function.graph.register_initializer(value)
    function[1].replace_input_with(1, value)
    np.testing.assert_array_equal(run(to_proto(model)), run(weights_everywhere()))


def change_everything(model):
    bodies = [*model.graphs(), *(function.graph for function in model.functions.values())]
    for graph in bodies:
        tensors = list(graph.initializers.tensors())
        for value in [*graph.inputs, *graph.initializers.values()]:
            value.name += "_renamed"
            value.dtype = ir.DataType.DOUBLE
            value.metadata_props["new"] = "1"
        tensors += [n.attributes["value"].as_tensor() for n in graph if n.op_type == "Constant"]
        for tensor in tensors:
            tensor.name, tensor.doc_string = "other", "other"
            tensor.metadata_props["new"] = "1"
            with pytest.raises(ValueError, match="read-only"):
                tensor.numpy()[...] = 0
    ir.to_proto(model)
    to_proto(model)


def test_the_callers_proto_never_changes():
    proto = documented()
    change_everything(from_proto(proto))
    assert proto == documented()


def test_the_callers_model_never_changes_and_its_arrays_are_shared():
    original = ir.from_proto(weights_everywhere())
    array = np.ones((32, 32), np.float32)
    original.graph.initializers["w"].const_value = tensor = ir.Tensor(array, name="own name")
    before = to_proto(original)
    copy = copy_model(original)
    assert np.shares_memory(copy.graph.initializers["w"].const_value.numpy(), array)
    change_everything(copy)
    assert to_proto(original) == before
    assert tensor.name == "own name"
    assert array.flags.writeable


def test_every_kind_of_ir_tensor_is_written_like_onnx_ir_writes_it():
    transposed = np.arange(600, dtype=np.float32).reshape(20, 30).T
    tensors = [
        ir.Tensor(transposed),
        ir.LazyTensor(lambda: ir.Tensor(transposed), ir.DataType.FLOAT, ir.Shape([30, 20])),
        ir.PackedTensor(np.ones(2000, np.uint8), ir.DataType.INT4, shape=[3999]),
        ir.Tensor((np.arange(3999) % 7).astype(ir.DataType.INT4.numpy())),
        ir.StringTensor([b"a", b"b\0"], shape=ir.Shape([2])),
    ]
    model = from_proto(linear())
    for i, tensor in enumerate(tensors):
        model.graph.register_initializer(ir.Value(name=f"t{i}", const_value=tensor))
    with stage_model(copy_model(model), None) as staged:
        written = onnx.load(staged.path)
    assert written == to_proto(model)
    assert written.graph.initializer == ir.to_proto(model).graph.initializer
