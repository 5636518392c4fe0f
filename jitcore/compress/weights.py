"""Finding a graph's weights, and the axes along which their readers use them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from jitcore.formats import FORMATS
from jitcore.graph.nodes import Array, attribute, is_op, produced_by, tensor_of

FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)
_CODES = {ir.DataType.from_numpy(row.dtype) for row in FORMATS.values()}
_MOST_LEVELS = 256
CARRIERS = ("Cast", "Gather", "Reshape", "Slice", "Transpose", "Unsqueeze")


class NotAWeight(Exception):
    """Carries the reason that a tensor is left alone."""


@dataclass(frozen=True)
class Layout:
    """A weight seen as a matrix with one row for each output channel.

    The weight is reshaped to `view`, whose axes `channels` then become the rows.
    """

    view: tuple[int, ...]
    channels: tuple[int, ...]

    @property
    def perm(self) -> list[int]:
        others = [axis for axis in range(len(self.view)) if axis not in self.channels]
        return [*self.channels, *others]

    @property
    def rows(self) -> int:
        return math.prod(self.view[axis] for axis in self.channels)

    @property
    def columns(self) -> int:
        return math.prod(self.view) // self.rows

    def matrix(self, values: Array) -> Array:
        return values.reshape(self.view).transpose(self.perm).reshape(self.rows, self.columns)


@dataclass(frozen=True)
class Reader:
    """A layer that uses a weight at input `index`, perhaps after a Transpose or a Cast."""

    node: ir.Node
    index: int
    layout: Layout


def readers_of(value: ir.Value, shape: tuple[int, ...]) -> list[Reader]:
    """Every layer that uses the constant. Raises NotAWeight if anything else reads it."""
    if _scales_codes(value):
        raise NotAWeight("the scales of a weight that is already quantized")
    if any(_looks_up_levels(node) and node.inputs[0] is value for node in value.consumers()):
        raise NotAWeight("the levels of a weight that is already quantized")
    readers = list(_follow(value, shape, list(range(len(shape)))))
    if not readers:
        raise NotAWeight("unused")
    return readers


def _scales_codes(value: ir.Value) -> bool:
    """Whether stored codes are multiplied by the value. Gathered scales look like an embedding."""
    pending = [value]
    while pending:
        for node, index in pending.pop().uses():
            if is_op(node, "DequantizeLinear") and index == 1:
                return True
            if is_op(node, "Mul") and holds_codes(node.inputs[1 - index]):
                return True
            if is_op(node, *CARRIERS) and index == 0:
                pending.append(node.outputs[0])
    return False


def holds_codes(value: ir.Value | None) -> bool:
    """Whether the value is stored codes, perhaps widened, moved or shifted."""
    while node := produced_by(value, *CARRIERS, "Concat", "Sub"):
        value = node.inputs[1 if _looks_up_levels(node) else 0]
    tensor = tensor_of(value)
    return tensor is not None and tensor.dtype in _CODES


def _looks_up_levels(node: ir.Node) -> bool:
    """Whether stored codes pick their values from a short list."""
    table = tensor_of(node.inputs[0]) if is_op(node, "Gather") else None
    is_list = table is not None and len(table.shape) == 1 and table.size <= _MOST_LEVELS
    return is_list and holds_codes(node.inputs[1])


def _follow(value: ir.Value, shape: tuple[int, ...], axes: list[int]) -> Iterator[Reader]:
    """`axes` says which axis of the stored tensor each axis of `value` is."""
    pending = [(value, axes)]
    while pending:
        value, axes = pending.pop()
        if value.is_graph_output():
            raise NotAWeight("an output of its graph")
        for node, index in value.uses():
            if is_op(node, "Transpose"):
                perm = attribute(node, "perm", range(len(axes))[::-1])
                pending.append((node.outputs[0], [axes[axis] for axis in perm]))
            elif (is_op(node, "Identity", "CastLike") and index == 0) or (
                is_op(node, "Cast") and attribute(node, "to") in FLOATS
            ):
                pending.append((node.outputs[0], axes))
            else:
                yield Reader(node, index, _layout(node, index, shape, axes))


def _layout(node: ir.Node, index: int, shape: tuple[int, ...], axes: list[int]) -> Layout:
    rank, groups = len(shape), attribute(node, "group", 1)
    channels: list[int]
    match node.domain, node.op_type, index:
        case "", "MatMul", 0 | 1:
            summed = max(rank - 1 - index, 0)
            channels = [axis for axis in range(rank) if axis != summed]
        case "", "Gemm", 0 | 1 if rank == 2:
            channels = [index ^ bool(attribute(node, ("transA", "transB")[index], 0))]
        case "", "Conv", 1 if rank > 2:
            channels = [0]
        case "", "ConvTranspose", 1 if rank > 2 and groups > 1 and axes == sorted(axes):
            return Layout((groups, shape[0] // groups, *shape[1:]), (0, 2))
        case "", "ConvTranspose", 1 if rank > 2:
            channels = [1]
        case "", "Gather", 0 if rank > 0:
            channels = [attribute(node, "axis", 0) % rank] if rank > 1 else []
        case "", "LSTM" | "GRU" | "RNN", 1 | 2 if rank == 3:
            channels = [0, 1]
        case "", "QuantizeLinear", 0:
            raise NotAWeight("already quantized")
        case _:
            raise NotAWeight(f"read by {node.op_type}, and not as a layer's weight")
    return Layout(shape, tuple(sorted(axes[axis] for axis in channels)))


def not_learned(values: Array, low: float, high: float, *, looked_up: bool) -> str | None:
    """Recognize tables that were computed rather than learned, which rounding would break."""
    flat = values.reshape(-1)
    # Masks use -1e4 (-9984 in bfloat16) and below, many times over.
    if (
        low <= -9984
        and np.count_nonzero(flat <= low / 2) > max(1, flat.size // 1000)
        and high < -low / 2
    ):
        return "a mask"
    if all(np.array_equal(part, np.rint(part)) for part in (flat[:4096], flat)):
        return "a mask or a table of whole numbers"
    # Near ±1 lie 9% of a sine wave's values, and 1% of a uniform distribution's.
    peaks = 0.999 < max(-low, high) <= 1 and np.count_nonzero(np.abs(flat) > 0.99) > flat.size / 25
    if peaks or (looked_up and _columns_are_waves(values)):
        return "a table of sines and cosines"
    return None


def _columns_are_waves(table: Array) -> bool:
    """A wave of any height has x[p - 1] + x[p + 1] = 2 cos(frequency) x[p]."""
    rows = table[2:66].astype(np.float64)  # the first two may be set aside for padding
    if len(rows) < 12:
        return False
    middle, neighbours = rows[1:-1], rows[:-2] + rows[2:]
    energy = np.maximum(np.square(middle).sum(0), np.finfo(np.float64).tiny)
    factor = (neighbours * middle).sum(0) / energy
    misfit = np.square(neighbours - factor * middle).sum(0) / energy
    # A straight line fits too, with a factor of 2. The limit allows for bfloat16's rounding.
    return bool(np.all(misfit < 1e-3) and np.any(factor < 1.9))
