"""LayerNormalization and RMSNormalization, as exporters spell them out."""

import numpy as np
import onnx_ir as ir

from jitcore.graph.editor import Editor
from jitcore.graph.engine import Replacement, RuleSet
from jitcore.graph.nodes import (
    attribute,
    exclusively_from,
    operand,
    optional,
    produced_by,
    reader_count,
)
from jitcore.passes.rules.match import (
    FUSED_FLOATS,
    either_order,
    integers,
    is_filled_with,
    scalar_beside,
    with_number,
)

FUSION = RuleSet()


def _mean_of_last_axes(value: ir.Value, g: Editor) -> tuple[ir.Value, int] | None:
    """(x, count), if the value is the mean over the last `count` axes of x, which it keeps."""
    mean = produced_by(value, "ReduceMean")
    axes = mean and integers(mean, 1, "axes", g)
    if mean is None or not axes or not attribute(mean, "keepdims", 1):
        return None
    rank = g.fact(mean.inputs[0]).rank or 0
    from_end = sorted(axis if axis < 0 else axis - rank for axis in axes)
    return (operand(mean, 0), len(axes)) if from_end == list(range(-len(axes), 0)) else None


def _root_mean_square(value: ir.Value, x: ir.Value, g: Editor) -> tuple[int, float] | None:
    """(count of axes, epsilon), if the value is sqrt(mean(x²) + epsilon)."""
    root = exclusively_from(value, "Sqrt")
    total = root and exclusively_from(root.inputs[0], "Add")
    for variance, number in either_order(total):
        epsilon, mean = scalar_beside(number, variance, g), _mean_of_last_axes(variance, g)
        square = mean and exclusively_from(mean[0], "Pow", "Mul")
        if epsilon is None or not mean or not square or reader_count(variance) > 1:
            continue
        is_product = square.op_type == "Mul" and square.inputs == (x, x)
        if is_product or with_number(square, "Pow", 2, g) is x:
            return mean[1], epsilon
    return None


def _centred(value: ir.Value, g: Editor) -> tuple[ir.Value, int] | None:
    """(x, count of axes), if the value is x - mean(x)."""
    difference = produced_by(value, "Sub")
    mean = difference and _mean_of_last_axes(operand(difference, 1), g)
    return mean if difference and mean and mean[0] is difference.inputs[0] else None


@FUSION.on("Div")
def normalization(node: ir.Node, g: Editor) -> Replacement:
    """x / sqrt(mean(x²) + epsilon), with a gain of 1. The next rules fuse the gain and bias."""
    x = operand(node, 0)
    found, fact = _root_mean_square(operand(node, 1), x, g), g.fact(x)
    if found is None or fact.shape is None or fact.dtype is None or fact.dtype not in FUSED_FLOATS:
        return None
    count, epsilon = found
    sizes = [size for size in fact.shape[-count:] if isinstance(size, int) and size > 0]
    centred = _centred(x, g)
    op_type, since = "RMSNormalization", 23
    if centred is not None and centred[1] == count:
        op_type, since, x = "LayerNormalization", 17, centred[0]
    if len(sizes) != count or not g.offers(op_type, since):
        return None
    one = ir.Tensor(np.ones(1, fact.dtype.numpy()))
    gain = g.op("ConstantOfShape", g.integers(sizes), value=one)
    return g.op(op_type, x, gain, axis=None if count == 1 else -count, epsilon=float(epsilon))


def _norm_and_operand(node: ir.Node, g: Editor, *op_types: str) -> tuple[ir.Node, ir.Value] | None:
    """A normalization without a bias, and an operand of exactly the normalized shape."""
    for value, other in either_order(node):
        norm = exclusively_from(value, *op_types)
        if norm is None or len(norm.outputs) > 1 or optional(norm, 2) is not None:
            continue
        shape, fact = g.fact(value).shape, g.fact(other)
        if shape and fact.computable and fact.shape == shape[attribute(norm, "axis", -1) :]:
            return norm, other
    return None


@FUSION.on("Mul")
def gain_into_normalization(node: ir.Node, g: Editor) -> Replacement:
    found = _norm_and_operand(node, g, "LayerNormalization", "RMSNormalization")
    if found is None or not is_filled_with(operand(found[0], 1), 1):
        return None
    norm, gain = found
    return g.like(norm, norm.inputs[0], gain).outputs


@FUSION.on("Add")
def bias_into_normalization(node: ir.Node, g: Editor) -> Replacement:
    found = _norm_and_operand(node, g, "LayerNormalization")
    return found and g.like(found[0], *found[0].inputs[:2], found[1]).outputs
