"""Putting the body of a function or of a decided branch in place of its node."""

import graphlib
from collections.abc import Mapping

import onnx_ir as ir

from jitcore.errors import InvalidModel
from jitcore.graph.editor import Editor
from jitcore.graph.names import Names
from jitcore.graph.nodes import subgraphs_of, walk

MAX_INLINED_NODES = 1_000_000


class _Copier:
    """Copies nodes under fresh names. A value that is not bound is an outer one, and stays."""

    def __init__(self, names: Names, arguments: Mapping[str, ir.Attr]) -> None:
        self.bound: dict[ir.Value | None, ir.Value | None] = {}
        self._names, self._arguments = names, arguments

    def node(self, node: ir.Node) -> ir.Node:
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
        inner = _Copier(self._names, self._arguments)
        inner.bound = dict(self.bound)
        inputs = list(map(inner._value, graph.inputs))
        initializers = list(map(inner._value, graph.initializers.values()))
        nodes = list(map(inner.node, graph))
        outputs = list(map(inner._value, graph.outputs))
        return ir.Graph(inputs, outputs, nodes=nodes, initializers=initializers, name=graph.name)


def splice_branch(branch: ir.Graph, editor: Editor) -> list[ir.Value | None] | None:
    """Build the branch's nodes at the anchor and return its outputs."""
    copier = _Copier(editor.names, {})
    for value in branch.initializers.values():
        if value.const_value is None:
            return None  # sparse
        copier.bound[value] = editor.constant(value.const_value, value.name)
    for node in branch:
        editor.insert(copier.node(node))
    return [copier.bound.get(value, value) for value in branch.outputs]


def inline_functions(editor: Editor) -> int:
    """Replace each call of a local function by its body, and return the number of calls."""
    model, calls = editor.model, 0
    if not model.functions or inlined_size(model) > MAX_INLINED_NODES:
        return 0
    pending = list(walk(model.graph))
    while pending:
        call = pending.pop()
        function = model.functions.get(call.op_identifier())
        if function is None or call.graph is None:
            continue
        for domain, version in function.opset_imports.items():
            model.opset_imports.setdefault(domain, version)
        editor.move_to(call)
        copier = _Copier(editor.names, {**function.attributes, **call.attributes})
        copier.bound = dict.fromkeys(function.inputs)
        copier.bound.update(zip(function.inputs, call.inputs, strict=False))
        for node in function:
            editor.insert(copier.node(node))
        editor.replace(call, [copier.bound[value] for value in function.outputs])
        for node in editor.created:
            pending += [*(inner for graph in subgraphs_of(node) for inner in walk(graph)), node]
        calls += 1
    editor.move_to(None)
    model.functions.clear()
    return calls


def inlined_size(model: ir.Model) -> int:
    """The number of nodes once every call is inlined, which nesting can make exponential."""
    bodies = {key: list(walk(function.graph)) for key, function in model.functions.items()}
    callees = {
        key: {node.op_identifier() for node in nodes} & bodies.keys()
        for key, nodes in bodies.items()
    }
    sizes: dict[ir.OperatorIdentifier, int] = {}
    try:
        for key in graphlib.TopologicalSorter(callees).static_order():
            sizes[key] = sum(sizes.get(node.op_identifier(), 1) for node in bodies[key])
    except graphlib.CycleError as error:
        raise InvalidModel(
            f"The model's function {error.args[1][0][1]!r} calls itself, which ONNX forbids."
        ) from error
    return sum(sizes.get(node.op_identifier(), 1) for node in walk(model.graph))
