"""Rotary position embeddings: x * cos + concat(-x2, x1) * sin, for the halves x1 and x2 of x."""

import numpy as np
import onnx_ir as ir

from jitcore.graph.editor import Editor
from jitcore.graph.engine import Replacement, RuleSet
from jitcore.graph.nodes import constant, exclusively_from, is_op, operand, optional
from jitcore.graph.operators import UNARY
from jitcore.passes.rules.heads import SWAP_HEADS, size_of, unsplit
from jitcore.passes.rules.match import (
    FUSED_FLOATS,
    axis_of,
    either_order,
    other_operand,
    part_of,
    permutation,
    scaled,
)

FUSION = RuleSet()

_MAX_STEPS = 16


def _rotated(value: ir.Value, g: Editor) -> ir.Value | None:
    """x, if the value is concat(-x2, x1)."""
    concat = exclusively_from(value, "Concat")
    negation = concat and exclusively_from(concat.inputs[0], "Neg")
    if not concat or not negation or len(concat.inputs) != 2 or axis_of(concat, g) != 3:
        return None
    second, first = part_of(operand(negation, 0), g), part_of(operand(concat, 1), g)
    if first is None or second is None:
        return None
    x, half = first[0], len(first[2])
    is_halved = (first[1:], second) == ((3, range(half)), (x, 3, range(half, 2 * half)))
    return x if is_halved and (g.fact(x).shape or ())[3:] == (2 * half,) else None


def _halves_are_equal(value: ir.Value, g: Editor) -> bool:
    """The operator takes one angle for each pair, so both halves of a table must be the same."""
    axis = -1
    for _ in range(_MAX_STEPS):
        node, shape = value.producer(), g.fact(value).shape
        if (table := constant(value)) is not None:
            first, second = np.split(table, 2, axis)
            return np.array_equal(first, second)
        if node is None or node.domain or not node.inputs or not shape:
            return False
        source, rank = g.fact(node.inputs[0]).shape or (), len(shape)
        if is_op(node, "Concat"):
            return axis_of(node, g) == rank + axis and node.inputs == (node.inputs[0],) * 2
        if found := scaled(node, g):
            value = found[0]
            continue
        if is_op(node, "Transpose") and (perm := permutation(node, g)):
            axis = perm[axis] - rank
        elif is_op(node, "Slice"):
            if g.fact(optional(node, 3)).integers is None or source[axis] != shape[axis]:
                return False
            if any(cut % rank == rank + axis for cut in g.fact(node.inputs[3]).integers or ()):
                return False
        elif is_op(node, "Gather"):
            if axis != -1 or axis_of(node, g) in (None, len(source) - 1):
                return False
        elif is_op(node, "Expand", "Reshape", "Squeeze", "Unsqueeze"):
            if source[axis:] != shape[axis:]:
                return False
        elif not is_op(node, *UNARY, "Cast"):
            return False
        value = operand(node, 0)
    return False


def _is_angle_table(table: ir.Value, x: ir.Value, g: Editor) -> bool:
    shape, wanted = g.fact(table).shape, g.fact(x).shape
    if shape is None or wanted is None or not 2 <= len(shape) <= 4:
        return False
    batch, *rest = (1,) * (4 - len(shape)) + shape
    return batch in (1, wanted[0]) and rest == [1, *wanted[2:]] and _halves_are_equal(table, g)


def _half_table(table: ir.Value, x: ir.Value, g: Editor) -> ir.Value:
    """[batch, sequence, size / 2], in full: onnxruntime broadcasts none of it."""
    batch, _, length, size = g.fact(x).shape or ()
    assert isinstance(size, int)
    if g.fact(table).rank == 4:
        table = g.op("Squeeze", table, axes=[1])
    table = g.op("Slice", table, starts=[0], ends=[size // 2], axes=[-1])
    if g.fact(table).shape == (batch, length, size // 2):
        return table
    return g.op("Expand", table, g.op("Concat", size_of(x, 0, g), g.integers([1, 1]), axis=0))


@FUSION.on("Add")
def rotary_embedding(node: ir.Node, g: Editor) -> Replacement:
    products = [exclusively_from(value, "Mul") for value in node.inputs]
    if not all(products) or g.fact(node.outputs[0]).dtype not in FUSED_FLOATS:
        return None
    for plain, rotated in (products, products[::-1]):
        for value, sin in either_order(rotated):
            x = _rotated(value, g)
            if x is None or (cos := other_operand(plain, x)) is None:
                continue
            if not _is_angle_table(cos, x, g) or not _is_angle_table(sin, x, g):
                continue
            if g.offers("RotaryEmbedding", 23):
                return g.op("RotaryEmbedding", x, _half_table(cos, x, g), _half_table(sin, x, g))
    return None


@FUSION.on("RotaryEmbedding")
def rotary_before_split(node: ir.Node, g: Editor) -> Replacement:
    """RotaryEmbedding also takes merged heads. Attention can then fuse the split after it."""
    found = unsplit(node.inputs[0], g)
    swap = exclusively_from(node.inputs[0], "Transpose")
    split = swap and exclusively_from(swap.inputs[0], "Reshape")
    if found is None or not split:
        return None
    merged = g.like(node, found[0], *node.inputs[1:], num_heads=found[1]).outputs[0]
    return g.op("Transpose", g.like(split, merged, split.inputs[1]).outputs[0], perm=SWAP_HEADS)
