"""Following the elements of small integer tensors through exporters' shape arithmetic."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from jitcore.graph import dims
from jitcore.graph.arrays import BAD_INPUT, CALCULATORS, MOVERS, Inputs, Undefined
from jitcore.graph.dims import Dim
from jitcore.graph.facts import CONTENT_TYPES, MAX_CONTENT, Fact
from jitcore.graph.nodes import Array, attribute
from jitcore.graph.operators import VIEWS

_LIMITS = {ir.DataType.INT64: 2**63, ir.DataType.INT32: 2**31, ir.DataType.BOOL: 2}


def content_of(node: ir.Node, inputs: Sequence[Fact | None], output: Fact) -> Array | None:
    """The elements of the node's only output, whose type and shape are in `output`."""
    shape = output.static_shape
    if output.dtype not in CONTENT_TYPES or shape is None or math.prod(shape) > MAX_CONTENT:
        return None
    try:
        if (result := _compute(node, inputs)) is None:
            return None
        content = np.array(result, object).reshape(shape)
    except BAD_INPUT:
        return None
    limit = _LIMITS[output.dtype]
    if any(isinstance(item, int) and not -limit <= item < limit for item in content.ravel()):
        return None  # it would wrap around
    return content


def _compute(node: ir.Node, inputs: Sequence[Fact | None]) -> object:
    op, first = node.op_type, inputs[0] if inputs else None
    if first is None:
        return None
    if op in ("Shape", "Size") and first.shape is not None:
        taken = first.shape[attribute(node, "start") : attribute(node, "end")]
        return taken if op == "Shape" else dims.product(taken)
    if any(fact is not None and fact.content is None for fact in inputs):
        return None
    arrays = [None if fact is None else fact.content for fact in inputs]
    if op in VIEWS:
        return arrays[0]
    if op in MOVERS:
        return MOVERS[op](node, *arrays)
    if op == "ConstantOfShape":
        return CALCULATORS[op](node, *arrays).astype(np.int64).astype(object)
    if op == "ReduceProd" and first.rank == 1 and not attribute(node, "noop_with_empty_axes"):
        return dims.product(first.elements or ())
    if op == "Cast":
        to_bool = attribute(node, "to") == ir.DataType.BOOL
        return _each(lambda a: 1 - _equal(a, 0), arrays) if to_bool else arrays[0]
    return _each(_ELEMENTWISE[op], arrays) if op in _ELEMENTWISE else None


def _each(function: Callable[..., Dim], arrays: Inputs) -> object:
    return np.frompyfunc(function, len(arrays), 1)(*arrays)


def _less(a: Dim, b: Dim) -> int:
    if dims.never_negative(b - a - 1):
        return 1
    if dims.never_negative(a - b):
        return 0
    raise Undefined("it depends on the input")


def _equal(a: Dim, b: Dim) -> int:
    if a == b:
        return 1
    if dims.never_negative(b - a - 1) or dims.never_negative(a - b - 1):
        return 0
    raise Undefined("it depends on the input")


def _divide(a: Dim, b: Dim) -> Dim:
    quotient = dims.truncated_quotient(a, b)
    if quotient is None:
        raise Undefined("the signs are not known")
    return quotient


def _minimum(a: Dim, b: Dim) -> Dim:
    if dims.never_negative(a) and dims.never_negative(b):
        return dims.smaller(a, b)
    return b if dims.never_negative(a - b) or _less(b, a) else a


def _maximum(a: Dim, b: Dim) -> Dim:
    return a + b - _minimum(a, b)


_ELEMENTWISE: dict[str, Callable[..., Dim]] = {
    "Add": operator.add,
    "And": operator.mul,
    "Div": _divide,
    "Equal": _equal,
    "Greater": lambda a, b: _less(b, a),
    "GreaterOrEqual": lambda a, b: 1 - _less(a, b),
    "Less": _less,
    "LessOrEqual": lambda a, b: 1 - _less(b, a),
    "Max": lambda *items: functools.reduce(_maximum, items),
    "Min": lambda *items: functools.reduce(_minimum, items),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": lambda a: 1 - a,
    "Or": lambda a, b: a + b - a * b,
    "Sub": operator.sub,
    "Where": lambda condition, a, b: a if condition else b,
}
