"""Removing what no output depends on."""

from jitcore.graph.editor import Editor
from jitcore.graph.nodes import defined_in, graphs_in, walk


def remove_unused(editor: Editor) -> None:
    """Remove unread nodes and weights, uncalled functions, and imports that no node needs."""
    model = editor.model
    editor.discard_unused([v for graph in graphs_in(model.graph) for v in defined_in(graph)])
    called, domains = set(), {""}
    pending = [model.graph]
    while pending:
        for node in walk(pending.pop()):
            key = node.op_identifier()
            domains.add(node.domain)
            if key in model.functions and key not in called:
                called.add(key)
                pending.append(model.functions[key].graph)
    for key in model.functions.keys() - called:
        del model.functions[key]
    for domain in model.opset_imports.keys() - domains:
        del model.opset_imports[domain]
