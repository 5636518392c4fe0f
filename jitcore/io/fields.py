"""Types, text and metadata between protobuf and the IR, where onnx_ir.serde falls short.

It has no maps, passes on text that is not UTF-8 as bytes that cannot be written, and sorts
metadata by key.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import onnx
import onnx_ir as ir

from jitcore.errors import InvalidModel

# Up to this IR version every initializer is listed as an input, and none can be overridden.
LAST_IR_LISTING_INITIALIZERS = 3
NUMBER_ATTRIBUTES = {ir.AttributeType[name] for name in ("INT", "INTS", "FLOAT", "FLOATS")}

_DATA_TYPES = {dtype.value: dtype for dtype in ir.DataType}


class VerbatimType(ir.OpaqueType):
    """A type that onnx_ir has no class for, such as a map or a sequence of maps."""

    def __init__(self, proto: onnx.TypeProto) -> None:
        self.serialized = proto.SerializeToString()
        # Opaque types compare by name.
        super().__init__("jitcore", self.serialized.hex())

    def __repr__(self) -> str:
        return _spell(onnx.TypeProto.FromString(self.serialized))

    __str__ = __repr__


def _spell(proto: onnx.TypeProto) -> str:
    if proto.HasField("map_type"):
        key = _DATA_TYPES.get(proto.map_type.key_type, "?")
        return f"Map({key}, {_spell(proto.map_type.value_type)})"
    if proto.HasField("sequence_type"):
        return f"Sequence({_spell(proto.sequence_type.elem_type)})"
    if proto.HasField("optional_type"):
        return f"Optional({_spell(proto.optional_type.elem_type)})"
    return str(_DATA_TYPES.get(proto.tensor_type.elem_type, "?"))


def data_type(number: int) -> ir.DataType:
    if number not in _DATA_TYPES:
        raise InvalidModel(
            f"Element type {number} is unknown. If the model is new, upgrade onnx and onnx-ir."
        )
    return _DATA_TYPES[number]


def text(value: str | bytes) -> str:
    """protobuf gives bytes for text that is not UTF-8, and refuses to take them back."""
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")


def read_properties(entries: Iterable[onnx.StringStringEntryProto]) -> dict[str, str]:
    return {text(entry.key): text(entry.value) for entry in entries}


def write_properties(entries: Any, properties: Mapping[str, str]) -> None:
    for key, value in properties.items():
        entries.add(key=key, value=value)


def read_labels(proto: Any, target: Any) -> None:
    """Copy the doc string and the metadata, which models, graphs, nodes and values all have."""
    if proto.doc_string:
        target.doc_string = text(proto.doc_string)
    if proto.metadata_props:
        target.metadata_props.update(read_properties(proto.metadata_props))


def write_labels(proto: Any, source: Any) -> None:
    if source.doc_string:
        proto.doc_string = source.doc_string
    if source.metadata_props:
        write_properties(proto.metadata_props, source.metadata_props)


def read_type(proto: onnx.TypeProto) -> tuple[ir.TypeProtocol | None, ir.Shape | None]:
    kind = proto.WhichOneof("value")
    if kind is None:
        return None, None
    denotation = text(proto.denotation) or None
    if kind in ("tensor_type", "sparse_tensor_type"):
        tensor = getattr(proto, kind)
        shape = _read_shape(tensor.shape) if tensor.HasField("shape") else None
        if not tensor.elem_type and shape is None:
            return None, None
        layout = ir.TensorType if kind == "tensor_type" else ir.SparseTensorType
        return layout(data_type(tensor.elem_type), denotation=denotation), shape
    if kind in ("sequence_type", "optional_type"):
        element, shape = read_type(getattr(proto, kind).elem_type)
        if element is not None and not isinstance(element, VerbatimType):
            container = ir.SequenceType if kind == "sequence_type" else ir.OptionalType
            return container(element, denotation=denotation), shape
    elif kind == "opaque_type":
        domain, name = text(proto.opaque_type.domain), text(proto.opaque_type.name)
        return ir.OpaqueType(domain or None, name or None, denotation=denotation), None
    return VerbatimType(proto), None


def _read_shape(proto: onnx.TensorShapeProto) -> ir.Shape:
    dims = list(proto.dim)
    return ir.Shape(
        [
            dim.dim_value if dim.HasField("dim_value") else text(dim.dim_param) or None
            for dim in dims
        ],
        denotations=[text(dim.denotation) or None for dim in dims],
        frozen=True,
    )


def write_type(
    proto: onnx.TypeProto, type_: ir.TypeProtocol | None, shape: ir.Shape | None
) -> None:
    if type_ is None:
        return
    if isinstance(type_, VerbatimType):
        proto.MergeFromString(type_.serialized)
        return
    ir.serde.serialize_type_into(proto, type_)
    if shape is not None and not isinstance(type_, ir.OpaqueType):
        ir.serde.serialize_shape_into(proto, shape)
    if isinstance(type_, ir.TensorType) and not type_.dtype:
        proto.tensor_type.ClearField("elem_type")  # the file gave only a shape


def read_value_info(proto: onnx.ValueInfoProto, value: ir.Value) -> None:
    type_, shape = read_type(proto.type)
    if type_ is not None:
        value.type, value.shape = type_, shape
    read_labels(proto, value)


def write_value_info(proto: onnx.ValueInfoProto, value: ir.Value, as_stored: bool = False) -> None:
    """With `as_stored`, a value's tensor decides its type and shape, whatever the value says."""
    proto.name = value.name or ""
    if (tensor := value.const_value) is not None and (as_stored or value.type is None):
        write_type(proto.type, ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy()))
    else:
        write_type(proto.type, value.type, value.shape)
    write_labels(proto, value)
