"""Computing ahead of time what does not depend on the input, without growing the file."""

from collections import Counter

import numpy as np
import onnx_ir as ir

from jitcore.graph.editor import MAX_GROWTH, Editor
from jitcore.graph.engine import Replacement, RuleSet
from jitcore.graph.inlining import splice_branch
from jitcore.graph.nodes import Array, attribute, is_op, node_bytes, reader_count, reads, tensor_of
from jitcore.passes.decoders import undoes_compression

FOLDING = RuleSet()

_MAX_NODES = 64
_MAX_SCRATCH_BYTES = 64 << 20


@FOLDING.on("Constant")
def constant_to_initializer(node: ir.Node, g: Editor) -> Replacement:
    (output,) = node.outputs
    tensor = tensor_of(output)
    if tensor is None or output.is_graph_output() or g.model.ir_version < 4:
        return None
    return g.constant(tensor, output)


@FOLDING.on("If")
def decided_branch(node: ir.Node, g: Editor) -> Replacement:
    match g.fact(node.inputs[0]).integers:
        case [condition]:
            return splice_branch(attribute(node, "then_branch" if condition else "else_branch"), g)
    return None


@FOLDING.on()
def known_elements(node: ir.Node, g: Editor) -> Replacement:
    """Shape arithmetic on an input's fixed axes is constant, although the input is not."""
    fact = g.fact(node.outputs[0])
    if fact.computable or fact.integers is None or fact.dtype is None:
        return None
    return g.constant(np.array(fact.integers, fact.dtype.numpy()).reshape(fact.static_shape))


@FOLDING.on()
def constant_inputs(node: ir.Node, g: Editor) -> Replacement:
    """Fold a node, with the constant nodes before it whose results were too large to keep."""
    if is_op(node, "Constant", "Identity") or not g.fact(node.outputs[0]).computable:
        return None
    if not g.opset and any(output.is_graph_output() for output in node.outputs):
        return None  # a constant output needs a Constant node, and so the standard domain
    nodes, leaves = _sources(node)
    if len(nodes) > _MAX_NODES or undoes_compression(nodes, leaves, _predicted_bytes(node, g)):
        return None
    freed = _bytes_freed(nodes, leaves, g)
    allowed = freed + min(MAX_GROWTH, max(g.spare_bytes, 0))
    scratch = max(_MAX_SCRATCH_BYTES, 2 * sum(tensor.nbytes for tensor in leaves.values()))
    if _predicted_bytes(node, g) > allowed or any(_predicted_bytes(n, g) > scratch for n in nodes):
        return None
    results = _compute(nodes, leaves, scratch, g)
    if results is None:
        return None
    stored = sum(_bytes_of(array) for array in results if array is not None)
    if stored > allowed:
        return None
    g.spare_bytes -= max(stored - freed, 0)
    largest = max(leaves, key=lambda value: leaves[value].nbytes, default=None)
    name = largest if stored > MAX_GROWTH else None  # a weight keeps its name
    return [None if array is None else g.constant(array, name) for array in results]


def _sources(root: ir.Node) -> tuple[list[ir.Node], dict[ir.Value, ir.TensorProtocol]]:
    """The nodes that compute `root`, in running order, and the constants that they read."""
    nodes: dict[ir.Node, None] = {}
    leaves: dict[ir.Value, ir.TensorProtocol] = {}
    pending = [root]
    while pending and len(nodes) + len(pending) <= 2 * _MAX_NODES:
        missing = None
        for value in reads(pending[-1]):
            if (tensor := tensor_of(value)) is not None:
                leaves[value] = tensor
            elif value.producer() not in nodes:
                missing = value.producer()
        if missing is None:
            nodes[pending.pop()] = None
        else:
            pending.append(missing)
    return [*nodes, *pending], leaves


def _bytes_freed(nodes: list[ir.Node], leaves: dict[ir.Value, ir.TensorProtocol], g: Editor) -> int:
    root, freed = nodes[-1], 0
    released: Counter[ir.Value] = Counter()
    for node in reversed(nodes):
        if node is root or all(released[out] == reader_count(out) for out in node.outputs):
            released.update(reads(node))
            freed += node_bytes(node)
    for value, tensor in leaves.items():
        if released[value] == reader_count(value):
            freed += tensor.nbytes
        elif value in root.inputs and tensor.nbytes > MAX_GROWTH and _is_partitioned(value, g):
            freed += _predicted_bytes(root, g)
    return freed


def _is_partitioned(value: ir.Value, g: Editor) -> bool:
    """Whether all its readers fold into no more bytes than it has, as a weight's slices do."""
    if value.is_graph_output() or reader_count(value) > _MAX_NODES:
        return False
    facts = [g.fact(output) for reader in value.consumers() for output in reader.outputs]
    if not all(fact.computable and fact.nbytes is not None for fact in facts):
        return False
    return sum(fact.nbytes or 0 for fact in facts) <= (g.fact(value).nbytes or 0)


def _predicted_bytes(node: ir.Node, g: Editor) -> int:
    return sum(g.fact(output).nbytes or 0 for output in node.outputs if reader_count(output))


def _compute(
    nodes: list[ir.Node], leaves: dict[ir.Value, ir.TensorProtocol], scratch: int, g: Editor
) -> list[Array | None] | None:
    """Evaluate the nodes in order, keeping each value only until its last reader."""
    known: dict[ir.Value, Array] = {}
    last_reader = {value: node for node in nodes for value in reads(node)}
    for node in nodes:
        known |= {v: leaves[v].numpy() for v in reads(node) if v in leaves and v not in known}
        sizes = [g.fact(output).nbytes for output in node.outputs if output.name]
        fits = None not in sizes and sum(filter(None, sizes)) <= scratch
        results = g.evaluator.evaluate(node, {v: known[v] for v in reads(node)}, scratch, fits=fits)
        if results is None:
            return None
        known = {v: array for v, array in known.items() if last_reader.get(v) is not node}
        pairs = zip(node.outputs, results, strict=True)
        known.update((value, array) for value, array in pairs if array is not None)
    return [known[value] if reader_count(value) else None for value in nodes[-1].outputs]


def _bytes_of(array: Array) -> int:
    if array.dtype.kind in "OSU":
        return sum(len(item) + 2 for item in array.ravel().tolist())
    return int(np.ceil(array.size * ir.DataType.from_numpy(array.dtype).itemsize))
