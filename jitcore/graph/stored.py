"""The tensors that a model file holds, read off their headers so that weights stay on disk."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from jitcore.graph.nodes import bodies_of, graphs_in

_TENSOR = ir.AttributeType.TENSOR
_NUMBER_LISTS = {ir.AttributeType.FLOATS: ("float32", 4), ir.AttributeType.INTS: ("int64", 8)}
_LONG_LIST = 64  # the trees of a classical model are attributes; a kernel's shape is no weight


@dataclass(frozen=True)
class StoredTensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int


def stored_tensors(model: ir.Model) -> Iterator[StoredTensor]:
    """Dense initializers, constants and long attributes, in subgraphs and functions too."""
    for outer in bodies_of(model):
        for graph in graphs_in(outer):
            for name, value in graph.initializers.items():
                if value.const_value is not None:
                    yield _described(name, value.const_value)
            for node in graph:
                yield from _in_attributes(node)


def bytes_by_type(tensors: Iterable[StoredTensor]) -> dict[str, int]:
    """The type that takes most room comes first."""
    totals: Counter[str] = Counter()
    for tensor in tensors:
        totals[tensor.dtype] += tensor.bytes
    return dict(totals.most_common())


def type_name(dtype: ir.DataType) -> str:
    """As NumPy and ml_dtypes name it."""
    if dtype in (ir.DataType.STRING, ir.DataType.UNDEFINED):
        return dtype.name.lower()
    return str(dtype.numpy().name)


def _in_attributes(node: ir.Node) -> Iterator[StoredTensor]:
    for held in node.attributes.data.values():
        if held.type == _TENSOR and not held.is_ref():
            yield _described(_attribute_name(node, held), held.as_tensor())
        elif held.type in _NUMBER_LISTS and (count := len(held.value or ())) >= _LONG_LIST:
            dtype, width = _NUMBER_LISTS[held.type]
            yield StoredTensor(_attribute_name(node, held), dtype, (count,), count * width)


def _attribute_name(node: ir.Node, held: ir.Attr) -> str:
    if node.op_type == "Constant" and node.outputs:
        return node.outputs[0].name or ""
    return f"{node.name or node.op_type}.{held.name}"


def _described(name: str, tensor: ir.TensorProtocol) -> StoredTensor:
    return StoredTensor(name, type_name(tensor.dtype), tuple(tensor.shape.numpy()), tensor.nbytes)
