"""Questions about nodes, values and graphs that need no analysis."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from jitcore.graph.internals import use_count

Array = NDArray[Any]

_GRAPH_TYPES = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)
# What exporters write on every dynamic axis alike, without meaning that they are equal.
_PLACEHOLDERS = frozenset({"", "?", "*", "-1", "none", "null", "unk", "unknown", "dynamic"})
_LITERAL_TYPES: dict[str, Any] = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    """Whether the node is one of these operators of the standard domain."""
    return node is not None and node.op_type in op_types and not node.domain


def produced_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that makes `value`, if it is one of these standard operators."""
    node = value.producer() if value is not None else None
    return node if is_op(node, *op_types) else None


def exclusively_from(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """Like `produced_by`, if the value has only one reader, and that is in the same graph.

    Only then does fusing the two remove the producer, and move no work into a loop's body.
    """
    node = produced_by(value, *op_types)
    return node if value is not None and node is not None and only_reader(value) else None


def reader_count(value: ir.Value) -> int:
    """How many node inputs read the value, plus one if it is a graph output."""
    return use_count(value) + value.is_graph_output()


def operand(node: ir.Node, index: int) -> ir.Value:
    """A required input."""
    value = node.inputs[index]
    assert value is not None, f"{node.op_type} lacks its input {index}"
    return value


def optional(node: ir.Node, index: int) -> ir.Value | None:
    """An optional input."""
    return node.inputs[index] if index < len(node.inputs) else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def tensor_of(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The value's tensor if it is a constant. An input's default value is not one."""
    if value is None:
        return None
    node = value.producer()
    if node is None:
        return None if value.is_graph_input() else value.const_value
    if not is_op(node, "Constant") or len(node.attributes) != 1:
        return None
    ((name, held),) = node.attributes.items()
    if name == "value" and not held.is_ref():
        return held.as_tensor()
    if name in _LITERAL_TYPES and not held.is_ref():
        return ir.Tensor(np.array(held.value, _LITERAL_TYPES[name]))
    return None


def constant(value: ir.Value | None) -> Array | None:
    """The value's contents if it is a constant. They must not be written to."""
    tensor = tensor_of(value)
    return None if tensor is None else tensor.numpy()


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    found: list[ir.Graph] = []
    for held in node.attributes.data.values():  # five times as fast as through the UserDict
        if held.type in _GRAPH_TYPES and not held.is_ref():
            found += [held.value] if held.type == ir.AttributeType.GRAPH else held.value
    return found


def walk(graph: ir.Graph) -> Iterator[ir.Node]:
    """Every node in running order, the nodes of a subgraph just before the node that holds it."""
    for node in graph:
        for inner in subgraphs_of(node):
            yield from walk(inner)
        yield node


def graphs_in(graph: ir.Graph) -> Iterator[ir.Graph]:
    """The graph and every graph nested in it, outermost first."""
    yield graph
    for node in graph:
        for inner in subgraphs_of(node):
            yield from graphs_in(inner)


def bodies_of(model: ir.Model) -> list[ir.Graph]:
    """The main graph, and the body of each local function."""
    return [model.graph, *(function.graph for function in model.functions.values())]


def defined_in(graph: ir.Graph) -> Iterator[ir.Value]:
    """The values of this graph alone."""
    yield from graph.inputs
    yield from (value for value in graph.initializers.values() if not value.is_graph_input())
    for node in graph:
        yield from node.outputs


def home_of(item: ir.Node | ir.Value) -> ir.Graph:
    graph = item.graph
    assert graph is not None, f"{item.name} is in no graph"
    return graph


def opset_of(model: ir.Model) -> int:
    """The version of the standard domain, or 0 for a model that does not import it."""
    return model.opset_imports.get("", 0)


def opset_ids(model: ir.Model) -> list[onnx.OperatorSetIdProto]:
    """The model's imports, as onnx's own functions take them."""
    return [onnx.helper.make_opsetid(*entry) for entry in model.opset_imports.items()]


def reads(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and the outer values that its subgraphs capture."""
    found = [value for value in node.inputs if value is not None]
    for graph in subgraphs_of(node):
        inner = [value for item in graph for value in reads(item)]
        found += [value for value in inner if value.graph is not graph]
    return found


def node_bytes(node: ir.Node) -> int:
    """A low estimate of the room that a node takes in the file."""
    names = [node.op_type, node.name, *node.attributes]
    names += [value.name for value in (*node.inputs, *node.outputs) if value is not None]
    return sum(len(name) + 2 for name in names if name)


def axis_name(dim: int | ir.SymbolicDim) -> str | None:
    """A dynamic axis's name, if it has a real one. Axes of one name have the same size."""
    name = "" if isinstance(dim, int) else str(dim.value)
    return None if name.lower() in _PLACEHOLDERS else name


def only_reader(value: ir.Value) -> ir.Node | None:
    """The one node that reads the value, if it is in the same graph and nothing else does."""
    readers = value.consumers() if reader_count(value) == 1 else ()
    return readers[0] if readers and readers[0].graph is value.graph else None
