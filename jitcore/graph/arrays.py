"""The operators that jitcore computes in NumPy, with the same results as onnxruntime.

That is quicker than a session, and works without onnxruntime. Those that only move elements
(`MOVERS`) also take object arrays of symbolic dimensions. Reshape and the other views need no
kernel, since their shape rule says all that they do.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from jitcore.graph.nodes import Array, attribute

Inputs = Sequence[Array | None]
Kernel = Callable[..., Any]
"""Takes the node, then one array or None for each input."""

END_OF_AXIS = 2**31 - 1
"""Exporters write "to the end" as the largest int32 or int64, and no real axis is that long."""

BAD_INPUT = (ValueError, IndexError, TypeError, ArithmeticError)
"""What computing with a node's inputs or shapes raises where they are invalid or unknown."""


class Undefined(ValueError):
    """ONNX leaves this result to the runtime, or the inputs are invalid."""


def is_native(dtype: np.dtype[Any]) -> bool:
    """Whether it is one of NumPy's own real or boolean types, and not one from ml_dtypes."""
    return dtype.kind in "biuf" and dtype.type.__module__ == "numpy"


def slice_bounds(size: int, start: int, end: int, step: int) -> range:
    """The indices that Slice takes from an axis."""
    if step < 0 and end >= END_OF_AXIS:
        raise Undefined("onnxruntime reads this end as 'to the start', and ONNX as 'nothing'")
    start, end = (index + size if index < 0 else index for index in (start, end))
    if step > 0:
        return range(min(max(start, 0), size), min(max(end, 0), size), step)
    return range(min(max(start, 0), size - 1), min(max(end, -1), size - 1), step)


def _slice(node: ir.Node, data: Array, *given: Array | None) -> Array:
    starts, ends, axes, steps = (
        attribute(node, name) if listed is None else [int(item) for item in listed.ravel()]
        for name, listed in itertools.zip_longest(("starts", "ends", "axes", "steps"), given)
    )
    index = [slice(None)] * data.ndim
    for axis, start, end, step in zip(
        axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True
    ):
        taken = slice_bounds(data.shape[axis], start, end, step)
        stop = taken.stop if taken.stop >= 0 else None
        index[axis] = slice(taken.start, stop, step) if taken else slice(0)
    return data[tuple(index)]


def _gather(node: ir.Node, data: Array, indices: Array) -> Any:
    return np.take(data, indices.astype(np.int64), attribute(node, "axis", 0))


def _expand(node: ir.Node, data: Array, shape: Array) -> Array:
    return np.broadcast_to(data, np.broadcast_shapes(data.shape, tuple(shape.tolist())))


def _concat(node: ir.Node, *parts: Array) -> Array:
    return np.concatenate(parts, attribute(node, "axis"))


def _transpose(node: ir.Node, data: Array) -> Array:
    return data.transpose(attribute(node, "perm"))


def _plain(function: Callable[..., Any]) -> Kernel:
    return lambda node, *inputs: function(*inputs)


MOVERS: dict[str, Kernel] = {
    "Concat": _concat,
    "Expand": _expand,
    "Gather": _gather,
    "Identity": _plain(np.asarray),
    "Slice": _slice,
    "Transpose": _transpose,
}


def _cast(node: ir.Node, data: Array) -> Array:
    dtype = ir.DataType(attribute(node, "to")).numpy()
    if not is_native(dtype):
        raise Undefined("left to onnxruntime")
    if data.dtype.kind == "f" and dtype.kind in "iu":
        limits, wide = np.iinfo(dtype), data.astype(np.float64)
        if not np.all((wide >= limits.min) & (wide < limits.max)):
            raise Undefined("a float outside the integer's range")
    return data.astype(dtype)


def _divide(node: ir.Node, a: Array, b: Array) -> Any:
    """Integers round towards zero. The evaluator has ruled out a division of them by zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _constant_of_shape(node: ir.Node, shape: Array) -> Array:
    fill = attribute(node, "value")
    element = np.zeros((), np.float32) if fill is None else fill.numpy().reshape(())
    return np.broadcast_to(element, tuple(shape.tolist()))


def _range(node: ir.Node, start: Array, limit: Array, delta: Array) -> Array:
    if start.dtype.kind == "f":
        raise Undefined("onnxruntime adds up the steps, and rounds differently")
    return np.arange(start.item(), limit.item(), delta.item(), dtype=start.dtype)


def _shape(node: ir.Node, data: Array) -> Array:
    return np.array(data.shape[attribute(node, "start") : attribute(node, "end")], np.int64)


CALCULATORS: dict[str, Kernel] = {
    "Abs": _plain(np.abs),
    "Add": _plain(np.add),
    "And": _plain(np.logical_and),
    "Cast": _cast,
    "Ceil": _plain(np.ceil),
    "ConstantOfShape": _constant_of_shape,
    "Div": _divide,
    "Equal": _plain(np.equal),
    "Floor": _plain(np.floor),
    "Greater": _plain(np.greater),
    "GreaterOrEqual": _plain(np.greater_equal),
    "Less": _plain(np.less),
    "LessOrEqual": _plain(np.less_equal),
    "Mul": _plain(np.multiply),
    "Neg": _plain(np.negative),
    "Not": _plain(np.logical_not),
    "Or": _plain(np.logical_or),
    "Range": _range,
    "Reciprocal": _plain(np.reciprocal),
    "Shape": _shape,
    "Size": lambda node, data: np.array(data.size, np.int64),
    "Sqrt": _plain(np.sqrt),
    "Sub": _plain(np.subtract),
    "Where": _plain(np.where),
}
"""For inputs of native types only."""
