"""The operators that jitcore computes in NumPy, with the same results as onnxruntime.

That is quicker than a session, and works without onnxruntime. Those that only move elements
(`MOVERS`) also take object arrays of symbolic dimensions.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from jitcore.graph.nodes import Array, attribute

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


def _integers(node: ir.Node, name: str, given: Array | None) -> list[int] | None:
    """A list that older opsets hold in an attribute, and newer ones take as an input."""
    values = attribute(node, name) if given is None else given.ravel()
    return None if values is None else [int(value) for value in values]


def slice_bounds(size: int, start: int, end: int, step: int) -> range:
    """The indices that Slice takes from an axis."""
    if step < 0 and end >= END_OF_AXIS:
        raise Undefined("onnxruntime reads this end as 'to the start', and ONNX as 'nothing'")
    start, end = (index + size if index < 0 else index for index in (start, end))
    if step > 0:
        return range(min(max(start, 0), size), min(max(end, 0), size), step)
    return range(min(max(start, 0), size - 1), min(max(end, -1), size - 1), step)


def _slice(node: ir.Node, data: Array, *given: Array | None) -> Array:
    padded = [*given, None, None, None, None]
    starts, ends, axes, steps = map(
        functools.partial(_integers, node), ("starts", "ends", "axes", "steps"), padded
    )
    if starts is None or ends is None:
        raise Undefined("Slice needs starts and ends")
    index = [slice(None)] * data.ndim
    for axis, start, end, step in zip(
        axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True
    ):
        taken = slice_bounds(data.shape[axis], start, end, step)
        stop = taken.stop if taken.stop >= 0 else None
        index[axis] = slice(taken.start, stop, step) if taken else slice(0)
    return data[tuple(index)]


def _reshape(node: ir.Node, data: Array, shape: Array) -> Array:
    copies = not attribute(node, "allowzero", 0)
    return data.reshape([data.shape[i] if d == 0 and copies else d for i, d in enumerate(shape)])


def _squeeze(node: ir.Node, data: Array, axes: Array | None = None) -> Array:
    listed = _integers(node, "axes", axes)
    if listed == []:
        raise Undefined("runtimes disagree on an empty list of axes")
    return data.squeeze(None if listed is None else tuple(listed))


def _unsqueeze(node: ir.Node, data: Array, axes: Array | None = None) -> Array:
    return np.expand_dims(data, tuple(_integers(node, "axes", axes) or ()))


def _flatten(node: ir.Node, data: Array) -> Array:
    axis = attribute(node, "axis", 1)
    return data.reshape(math.prod(data.shape[:axis]), math.prod(data.shape[axis:]))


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
    "Flatten": _flatten,
    "Gather": _gather,
    "Identity": _plain(np.asarray),
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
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
    if a.dtype.kind == "f":
        return a / b
    if not b.all():
        raise Undefined("integer division by zero")
    return (a - np.fmod(a, b)) // b  # towards zero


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
