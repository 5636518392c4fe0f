"""Helpers that rules match operands with. A constant must be exact: a close one is no match."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from jitcore.graph.arrays import END_OF_AXIS, slice_bounds
from jitcore.graph.editor import Editor
from jitcore.graph.nodes import attribute, is_op, operand, optional, produced_by, tensor_of
from jitcore.graph.operators import COMMUTATIVE

FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)
"""The float types that runtimes compute in, and that rules therefore rewrite."""
FUSED_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
"""The types for which fused operators are built: some work in float32, and would round float64."""


def either_order(node: ir.Node | None) -> list[tuple[ir.Value, ir.Value]]:
    """The two operands of a node, both ways round. Nothing without a node."""
    if node is None:
        return []
    a, b = operand(node, 0), operand(node, 1)
    return [(a, b), (b, a)]


def commuted(node: ir.Node) -> list[tuple[ir.Value, ir.Value]]:
    """The two operands of a node, and the other way round too if the operator commutes."""
    return either_order(node)[: 2 if node.op_type in COMMUTATIVE else 1]


def scalar(value: ir.Value | None) -> float | None:
    """The number in a constant of one element, of whatever rank."""
    tensor = tensor_of(value)
    if tensor is None or tensor.size != 1 or tensor.dtype == ir.DataType.STRING:
        return None
    number: float = tensor.numpy().item()
    return number


def scalar_beside(value: ir.Value, other: ir.Value, g: Editor) -> float | None:
    """Like `scalar`, if broadcasting it with `other` adds no axis."""
    number = scalar(value)
    return number if number is not None and fits(value, other, g) else None


def is_number(value: ir.Value, wanted: float, other: ir.Value, g: Editor) -> bool:
    """Whether the value is `wanted`, rounded to its type, and adds no axis to `other`."""
    number, dtype = scalar_beside(value, other, g), g.fact(value).dtype
    if number is None or dtype is None:
        return False
    return bool(number == (np.array(wanted, dtype.numpy()).item() if dtype in FLOATS else wanted))


def is_filled_with(value: ir.Value, number: float) -> bool:
    maker = produced_by(value, "ConstantOfShape")
    if maker is not None:
        fill = attribute(maker, "value")
        return bool(number == (0 if fill is None else fill.numpy().item()))
    tensor = tensor_of(value)
    return tensor is not None and tensor.size > 0 and bool(np.all(tensor.numpy() == number))


def fits(small: ir.Value, large: ir.Value, g: Editor) -> bool:
    """Whether broadcasting the two is sure to give the shape of `large`."""
    a, b = g.fact(small).shape, g.fact(large).shape
    if a is None or b is None:
        return a == ()
    # The model is taken to run, so opposite a fixed size above 1 there is that size, or 1.
    pairs = zip(a[::-1], b[::-1], strict=False)
    return len(a) <= len(b) and all(
        m in (1, n) or (isinstance(n, int) and n != 1) for m, n in pairs
    )


def with_number(node: ir.Node | None, op_type: str, wanted: float, g: Editor) -> ir.Value | None:
    """x, if the node is `x op wanted`; for Add and Mul, in either order."""
    if node is None or not is_op(node, op_type):
        return None
    return next((x for x, number in commuted(node) if is_number(number, wanted, x, g)), None)


def other_operand(node: ir.Node | None, x: ir.Value | None) -> ir.Value | None:
    """The operand beside `x`, if `x` is one of the node's two."""
    return next((b for a, b in either_order(node) if a is x), None)


def scaled(node: ir.Node | None, g: Editor) -> tuple[ir.Value, float] | None:
    """(x, factor), if the node multiplies or divides a float x by a finite, non-zero number."""
    if node is None or not is_op(node, "Mul", "Div"):
        return None
    for x, other in commuted(node):
        number = scalar_beside(other, x, g)
        if number and np.isfinite(number) and g.fact(other).dtype in FLOATS:
            return x, number if node.op_type == "Mul" else 1 / number
    return None


def integers(node: ir.Node, index: int, name: str, g: Editor) -> list[int] | None:
    """A list given as an input or, in older opsets, as an attribute. Empty if it is absent."""
    given = optional(node, index)
    return list(attribute(node, name, ())) if given is None else g.fact(given).integers


def number_of(node: ir.Node, index: int, name: str, default: float) -> float | None:
    """A constant number given as an input or, in older opsets, as an attribute."""
    given = optional(node, index)
    return attribute(node, name, default) if given is None else scalar(given)


def bounds_of(node: ir.Node) -> tuple[float, float] | None:
    """The constant limits of a Clip or a Relu."""
    if node.op_type == "Relu":
        return 0, np.inf
    low, high = number_of(node, 1, "min", -np.inf), number_of(node, 2, "max", np.inf)
    return (low, high) if low is not None and high is not None and low <= high else None


def axis_of(node: ir.Node, g: Editor, default: int = 0) -> int | None:
    """The `axis` attribute, counted from the front of the first input."""
    axis, rank = attribute(node, "axis", default), g.fact(node.inputs[0]).rank
    return int(axis) if axis >= 0 else None if rank is None else int(axis + rank)


def permutation(node: ir.Node, g: Editor) -> list[int] | None:
    """A Transpose's perm. Without the attribute it reverses the axes."""
    perm = attribute(node, "perm")
    if perm is None:
        rank = g.fact(node.inputs[0]).rank
        return None if rank is None else list(range(rank))[::-1]
    return list(perm) if sorted(perm) == list(range(len(perm))) else None


def transposed(value: ir.Value, perm: Sequence[int], g: Editor) -> ir.Value:
    """Build a Transpose, or merge with the one that made `value`."""
    maker = produced_by(value, "Transpose")
    if maker is not None and (inner := permutation(maker, g)) and len(inner) == len(perm):
        value, perm = operand(maker, 0), [inner[axis] for axis in perm]
    return value if list(perm) == sorted(perm) else g.op("Transpose", value, perm=list(perm))


def cuts_of(node: ir.Node, g: Editor) -> dict[int, tuple[int, int, int]] | None:
    """A Slice's start, end and step on each axis, if they are all constant."""
    names = ("starts", "ends", "axes", "steps")
    starts, ends, axes, steps = (integers(node, i, name, g) for i, name in enumerate(names, 1))
    if starts is None or ends is None or axes is None or steps is None:
        return None
    axes, rank = axes or list(range(len(starts))), g.fact(node.inputs[0]).rank
    if rank is None and min(axes, default=0) < 0:
        return None
    bounds = zip(starts, ends, steps or [1] * len(starts), strict=False)
    cuts = dict(zip((axis % (rank or axis + 1) for axis in axes), bounds, strict=False))
    is_plain = all(step > 0 or (step < 0 and end < END_OF_AXIS) for _, end, step in cuts.values())
    return cuts if is_plain and len(cuts) == len(axes) == len(starts) else None


def part_of(value: ir.Value, g: Editor) -> tuple[ir.Value, int, range] | None:
    """(whole, axis, indices), if a Slice or a Split takes the value from one fixed axis."""
    node = produced_by(value, "Slice", "Split")
    shape = g.fact(node.inputs[0]).shape if node else None
    if node is None or shape is None:
        return None
    if node.op_type == "Slice":
        match list((cuts_of(node, g) or {}).items()):
            case [(axis, bounds)] if isinstance(size := shape[axis], int):
                return operand(node, 0), axis, slice_bounds(size, *bounds)
        return None
    axis, start = attribute(node, "axis", 0) % len(shape), 0
    for output in node.outputs:
        sizes = g.fact(output).shape
        if sizes is None or not isinstance(size := sizes[axis], int):
            return None
        if output is value:
            return operand(node, 0), axis, range(start, start + size)
        start += size
    return None
