"""ModelProto to onnx_ir.Model, checking it on the way.

onnx_ir.serde has no hook for a tensor, a type or an attribute, and further walks to correct its
result take longer than this one. It fails on maps, sparse attributes and binary strings, drops
sparse initializers and training info, only logs undefined names, and returns tensors that write
into the caller's proto when renamed. tests/io/test_serde.py shows each fault.

Where onnx_ir has no form of its own, the result has these:

- A map, alone or inside a sequence or optional, is a `VerbatimType`, with no dtype or shape.
- A sparse initializer is in `graph.initializers` with `const_value` None. A sparse attribute's
  value is its SparseTensorProto.
- A string attribute that is not UTF-8 is `bytes`.
- In IR 3, initializers are not in `graph.inputs`; they are listed there again on writing.
"""

import copy
import dataclasses
from collections import ChainMap
from collections.abc import Callable, Iterable
from typing import Any

import onnx
import onnx_ir as ir

from jitcore.errors import InvalidModel
from jitcore.io import extras, fields, weights
from jitcore.io.fields import read_labels, read_properties, read_type, read_value_info, text
from jitcore.support.garbage import rare_collections

TensorReader = Callable[[onnx.TensorProto], ir.TensorProtocol]
_Scope = ChainMap[str, ir.Value]

# protobuf parses 100 levels of messages, and a subgraph takes three.
MAX_SUBGRAPH_DEPTH = 30

_REMEDY = "Export the model again."


@rare_collections()
def decode_model(proto: onnx.ModelProto, read_tensor: TensorReader) -> ir.Model:
    """Build the IR. The proto is left unchanged, and only `read_tensor` may keep parts of it."""
    if not proto.HasField("graph") or proto.ir_version < 1:
        missing = "IR version" if proto.HasField("graph") else "graph"
        raise InvalidModel(f"It has no {missing}, so it is not a whole ONNX model. {_REMEDY}")
    if not proto.opset_import:
        raise InvalidModel(f"It names no opset: it is cut off, or older than ONNX 1.0. {_REMEDY}")
    return _Decoder(proto, read_tensor).model()


class _Decoder:
    def __init__(self, proto: onnx.ModelProto, read_tensor: TensorReader) -> None:
        self._proto = proto
        self._read_tensor = read_tensor
        self._devices = {
            entry.name: ir.serde.deserialize_model_configuration(entry)
            for entry in proto.configuration
        }
        self._not_yet_produced: set[ir.Value] = set()
        self._unsorted = False

    def model(self) -> ir.Model:
        proto = self._proto
        graph = self._sorted(self._graph(proto.graph, ChainMap()))
        graph.opset_imports.update(_opsets(proto.opset_import))
        model = ir.Model(
            graph,
            ir_version=proto.ir_version,
            producer_name=text(proto.producer_name) or None,
            producer_version=text(proto.producer_version) or None,
            domain=text(proto.domain) or None,
            model_version=proto.model_version or None,
            functions=[self._function(function) for function in proto.functions],
            device_configurations=tuple(self._devices.values()),
        )
        read_labels(proto, model)
        if proto.training_info:
            extras.TRAINING_INFO.attach(model, list(map(copy.deepcopy, proto.training_info)))
        return model

    def _sorted(self, graph: ir.Graph) -> ir.Graph:
        if self._unsorted:
            self._unsorted = False
            try:
                graph.sort()
            except ValueError:
                raise InvalidModel(f"The nodes of {graph.name!r} form a cycle. {_REMEDY}") from None
        return graph

    def _graph(self, proto: onnx.GraphProto, outer: _Scope) -> ir.Graph:
        if len(outer.maps) > MAX_SUBGRAPH_DEPTH + 1:
            raise InvalidModel(f"Subgraphs are nested more than {MAX_SUBGRAPH_DEPTH} deep.")
        values: dict[str, ir.Value] = {}
        inputs = [_define(values, info.name) for info in proto.input]
        for info, value in zip(proto.input, inputs, strict=True):
            read_value_info(info, value)
        initializers = self._initializers(proto, values)
        if self._proto.ir_version <= fields.LAST_IR_LISTING_INITIALIZERS:
            inputs = [value for value in inputs if value not in initializers]
        nodes = self._nodes(proto.node, values, outer)
        listed = set(inputs)
        _annotate(proto.value_info, values, skip=listed)
        outputs = [_output(values, info.name, proto.name) for info in proto.output]
        for info, value in zip(proto.output, outputs, strict=True):
            # A value that is both an input and an output keeps the input's declaration.
            declared = value.type, value.shape
            read_value_info(info, value)
            if value in listed and declared[0] is not None:
                value.type, value.shape = declared
        interface = listed.union(outputs)
        for value, stored in initializers.items():
            # The interface stays as declared: an input with a default may be fed in other shapes.
            if value not in interface or value.type is None:
                value.type, value.shape = stored
        for note in proto.quantization_annotation:
            if note.tensor_name in values:
                names = read_properties(note.quant_parameter_tensor_names)
                extras.QUANTIZATION_ANNOTATION.attach(values[note.tensor_name], names)
        name = text(proto.name) or None
        graph = ir.Graph(inputs, outputs, nodes=nodes, initializers=list(initializers), name=name)
        read_labels(proto, graph)
        return graph

    def _initializers(
        self, proto: onnx.GraphProto, values: dict[str, ir.Value]
    ) -> dict[ir.Value, tuple[ir.TensorType, ir.Shape]]:
        """Define the stored values, and return the type and shape that each is stored in."""
        found = {}
        for dense in proto.initializer:
            # Of two initializers with one name the last counts, as in onnxruntime.
            value = values.get(dense.name) or _define(values, dense.name)
            value.const_value = tensor = self._read_tensor(dense)
            found[value] = ir.TensorType(tensor.dtype), ir.Shape(dense.dims, frozen=True)
        for sparse in proto.sparse_initializer:
            value = values.get(sparse.values.name) or _define(values, sparse.values.name)
            value.const_value = None
            extras.SPARSE_INITIALIZER.attach(value, self._sparse(sparse))
            dtype = fields.data_type(sparse.values.data_type)
            found[value] = ir.TensorType(dtype), ir.Shape(sparse.dims, frozen=True)
        return found

    def _sparse(self, proto: onnx.SparseTensorProto) -> onnx.SparseTensorProto:
        """Return a checked copy that needs no external file."""
        sparse = copy.deepcopy(proto)
        for part in (sparse.values, sparse.indices):
            if part.data_location == onnx.TensorProto.EXTERNAL:
                part.raw_data = self._read_tensor(part).tobytes()
                part.ClearField("data_location")
                part.ClearField("external_data")
            elif part.data_type:
                weights.read_tensor(part)
        return sparse

    def _function(self, proto: onnx.FunctionProto) -> ir.Function:
        values: dict[str, ir.Value] = {}
        inputs = [_define(values, name) for name in proto.input]
        nodes = self._nodes(proto.node, values, ChainMap())
        _annotate(proto.value_info, values, skip=set())
        outputs = [_output(values, name, proto.name) for name in proto.output]
        body = ir.Graph(inputs, outputs, nodes=nodes, name=text(proto.name))
        body.opset_imports.update(_opsets(proto.opset_import))
        read_labels(proto, body)
        attributes = [ir.Attr(text(n), ir.AttributeType.UNDEFINED, None) for n in proto.attribute]
        attributes += [self._attribute(entry, ChainMap()) for entry in proto.attribute_proto]
        identifier = text(proto.domain), text(proto.name), text(proto.overload)
        return ir.Function(*identifier, graph=self._sorted(body), attributes=attributes)

    def _nodes(
        self, protos: Iterable[onnx.NodeProto], values: dict[str, ir.Value], outer: _Scope
    ) -> list[ir.Node]:
        # Outputs come first, because nodes may arrive in any order.
        outputs = [
            [_define(values, name) if name else ir.Value(name="") for name in proto.output]
            for proto in protos
        ]
        self._not_yet_produced.update(value for group in outputs for value in group)
        scope = outer.new_child(values)
        return [self._node(*pair, scope) for pair in zip(protos, outputs, strict=True)]

    def _node(self, proto: onnx.NodeProto, outputs: list[ir.Value], scope: _Scope) -> ir.Node:
        try:
            inputs = [scope[name] if name else None for name in proto.input]
        except KeyError as error:
            raise InvalidModel(
                f"The {proto.op_type!r} node {proto.name!r} reads {error.args[0]!r}, which no "
                f"input, initializer or node defines. {_REMEDY}"
            ) from None
        if not self._not_yet_produced.isdisjoint(inputs):
            self._unsorted = True
        node = ir.Node(
            text(proto.domain),
            text(proto.op_type),
            inputs,
            [self._attribute(attribute, scope) for attribute in proto.attribute],
            overload=text(proto.overload),
            outputs=outputs,
            name=text(proto.name),
        )
        read_labels(proto, node)
        self._not_yet_produced.difference_update(outputs)
        for entry in proto.device_configurations:
            placement = ir.serde.deserialize_node_device_configuration(entry, dict(scope))
            if device := self._devices.get(entry.configuration_id):
                placement = dataclasses.replace(placement, configuration=device)
            node.device_configurations += (placement,)
        return node

    def _attribute(self, proto: onnx.AttributeProto, scope: _Scope) -> ir.Attr:
        kind, reference = ir.AttributeType(proto.type), text(proto.ref_attr_name) or None
        if kind == ir.AttributeType.UNDEFINED and not reference:
            raise InvalidModel(f"Attribute {proto.name!r} has no type. {_REMEDY}")
        value = None if reference else onnx.helper.get_attribute_value(proto)
        if kind not in fields.NUMBER_ATTRIBUTES:
            value = self._attribute_value(value, scope)
        doc_string = text(proto.doc_string) or None
        return ir.Attr(text(proto.name), kind, value, reference, doc_string=doc_string)

    def _attribute_value(self, value: object, scope: _Scope) -> Any:
        match value:
            case bytes():
                return _text_or_bytes(value)
            case onnx.TensorProto():
                return self._read_tensor(value)
            case onnx.GraphProto():
                return self._graph(value, scope)
            case onnx.SparseTensorProto():
                return self._sparse(value)
            case onnx.TypeProto():
                return ir.TypeAndShape(*read_type(value))
            case list():
                return tuple(self._attribute_value(item, scope) for item in value)
        return value


def _define(values: dict[str, ir.Value], name: str) -> ir.Value:
    if not name or not isinstance(name, str):
        raise InvalidModel(f"A value is named {name!r}; names are non-empty UTF-8. {_REMEDY}")
    if name in values:
        raise InvalidModel(f"The value {name!r} is defined twice in one graph. {_REMEDY}")
    values[name] = value = ir.Value(name=name)
    return value


def _output(values: dict[str, ir.Value], name: str, graph_name: str) -> ir.Value:
    if name not in values:
        raise InvalidModel(f"Nothing in {graph_name!r} defines its output {name!r}. {_REMEDY}")
    return values[name]


def _annotate(
    infos: Iterable[onnx.ValueInfoProto], values: dict[str, ir.Value], skip: set[ir.Value]
) -> None:
    for info in infos:
        if (value := values.get(info.name)) is not None and value not in skip:
            read_value_info(info, value)


def _opsets(entries: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    # onnx_ir spells the standard domain "" on nodes, so the imports have to as well.
    return {"" if e.domain == "ai.onnx" else text(e.domain): e.version for e in entries}


def _text_or_bytes(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data
