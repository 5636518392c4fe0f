"""onnx_ir.Model to ModelProto: the inverse of decode.py. The model is never changed.

onnx_ir.serde writes types and numbers here, but not graphs. Its writer has no hook for a tensor: it
loads every weight into the proto, and renames the model's tensors. It also adds a value_info for
each initializer, sorts metadata, and drops unnamed outputs at the end of a node.
tests/io/test_serde.py shows each fault.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import onnx
import onnx_ir as ir

from jitcore.errors import InvalidModel
from jitcore.io import extras, fields
from jitcore.io.fields import write_labels, write_properties, write_type, write_value_info

# Fills in the data of a TensorProto that already has its name, type and dims. The flag says that
# the tensor is an initializer or a Constant, the two kinds that runtimes load from external data.
TensorWriter = Callable[[onnx.TensorProto, ir.TensorProtocol, bool], None]

_FIRST_IR_WITH_FUNCTION_VALUE_INFO = 10


def encode_model(model: ir.Model, write_data: TensorWriter) -> onnx.ModelProto:
    return _Encoder(model, write_data).model()


class _Encoder:
    def __init__(self, model: ir.Model, write_data: TensorWriter) -> None:
        self._model = model
        self._write_data = write_data

    def model(self) -> onnx.ModelProto:
        model, proto = self._model, onnx.ModelProto()
        proto.ir_version = model.ir_version
        _copy_set(proto, model, "producer_name", "producer_version", "domain", "model_version")
        write_labels(proto, model)
        _write_opsets(proto.opset_import, model.opset_imports)
        self._graph(proto.graph, model.graph)
        for function in model.functions.values():
            self._function(proto.functions.add(), function)
        for device in model.device_configurations:
            proto.configuration.append(ir.serde.serialize_model_configuration(device))
        proto.training_info.extend(extras.TRAINING_INFO.of(model) or ())
        return proto

    def _graph(self, proto: onnx.GraphProto, graph: ir.Graph) -> None:
        proto.SetInParent()
        _copy_set(proto, graph, "name")
        write_labels(proto, graph)
        stored = list(graph.initializers.values())
        inputs = list(graph.inputs)
        for value in inputs:
            write_value_info(proto.input.add(), value)
        if self._model.ir_version <= fields.LAST_IR_LISTING_INITIALIZERS:
            for value in stored:
                if not value.is_graph_input():
                    write_value_info(proto.input.add(), value, as_stored=True)
                    inputs.append(value)
        for value in graph.outputs:
            write_value_info(proto.output.add(), value)
        listed = {*inputs, *graph.outputs}
        for value in stored:
            self._initializer(proto, value)
            # A tensor states its own type and shape.
            if value not in listed and (value.doc_string or value.metadata_props):
                write_value_info(proto.value_info.add(), value, as_stored=True)
        produced = self._nodes(proto.node, graph)
        _write_value_infos(proto.value_info, (v for v in produced if v not in listed))
        for value in dict.fromkeys([*inputs, *stored, *produced]):
            if names := extras.QUANTIZATION_ANNOTATION.of(value):
                note = proto.quantization_annotation.add(tensor_name=value.name)
                write_properties(note.quant_parameter_tensor_names, names)

    def _initializer(self, graph: onnx.GraphProto, value: ir.Value) -> None:
        if value.const_value is not None:
            self._tensor(graph.initializer.add(), value.const_value, value.name, is_weight=True)
        elif (sparse := extras.SPARSE_INITIALIZER.of(value)) is not None:
            graph.sparse_initializer.append(sparse)
            graph.sparse_initializer[-1].values.name = value.name or ""
        else:
            raise InvalidModel(f"Initializer {value.name!r} has no data. Set its const_value.")

    def _tensor(
        self, proto: onnx.TensorProto, tensor: ir.TensorProtocol, name: str | None, is_weight: bool
    ) -> None:
        if name:
            proto.name = name
        proto.data_type = tensor.dtype.value
        proto.dims.extend(tensor.shape.numpy())
        write_labels(proto, tensor)
        self._write_data(proto, tensor, is_weight)

    def _function(self, proto: onnx.FunctionProto, function: ir.Function) -> None:
        _copy_set(proto, function, "name", "domain", "overload")
        write_labels(proto, function)
        _write_opsets(proto.opset_import, function.opset_imports)
        proto.input.extend(value.name or "" for value in function.inputs)
        proto.output.extend(value.name or "" for value in function.outputs)
        for attribute in function.attributes.values():
            if attribute.value is None:
                proto.attribute.append(attribute.name)
            else:
                self._attribute(proto.attribute_proto.add(), attribute, is_weight=False)
        # A function has no initializers, so those that a rewrite gave its body become Constants.
        for name, tensor in function.graph.initializers.tensor_items():
            node = proto.node.add(op_type="Constant", output=[name])
            self._attribute(node.attribute.add(), ir.AttrTensor("value", tensor), is_weight=True)
        produced = self._nodes(proto.node, function.graph)
        if self._model.ir_version >= _FIRST_IR_WITH_FUNCTION_VALUE_INFO:
            _write_value_infos(proto.value_info, [*function.inputs, *produced])

    def _nodes(self, protos: Any, graph: ir.Graph) -> list[ir.Value]:
        """Write the nodes, and return the values that they produce."""
        produced: list[ir.Value] = []
        for node in graph:
            proto = protos.add(
                op_type=node.op_type,
                input=["" if value is None else value.name for value in node.inputs],
                output=[value.name or "" for value in node.outputs],
                name=node.name or None,
                domain=node.domain or None,
                overload=node.overload or None,
            )
            write_labels(proto, node)
            for attribute in node.attributes.values():
                is_weight = node.op_type == "Constant" and not node.domain
                self._attribute(proto.attribute.add(), attribute, is_weight)
            for placement in node.device_configurations:
                written = ir.serde.serialize_node_device_configuration(placement)
                proto.device_configurations.append(written)
            produced += node.outputs
        return produced

    def _attribute(self, proto: Any, attribute: ir.Attr, is_weight: bool) -> None:
        kinds, value = ir.AttributeType, attribute.value
        if attribute.type in fields.NUMBER_ATTRIBUTES and not attribute.ref_attr_name:
            ir.serde.serialize_attribute_into(proto, attribute)
            return
        _copy_set(proto, attribute, "name", "type", "doc_string", "ref_attr_name")
        if attribute.ref_attr_name:
            return
        match attribute.type:
            case kinds.STRING:
                proto.s = _bytes(value)
            case kinds.STRINGS:
                proto.strings.extend(map(_bytes, value))
            case kinds.TENSOR:
                self._tensor(proto.t, value, value.name, is_weight)
            case kinds.TENSORS:
                for item in value:
                    self._tensor(proto.tensors.add(), item, item.name, is_weight=False)
            case kinds.GRAPH:
                self._graph(proto.g, value)
            case kinds.GRAPHS:
                for item in value:
                    self._graph(proto.graphs.add(), item)
            case kinds.SPARSE_TENSOR:
                proto.sparse_tensor.CopyFrom(value)
            case kinds.SPARSE_TENSORS:
                proto.sparse_tensors.extend(value)
            case kinds.TYPE_PROTO:
                write_type(proto.tp, value.type, value.shape)
            case kinds.TYPE_PROTOS:
                for item in value:
                    write_type(proto.type_protos.add(), item.type, item.shape)


def _write_value_infos(protos: Any, values: Iterable[ir.Value]) -> None:
    for value in values:
        if value.name and (value.type is not None or value.doc_string or value.metadata_props):
            write_value_info(protos.add(), value)


def _write_opsets(protos: Any, opsets: Mapping[str, int]) -> None:
    for domain, version in opsets.items():
        protos.add(domain=domain or None, version=version)


def _copy_set(proto: Any, source: object, *names: str) -> None:
    """Copy the fields that are not empty: an empty one that is set takes room too."""
    for name in names:
        if value := getattr(source, name):
            setattr(proto, name, value)


def _bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else value
