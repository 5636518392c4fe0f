"""Merging and cancelling Transposes."""

from collections.abc import Sequence

import onnx_ir as ir

from jitcore.graph.editor import Editor
from jitcore.graph.engine import Replacement
from jitcore.graph.nodes import attribute, operand, produced_by
from jitcore.passes.rules.sets import LAYOUT


def permutation(node: ir.Node, g: Editor) -> list[int] | None:
    """A Transpose's perm. Without the attribute it reverses the axes."""
    perm = attribute(node, "perm")
    if perm is None:
        rank = g.fact(node.inputs[0]).rank
        return None if rank is None else list(range(rank))[::-1]
    return list(perm) if sorted(perm) == list(range(len(perm))) else None


def transposed(value: ir.Value, perm: Sequence[int], g: Editor) -> ir.Value:
    return value if list(perm) == sorted(perm) else g.op("Transpose", value, perm=list(perm))


@LAYOUT.on("Transpose")
def identity_transpose(node: ir.Node, g: Editor) -> Replacement:
    perm = permutation(node, g)
    return node.inputs[0] if perm is not None and perm == sorted(perm) else None


@LAYOUT.on("Transpose")
def transpose_pair(node: ir.Node, g: Editor) -> Replacement:
    first = produced_by(node.inputs[0], "Transpose")
    if first is None:
        return None
    inner, outer = permutation(first, g), permutation(node, g)
    if inner is None or outer is None or len(inner) != len(outer):
        return None
    return transposed(operand(first, 0), [inner[axis] for axis in outer], g)
