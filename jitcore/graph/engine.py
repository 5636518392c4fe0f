"""The rewrite engine: rules are functions, indexed by the operator that ends their pattern."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence

import onnx_ir as ir

from jitcore.graph.editor import Editor
from jitcore.graph.nodes import is_op, reader_count, walk

Replacement = ir.Value | Sequence[ir.Value | None] | None
Rule = Callable[[ir.Node, Editor], Replacement]
"""Returns the values that stand for the node's outputs, or None to leave the node alone.

A rule changes nothing itself. What it builds and does not return is removed.
"""

_REWRITES_PER_NODE = 64


class RewriteLoop(RuntimeError):
    """Rules kept undoing each other, which is a fault in them."""


class RuleSet:
    """The rules of one pass. For a node, the first rule that returns something wins."""

    def __init__(self) -> None:
        self._by_operator: dict[str | None, list[Rule]] = defaultdict(list)

    def on(self, *op_types: str) -> Callable[[Rule], Rule]:
        """Register a rule for these standard operators or, with none given, for every node."""

        def register(rule: Rule) -> Rule:
            for op_type in op_types or [None]:
                self._by_operator[op_type].append(rule)
            return rule

        return register

    def apply(self, editor: Editor, disabled: Collection[str] = ()) -> Counter[str]:
        """Rewrite until no rule fires, and return how often each one did."""
        fired: Counter[str] = Counter()
        pending = list(walk(editor.model.graph))[::-1]
        budget = _REWRITES_PER_NODE * (len(pending) + 16)
        while True:
            before = budget
            while pending:
                node = pending.pop()
                if node.graph is None or not (name := self._rewrite(node, editor, disabled)):
                    continue
                fired[name] += 1
                # New nodes come next, so that a chain collapses within one sweep.
                pending += reversed(editor.created)
                budget -= 1
                if budget <= 0:
                    raise RewriteLoop(f"rules do not settle: {fired.most_common(3)}")
            if budget == before:
                return fired
            pending = list(walk(editor.model.graph))[::-1]

    def _rewrite(self, node: ir.Node, editor: Editor, disabled: Collection[str]) -> str | None:
        if not any(map(reader_count, node.outputs)):
            return None  # dead code, which has a pass of its own
        specific = [] if node.domain else self._by_operator.get(node.op_type, [])
        for rule in specific + self._by_operator[None]:
            if rule.__name__ in disabled:
                continue
            editor.move_to(node)
            result = rule(node, editor)
            values = [result] if isinstance(result, ir.Value) else result
            if values is not None and _is_progress(node, values, editor):
                editor.replace(node, values)
                return rule.__name__
        editor.move_to(node)
        return None


def _is_progress(node: ir.Node, values: Sequence[ir.Value | None], editor: Editor) -> bool:
    """An Identity that only carries an output's name would come straight back."""
    if not is_op(node, "Identity") or values[0] is None or values[0] is not node.inputs[0]:
        return True
    return editor.can_bypass(node.outputs[0], values[0])
