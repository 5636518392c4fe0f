"""Computing each value once, and storing each constant once."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator

import numpy as np
import onnx_ir as ir

from jitcore.graph.editor import MAX_GROWTH, Editor
from jitcore.graph.engine import RuleSet
from jitcore.graph.evaluate import is_deterministic
from jitcore.graph.nodes import (
    Array,
    graphs_in,
    home_of,
    is_op,
    reader_count,
    subgraphs_of,
    tensor_of,
)
from jitcore.graph.operators import COMMUTATIVE
from jitcore.io.weights import elements_at

DEAD_CODE = RuleSet()

_FINGERPRINT_ELEMENTS = 32
_PLAIN_ATTRIBUTES = ("INT", "INTS", "FLOAT", "FLOATS", "STRING", "STRINGS")

_Weight = tuple[ir.Value, ir.TensorProtocol]


@DEAD_CODE.sweep
def equal_constants(g: Editor) -> int:
    merged = 0
    first: dict[Hashable, ir.Value] = {}
    for value, tensor in _stored(g):
        if tensor.nbytes > MAX_GROWTH or not reader_count(value):
            continue
        key = (tensor.dtype, tensor.shape.numpy(), bytes(tensor.tobytes()))
        earlier = first.get((g.model.graph, key)) or first.setdefault((value.graph, key), value)
        if earlier is not value and (earlier.is_initializer() or earlier.graph is value.graph):
            g.substitute(value, earlier)
            merged += 1
    return merged


@DEAD_CODE.sweep
def equal_weights(g: Editor) -> int:
    """Exporters store a tied embedding twice, often once transposed for the output layer."""
    alike: dict[Hashable, list[_Weight]] = defaultdict(list)
    for value, tensor in _stored(g):
        # A runtime fuses DequantizeLinear with a layer only if the codes are that layer's alone.
        if (
            tensor.nbytes > MAX_GROWTH
            and reader_count(value)
            and not _feeds(value, "DequantizeLinear")
        ):
            alike[tensor.dtype, *sorted(tensor.shape.numpy())].append((value, tensor))
    equal: dict[Hashable, list[_Weight]] = defaultdict(list)
    for kind, weights in alike.items():
        for value, tensor in weights if len(weights) > 1 else ():
            equal[kind, _fingerprint(value, tensor, g)].append((value, tensor))
    return sum(_merge(weights, g) for weights in equal.values() if len(weights) > 1)


def _stored(g: Editor) -> Iterator[_Weight]:
    for graph in list(graphs_in(g.model.graph)):
        values = [*graph.initializers.values()]
        values += [node.outputs[0] for node in graph if is_op(node, "Constant")]
        for value in values:
            tensor = tensor_of(value)
            if (
                tensor is not None
                and tensor.dtype != ir.DataType.STRING
                and not value.is_graph_output()
            ):
                yield value, tensor


def _feeds(value: ir.Value, op_type: str) -> bool:
    return any(is_op(reader, op_type) for reader in value.consumers())


def _fingerprint(value: ir.Value, tensor: ir.TensorProtocol, g: Editor) -> bytes:
    """A few elements; of a matrix from its diagonal, which a transposed copy shares."""
    if value not in g.fingerprints:
        shape = tensor.shape.numpy()
        count, step = (min(shape), shape[1] + 1) if len(shape) == 2 else (tensor.size, 1)
        spread = range(0, count * step, step * math.ceil(count / _FINGERPRINT_ELEMENTS))
        g.fingerprints[value] = elements_at(tensor, spread)
    return g.fingerprints[value]


def _merge(weights: list[_Weight], g: Editor) -> int:
    merged = 0
    first: dict[Hashable, ir.Value] = {}
    # A table that is looked up must keep its rows, so it comes first and is the one to stay.
    for value, tensor in sorted(weights, key=lambda weight: not _feeds(weight[0], "Gather")):
        array = tensor.numpy()
        key, flipped = _digest(array), False
        if key not in first and array.ndim == 2 and not _feeds(value, "Gather"):
            transposed_key = _digest(array.T)
            key, flipped = (transposed_key, True) if transposed_key in first else (key, False)
        if first.setdefault(key, value) is value:
            continue
        earlier = first[key] = _visible_from(value, first[key], g)
        g.move_to(next(iter(home_of(value))))
        g.substitute(value, g.op("Transpose", earlier, perm=[1, 0]) if flipped else earlier)
        merged += 1
    g.move_to(None)
    return merged


def _digest(array: Array) -> Hashable:
    digest = hashlib.sha256()
    rows = max(1, (1 << 20) * len(array) // array.size)
    for start in range(0, len(array), rows):
        digest.update(np.ascontiguousarray(array[start : start + rows]).view(np.uint8).data)
    return array.shape, digest.digest()


def _visible_from(place: ir.Value, weight: ir.Value, g: Editor) -> ir.Value:
    """The weight as an initializer of `place`'s graph, or else moved to the main one."""
    tensor = tensor_of(weight)
    if tensor is None or (weight.is_initializer() and weight.graph in (place.graph, g.model.graph)):
        return weight
    g.move_to(next(iter(g.model.graph)))
    moved = g.constant(tensor, weight)
    g.substitute(weight, moved)
    return moved


@DEAD_CODE.sweep
def common_subexpressions(g: Editor) -> int:
    """Also merges different computations of the same dimensions, as shape chains are."""
    merged = _merge_nodes(g.model.graph, {}, g)
    g.move_to(None)
    return merged


def merge_duplicates(g: Editor) -> None:
    g.move_to(None)
    equal_constants(g)
    common_subexpressions(g)


def _merge_nodes(graph: ir.Graph, seen: dict[Hashable, ir.Node], g: Editor) -> int:
    merged, own = 0, []
    for node in list(graph):
        for inner in subgraphs_of(node):
            merged += _merge_nodes(inner, seen, g)
        if node.graph is None or (key := _key(node, g)) is None:
            continue
        earlier = seen.get(key)
        if earlier is None or earlier.graph is None:
            seen[key] = node
            own.append(key)
        elif _can_merge(node, earlier, g):
            g.move_to(node)
            g.replace(node, earlier.outputs)
            merged += 1
    for key in own:
        seen.pop(key, None)
    return merged


def _can_merge(node: ir.Node, earlier: ir.Node, g: Editor) -> bool:
    """Merging a graph output needs an Identity to keep its name, which may take only tensors."""
    if is_op(node, "Identity"):
        return False  # the editor would insert it again
    return all(
        g.can_bypass(old, new) or (g.opset > 0 and g.fact(old).dtype is not None)
        for old, new in zip(node.outputs, earlier.outputs, strict=False)
    )


def _key(node: ir.Node, g: Editor) -> Hashable:
    """Equal only for nodes with equal results. None for a node that must stay."""
    # A runtime runs a quantized layer on integers only if it has its own QDQ pair.
    if is_op(node, "Constant", "QuantizeLinear", "DequantizeLinear") or not is_deterministic(node):
        return None
    if not any(map(reader_count, node.outputs)):
        return None
    fact = g.fact(node.outputs[0])
    if fact.elements is not None and len(node.outputs) == 1:
        return fact.dtype, fact.shape, *fact.elements
    attributes = []
    for name, held in sorted(node.attributes.items()):
        if held.type.name in _PLAIN_ATTRIBUTES:
            attributes.append((name, repr(held.value)))  # repr tells 0.0 from -0.0
        elif held.type == ir.AttributeType.TENSOR and held.value.size == 1:
            attributes.append((name, repr((held.value.dtype, held.value.numpy().tolist()))))
        else:
            return None
    inputs = frozenset(node.inputs) if is_op(node, *COMMUTATIVE) else node.inputs
    used = tuple(bool(output.name) for output in node.outputs)
    return node.op_identifier(), inputs, tuple(attributes), used
