"""A Gather of one index, as torch writes it to unpack queries, keys and values."""

import onnx_ir as ir

from jitcore.graph.editor import Editor
from jitcore.graph.engine import Replacement, RuleSet
from jitcore.graph.nodes import produced_by
from jitcore.passes.rules.match import axis_of, permutation

FUSION = RuleSet()


@FUSION.on("Gather")
def gather_of_transposed(node: ir.Node, g: Editor) -> Replacement:
    """A Transpose is not needed if it only moves the axis that the Gather drops."""
    transpose, axis = produced_by(node.inputs[0], "Transpose"), axis_of(node, g)
    perm = transpose and permutation(transpose, g)
    if not transpose or not perm or axis is None or g.fact(node.inputs[1]).rank != 0:
        return None
    kept = perm[:axis] + perm[axis + 1 :]
    # Picking along the last axis would copy element by element.
    if kept != sorted(kept) or perm[axis] == len(perm) - 1:
        return None
    return g.like(node, transpose.inputs[0], node.inputs[1], axis=perm[axis]).outputs


@FUSION.on("Gather")
def gather_of_unflattened(node: ir.Node, g: Editor) -> Replacement:
    """Row i of a last axis that was reshaped to [count, size] is a Slice of that axis."""
    reshape, index = produced_by(node.inputs[0], "Reshape"), g.fact(node.inputs[1])
    if reshape is None or index.rank != 0 or not index.integers:
        return None
    match g.fact(node.inputs[0]).shape:
        case (*leading, int(count), int(size)) if axis_of(node, g) == len(leading):
            is_unflattened = g.fact(reshape.inputs[0]).shape == (*leading, count * size)
            if is_unflattened and -count <= index.integers[0] < count:
                start = index.integers[0] % count * size
                lists = {"starts": [start], "ends": [start + size], "axes": [len(leading)]}
                return g.op("Slice", reshape.inputs[0], **lists)
    return None
