"""Merging and cancelling Transposes."""

import onnx_ir as ir

from jitcore.graph.editor import Editor
from jitcore.graph.engine import Replacement, RuleSet
from jitcore.graph.nodes import operand, produced_by
from jitcore.passes.rules.match import permutation, transposed

LAYOUT = RuleSet()


@LAYOUT.on("Transpose")
def identity_transpose(node: ir.Node, g: Editor) -> Replacement:
    """Every axis stays, or only axes of 1 trade places."""
    perm, shape = permutation(node, g), g.fact(node.inputs[0]).shape or ()
    if perm is None:
        return None
    moved = [axis for place, axis in enumerate(perm) if axis != place]
    return node.inputs[0] if all(shape[axis : axis + 1] == (1,) for axis in moved) else None


@LAYOUT.on("Transpose")
def transpose_pair(node: ir.Node, g: Editor) -> Replacement:
    first, outer = produced_by(node.inputs[0], "Transpose"), permutation(node, g)
    inner = first and permutation(first, g)
    if not inner or not outer or len(inner) != len(outer):
        return None
    return transposed(operand(node, 0), outer, g)
