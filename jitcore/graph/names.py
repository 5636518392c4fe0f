"""Keeping names unique, as ONNX demands within a graph and the graphs around it."""

from collections import Counter

import onnx_ir as ir

from jitcore.graph.nodes import defined_in, graphs_in, subgraphs_of


class Names:
    """Hands out names that no value or node of a model has."""

    def __init__(self, graph: ir.Graph) -> None:
        self._taken: set[str | None] = set()
        for scope in graphs_in(graph):
            self._taken.update(value.name for value in defined_in(scope))
            self._taken.update(node.name for node in scope)
        self._counts: Counter[str] = Counter()
        self.renamed = False
        """Whether any clash had to be resolved."""

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name

    def resolve_clashes(self, graph: ir.Graph) -> None:
        """Rename what shadows a name of an enclosing graph, or repeats one of its own graph."""
        self._resolve(graph, set())

    def _resolve(self, graph: ir.Graph, visible: set[str]) -> None:
        own: list[str] = []
        # Inputs and outputs come first, so that the interface keeps its names.
        for value in dict.fromkeys([*graph.inputs, *graph.outputs, *defined_in(graph)]):
            if value.name and value.graph is graph:
                if (name := value.name) in visible:
                    value.name = name = self.fresh(name)
                    self.renamed = True
                visible.add(name)
                own.append(name)
        node_names: set[str | None] = set()
        for node in graph:
            if node.name and node.name in node_names:
                node.name, self.renamed = self.fresh(node.name), True
            node_names.add(node.name)
            for inner in subgraphs_of(node):
                self._resolve(inner, visible)
        visible.difference_update(own)
