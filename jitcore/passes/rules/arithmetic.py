"""Chains of casts, bounds and scalar arithmetic."""

import numpy as np
import onnx_ir as ir

from jitcore.graph.arrays import is_native
from jitcore.graph.editor import Editor
from jitcore.graph.engine import Replacement, RuleSet
from jitcore.graph.nodes import exclusively_from, operand, produced_by
from jitcore.passes.rules.activations import ends_activation
from jitcore.passes.rules.match import FLOATS, bounds_of, either_order, is_number, scaled

FUSION = RuleSet()


@FUSION.on("Cast")
def cast_chain(node: ir.Node, g: Editor) -> Replacement:
    """Two Casts are one if the middle type holds every value of the first."""
    first = produced_by(node.inputs[0], "Cast")
    if first is None:
        return None
    types = [g.fact(value).dtype for value in (first.inputs[0], first.outputs[0], node.outputs[0])]
    native = [dtype.numpy() for dtype in types if dtype and is_native(dtype.numpy())]
    if len(native) != 3:
        return None
    source, middle, result = native
    # An integer that has become a float overflows and rounds in other ways.
    turns_float = source.kind in "iu" and middle.kind == "f"
    if not np.can_cast(source, middle) or (turns_float and middle.itemsize <= source.itemsize):
        return None
    if source == result:
        return first.inputs[0]
    return None if turns_float else g.like(node, first.inputs[0]).outputs


@FUSION.on("Mul")
def times_reciprocal(node: ir.Node, g: Editor) -> Replacement:
    """x * (1 / y) is x / y, the form in which runtimes recognize a normalization."""
    for x, other in either_order(node):
        inverse = exclusively_from(other, "Reciprocal", "Div")
        if inverse is None or g.fact(other).dtype not in FLOATS:
            continue
        divisor = inverse.inputs[-1]
        if divisor and (len(inverse.inputs) == 1 or is_number(operand(inverse, 0), 1, divisor, g)):
            return g.op("Div", x, divisor)
    return None


@FUSION.on("Mul", "Div")
def scalar_factors(node: ir.Node, g: Editor) -> Replacement:
    outer = scaled(node, g)
    first = outer and exclusively_from(outer[0], "Mul", "Div")
    inner, dtype = scaled(first, g), g.fact(node.outputs[0]).dtype
    if not outer or not first or not inner or dtype not in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
        return None
    # An extreme factor may overflow or flush to zero in between, which merging would change.
    if ends_activation(first, g) or not all(1e-6 < abs(f) < 1e6 for f in (inner[1], outer[1])):
        return None
    return g.op("Mul", inner[0], np.array(inner[1] * outer[1], dtype.numpy()))


@FUSION.on("Where")
def where_not(node: ir.Node, g: Editor) -> Replacement:
    negation = exclusively_from(node.inputs[0], "Not")
    if negation is None:
        return None
    return g.like(node, negation.inputs[0], node.inputs[2], node.inputs[1]).outputs


@FUSION.on("Clip", "Relu")
def clip_chain(node: ir.Node, g: Editor) -> Replacement:
    first, dtype = exclusively_from(node.inputs[0], "Clip", "Relu"), g.fact(node.inputs[0]).dtype
    inner, outer = first and bounds_of(first), bounds_of(node)
    if first is None or not inner or not outer or dtype is None or dtype not in FLOATS:
        return None
    low, high = (float(np.clip(limit, *outer)) for limit in inner)
    if not (np.isfinite(low) and np.isfinite(high)):
        # A Clip without a limit turns infinity into the largest float, and Relu does not.
        return None
    if g.opset < 11:
        return g.op("Clip", first.inputs[0], min=low, max=high)
    return g.op("Clip", first.inputs[0], *(np.array(limit, dtype.numpy()) for limit in (low, high)))
