"""Putting the body of a function, or the one branch of an If that can run, in place of its node.

onnx_ir's InlinePass knows nothing of the editor's names and facts, copies a function's weights for
each call, and has no limit on the size of the result.
"""

import graphlib
from collections.abc import Iterable, Mapping

import onnx_ir as ir

from jitcore.errors import InvalidModel
from jitcore.graph.editor import MAX_GROWTH, Editor
from jitcore.graph.names import Names
from jitcore.graph.nodes import bodies_of, is_op, subgraphs_of, walk
from jitcore.io.decode import MAX_SUBGRAPH_DEPTH

MAX_INLINED_NODES = 1_000_000
_ALWAYS_INLINED_NODES = 50_000
_MAX_EXPANSION = 200  # times the stored nodes: a real model calls a function once a layer


class _SharedWeights:
    """Holds the functions' large constants in the main graph, so that all calls share each."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._values: dict[int, ir.Value] = {}  # a value keeps its tensor, and so the id, alive

    def shared(self, value: ir.Value, tensor: ir.TensorProtocol | None) -> ir.Value | None:
        if tensor is None or tensor.nbytes <= MAX_GROWTH:
            return None
        held = self._values.get(id(tensor))
        if held is None or not held.is_initializer():
            name = self._editor.names.fresh(value.name or "c")
            held = self._values[id(tensor)] = ir.Value(name=name, const_value=tensor)
            self._editor.model.graph.register_initializer(held)
        return held


class _Copier:
    """Copies nodes under fresh names. `bound` maps values to copies; outer values stay."""

    def __init__(
        self, names: Names, arguments: Mapping[str, ir.Attr], weights: _SharedWeights | None = None
    ) -> None:
        self.bound: dict[ir.Value | None, ir.Value | None] = {}
        self._names, self._arguments, self._weights = names, arguments, weights

    def nodes(self, nodes: Iterable[ir.Node]) -> list[ir.Node]:
        return [self._node(node) for node in nodes if not self._shares_constant(node)]

    def _shares_constant(self, node: ir.Node) -> bool:
        held = node.attributes.get("value") if is_op(node, "Constant") else None
        given = held and self._attribute(held)
        return given is not None and self._shares(node.outputs[0], given.value)

    def _shares(self, value: ir.Value, tensor: ir.TensorProtocol | None) -> bool:
        if self._weights is None or value.is_graph_input() or value.is_graph_output():
            return False
        if (shared := self._weights.shared(value, tensor)) is not None:
            self.bound[value] = shared
        return shared is not None

    def _node(self, node: ir.Node) -> ir.Node:
        return ir.Node(
            node.domain,
            node.op_type,
            [self.bound.get(value, value) for value in node.inputs],
            list(filter(None, map(self._attribute, node.attributes.values()))),
            overload=node.overload,
            outputs=list(map(self._value, node.outputs)),
            name=node.name and self._names.fresh(node.name),
        )

    def _value(self, value: ir.Value) -> ir.Value:
        if (copy := self.bound.get(value)) is None:
            name = value.name and self._names.fresh(value.name)
            copy = self.bound[value] = ir.Value(name=name, const_value=value.const_value)
            if value.is_graph_input() or value.is_graph_output():
                copy.type = value.type
        return copy

    def _attribute(self, held: ir.Attr) -> ir.Attr | None:
        if held.is_ref():
            given = self._arguments.get(held.ref_attr_name or "")
            if given is None or given.value is None:
                return None
            held = ir.Attr(held.name, given.type, given.value)
        if held.type == ir.AttributeType.GRAPH:
            return ir.AttrGraph(held.name, self._graph(held.value))
        if held.type == ir.AttributeType.GRAPHS:
            return ir.AttrGraphs(held.name, list(map(self._graph, held.value)))
        return held

    def _graph(self, graph: ir.Graph) -> ir.Graph:
        inner = _Copier(self._names, self._arguments, self._weights)
        inner.bound = dict(self.bound)
        inputs = list(map(inner._value, graph.inputs))
        initializers = [
            inner._value(value)
            for value in graph.initializers.values()
            if not inner._shares(value, value.const_value)
        ]
        nodes = inner.nodes(graph)
        outputs = list(map(inner._value, graph.outputs))
        return ir.Graph(inputs, outputs, nodes=nodes, initializers=initializers, name=graph.name)


def splice_branch(branch: ir.Graph, editor: Editor) -> list[ir.Value | None] | None:
    """Build the branch's nodes at the anchor and return its outputs."""
    copier = _Copier(editor.names, {})
    for value in branch.initializers.values():
        if value.const_value is None:
            return None  # sparse
        copier.bound[value] = editor.constant(value.const_value, value.name)
    for node in copier.nodes(branch):
        editor.insert(node)
    return [copier.bound.get(value, value) for value in branch.outputs]


def inline_functions(editor: Editor) -> int:
    """Replace each call of a local function by its body, and return the number of calls."""
    model, calls = editor.model, 0
    if not model.functions or not can_inline(model):
        return 0
    pending, weights = list(walk(model.graph)), _SharedWeights(editor)
    while pending:
        call = pending.pop()
        function = model.functions.get(call.op_identifier())
        if function is None or call.graph is None:
            continue
        for domain, version in function.opset_imports.items():
            model.opset_imports.setdefault(domain, version)
        editor.move_to(call)
        copier = _Copier(editor.names, {**function.attributes, **call.attributes}, weights)
        copier.bound = dict.fromkeys(function.inputs)
        copier.bound.update(zip(function.inputs, call.inputs, strict=False))
        for node in copier.nodes(function):
            editor.insert(node)
        editor.replace(call, [copier.bound[value] for value in function.outputs])
        for node in editor.created:
            pending += [*(inner for graph in subgraphs_of(node) for inner in walk(graph)), node]
        calls += 1
    editor.move_to(None)
    model.functions.clear()
    return calls


def can_inline(model: ir.Model) -> bool:
    """Whether the inlined model would be of a size to work on, and shallow enough to be read."""
    stored = sum(1 for body in bodies_of(model) for _ in walk(body))
    most = min(max(_ALWAYS_INLINED_NODES, _MAX_EXPANSION * stored), MAX_INLINED_NODES)
    return inlined_size(model) <= most and _inlined_depth(model) <= MAX_SUBGRAPH_DEPTH


def inlined_size(model: ir.Model) -> int:
    """The number of nodes once every call is inlined, which nesting can make exponential."""
    sizes: dict[ir.OperatorIdentifier, int] = {}

    def size(graph: ir.Graph) -> int:
        return sum(sizes.get(node.op_identifier(), 1) for node in walk(graph))

    for key in _callees_first(model):
        sizes[key] = size(model.functions[key].graph) or 1  # even an empty call takes work
    return size(model.graph)


def _inlined_depth(model: ir.Model) -> int:
    depths: dict[ir.OperatorIdentifier, int] = {}

    def depth(graph: ir.Graph) -> int:
        return max(map(below, graph), default=0)

    def below(node: ir.Node) -> int:
        own = max((1 + depth(graph) for graph in subgraphs_of(node)), default=0)
        return own + depths.get(node.op_identifier(), 0)

    for key in _callees_first(model):
        depths[key] = depth(model.functions[key].graph)
    return depth(model.graph)


def _callees_first(model: ir.Model) -> list[ir.OperatorIdentifier]:
    callees = {
        key: {node.op_identifier() for node in walk(function.graph)} & model.functions.keys()
        for key, function in model.functions.items()
    }
    try:
        return list(graphlib.TopologicalSorter(callees).static_order())
    except graphlib.CycleError as error:
        raise InvalidModel(
            f"The model's function {error.args[1][0][1]!r} calls itself, which ONNX forbids."
        ) from error
