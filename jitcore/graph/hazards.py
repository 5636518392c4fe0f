"""Which constant nodes could crash, stall or exhaust the process that computes them."""

import math

import numpy as np
import onnx_ir as ir

from jitcore.graph.arrays import BAD_INPUT, Inputs
from jitcore.graph.nodes import attribute, is_op
from jitcore.graph.operators import BROADCASTING, REDUCTIONS, SOFTMAXES, UNARY, VIEWS
from jitcore.graph.shapes import shape_given

# Their outputs are at most a few times as large as their inputs.
_BOUNDED_OUTPUT = UNARY.union(
    REDUCTIONS,
    SOFTMAXES,
    VIEWS,
    ("ArgMax", "ArgMin", "Cast", "CastLike", "Clip", "Compress", "CumSum", "EyeLike"),
    ("GatherElements", "IsInf", "IsNaN", "NonZero", "QuantizeLinear", "ScatterElements"),
    ("ScatterND", "Shape", "Size", "Slice", "Split", "Transpose", "Trilu"),
)
# Their time is proportional to the size of their inputs and outputs.
_LINEAR_TIME = _BOUNDED_OUTPUT.union(
    BROADCASTING, ("Concat", "ConstantOfShape", "Expand", "Gather", "Range", "Tile")
)
_MAX_PRODUCT_ELEMENTS = 1 << 20
_WIDEST_ELEMENT = 8


def is_undefined_division(node: ir.Node, inputs: Inputs) -> bool:
    """Whether this is an integer division by zero, or of the minimum by -1: x86 traps on both."""
    if not is_op(node, "Div", "Mod") or len(inputs) != 2:
        return False
    a, b = inputs
    if a is None or b is None or a.dtype.kind not in "iu":
        return False
    return not b.all() or (
        a.dtype.kind == "i" and bool((b == -1).any() and (a == np.iinfo(a.dtype).min).any())
    )


def may_grow(node: ir.Node, inputs: Inputs, nbytes: int) -> bool:
    """Whether the outputs might take far more than `nbytes`, going by the inputs alone."""
    arrays = [array for array in inputs if array is not None]
    if node.domain or any(not array.size and max(array.shape) > nbytes for array in arrays):
        return True
    if node.op_type in _BOUNDED_OUTPUT:
        return False
    try:
        return not _output_elements(node, inputs) * _WIDEST_ELEMENT <= nbytes
    except BAD_INPUT:
        return True


def _output_elements(node: ir.Node, inputs: Inputs) -> float:
    if node.op_type == "Range":  # its shape rule follows integers only
        start, limit, delta = (array.item() for array in inputs if array is not None)
        return float((limit - start) / delta)
    shape = shape_given(node, inputs)
    return math.inf if shape is None else math.prod(shape)


def is_quick(node: ir.Node, inputs: Inputs) -> bool:
    """Whether onnxruntime is sure to finish soon, given that the outputs are not huge."""
    sizes = [array.size for array in inputs if array is not None]
    if node.domain or not all(sizes):  # kernels divide by the sizes of their inputs
        return False
    if node.op_type in ("MatMul", "Gemm"):
        return sum(sizes) <= _MAX_PRODUCT_ELEMENTS
    if node.op_type == "Pad":
        return bool(attribute(node, "mode", "constant") == "constant")
    return node.op_type in _LINEAR_TIME
