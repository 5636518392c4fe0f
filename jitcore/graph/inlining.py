"""Putting the body of a function, or the one branch of an If that can run, in place of its node.

onnx_ir's InlinePass knows nothing of the editor's names and facts, copies a function's weights for
each call, and has no limit on the size of the result.
"""

import graphlib
from collections.abc import Callable, Iterable, Mapping

import onnx_ir as ir

from jitcore.errors import InvalidModel
from jitcore.graph.editor import MAX_GROWTH, Editor
from jitcore.graph.nodes import bodies_of, is_op, subgraphs_of, walk
from jitcore.io.decode import MAX_SUBGRAPH_DEPTH

MAX_INLINED_NODES = 1_000_000
_ALWAYS_INLINED_NODES = 50_000
_MAX_EXPANSION = 200  # times the stored nodes: a real model calls a function once a layer

_Measures = Mapping[ir.OperatorIdentifier, int]


class _Copier:
    """Copies nodes under fresh names. `bound` maps values to copies; outer values stay.

    With `weights`, a large constant moves to the main graph, where all calls share it. Its key is
    the id of its tensor, which the value keeps alive.
    """

    def __init__(
        self,
        editor: Editor,
        arguments: Mapping[str, ir.Attr],
        weights: dict[int, ir.Value] | None = None,
    ) -> None:
        self.bound: dict[ir.Value | None, ir.Value | None] = {}
        self._editor, self._arguments, self._weights = editor, arguments, weights

    def nodes(self, nodes: Iterable[ir.Node]) -> list[ir.Node]:
        return [self._node(node) for node in nodes if not self._shares_constant(node)]

    def _shares_constant(self, node: ir.Node) -> bool:
        held = node.attributes.get("value") if is_op(node, "Constant") else None
        given = held and self._attribute(held)
        return given is not None and self._shares(node.outputs[0], given.value)

    def _shares(self, value: ir.Value, tensor: ir.TensorProtocol | None) -> bool:
        if self._weights is None or value.is_graph_input() or value.is_graph_output():
            return False
        if tensor is None or tensor.nbytes <= MAX_GROWTH:
            return False
        shared = self._weights.get(id(tensor))
        if shared is None or not shared.is_initializer():
            name = self._editor.names.fresh(value.name or "c")
            shared = self._weights[id(tensor)] = ir.Value(name=name, const_value=tensor)
            self._editor.model.graph.register_initializer(shared)
        self.bound[value] = shared
        return True

    def _node(self, node: ir.Node) -> ir.Node:
        return ir.Node(
            node.domain,
            node.op_type,
            [self.bound.get(value, value) for value in node.inputs],
            list(filter(None, map(self._attribute, node.attributes.values()))),
            overload=node.overload,
            outputs=list(map(self._value, node.outputs)),
            name=node.name and self._editor.names.fresh(node.name),
        )

    def _value(self, value: ir.Value) -> ir.Value:
        if (copy := self.bound.get(value)) is None:
            name = value.name and self._editor.names.fresh(value.name)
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
        inner = _Copier(self._editor, self._arguments, self._weights)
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
    copier = _Copier(editor, {})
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
    pending, weights = list(walk(model.graph)), dict[int, ir.Value]()
    while pending:
        call = pending.pop()
        function = model.functions.get(call.op_identifier())
        if function is None or call.graph is None:
            continue
        for domain, version in function.opset_imports.items():
            model.opset_imports.setdefault(domain, version)
        editor.move_to(call)
        copier = _Copier(editor, {**function.attributes, **call.attributes}, weights)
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
    return inlined_size(model) <= most and _once_inlined(model, _depth) <= MAX_SUBGRAPH_DEPTH


def inlined_size(model: ir.Model) -> int:
    """The number of nodes once every call is inlined, which nesting can make exponential."""
    return _once_inlined(model, _size)


def _size(graph: ir.Graph, callees: _Measures) -> int:
    nodes = sum(callees.get(node.op_identifier(), 1) for node in walk(graph))
    return nodes or 1  # even an empty call takes work


def _depth(graph: ir.Graph, callees: _Measures) -> int:
    def below(node: ir.Node) -> int:
        own = max((1 + _depth(inner, callees) for inner in subgraphs_of(node)), default=0)
        return own + callees.get(node.op_identifier(), 0)

    return max(map(below, graph), default=0)


def _once_inlined(model: ir.Model, measure: Callable[[ir.Graph, _Measures], int]) -> int:
    """Measure each function after those that it calls, and then the main graph."""
    callees = {
        key: {node.op_identifier() for node in walk(function.graph)} & model.functions.keys()
        for key, function in model.functions.items()
    }
    try:
        order = list(graphlib.TopologicalSorter(callees).static_order())
    except graphlib.CycleError as error:
        raise InvalidModel(
            f"The model's function {error.args[1][0][1]!r} calls itself, which ONNX forbids."
        ) from error
    measures: dict[ir.OperatorIdentifier, int] = {}
    for key in order:
        measures[key] = measure(model.functions[key].graph, measures)
    return measure(model.graph, measures)
