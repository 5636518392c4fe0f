"""Writing a rounded weight in standard ONNX, in the form that each kind of reader runs fast.

- A matrix product reads DequantizeLinear, which onnxruntime fuses with it into an integer kernel.
- Gather takes rows of codes and scales, and only those rows are decoded.
- Every other reader gets Cast and Mul, which a runtime computes once, as it loads the model.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from jitcore.compress.activations import Grid, integer_conv, integer_product, with_room_for_bias
from jitcore.compress.scheme import Scheme
from jitcore.compress.weights import Layout, Reader
from jitcore.graph.editor import MAX_GROWTH, Editor
from jitcore.graph.nodes import Array, is_op, operand

FLOAT = ir.DataType.FLOAT


@dataclass(frozen=True)
class Rounded:
    """Codes of [inputs, channels], scales of [blocks, channels], and their relative error."""

    codes: Array
    scales: Array
    error: float
    calibrated: bool


@dataclass(frozen=True)
class Plan:
    """How one weight is stored, and which of its readers get a decoder of their own."""

    value: ir.Value
    tensor: ir.TensorProtocol
    layout: Layout
    scheme: Scheme
    readers: tuple[Reader, ...]
    product: Reader | None
    lookups: tuple[Reader, ...]
    others: bool
    in_subgraph: bool

    @property
    def by_columns(self) -> bool:
        """Whether each channel is stored as a column, as a matrix product reads it."""
        if self.lookups or (self.product and is_op(self.product.node, "Conv")):
            return False
        return self.product is not None or self.layout.perm == [1, 0]

    @property
    def in_pairs(self) -> bool:
        """Gather takes no int4, so a table that only Gather reads holds two codes in a uint8."""
        return self.scheme.format == "int4" and self.product is None and not self.others

    @property
    def opset(self) -> int:
        """The oldest opset that has this encoding, or 0 for any."""
        if self.scheme.format == "int4" and not self.in_pairs:
            return 21
        if self.product is None:
            return 0
        return {"tensor": 10, "channel": 13, "block": 21}[self.scheme.granularity]


class Encoder:
    """Stores one weight's codes and scales, and points its readers at their decoders."""

    def __init__(self, plan: Plan, rounded: Rounded, editor: Editor, grid: Grid | None) -> None:
        self._plan, self._g, self._grid = plan, editor, grid
        self._shape = tuple(plan.tensor.shape.numpy())
        codes, scales = rounded.codes, rounded.scales
        if not plan.by_columns:
            codes, scales = codes.T, scales.T
        if plan.scheme.granularity == "tensor":
            scales = scales[:1, :1].reshape(())
        elif plan.scheme.granularity == "channel" and (plan.product or plan.by_columns):
            scales = scales.reshape(-1)
        if not plan.in_pairs:
            codes = codes.astype(plan.scheme.format, order="C", copy=False)
        self._keeps_shape = self._can_keep_shape()
        if self._keeps_shape:
            count = len(plan.layout.channels)
            codes = codes.reshape(self._shape)
            if scales.ndim:
                scales = scales.reshape(self._shape[:count] + (1,) * (len(self._shape) - count))
        self._stored_codes = _pair_up(codes) if plan.in_pairs else codes
        self._stored_scales = scales
        self.nbytes = ir.Tensor(self._stored_codes).nbytes + scales.nbytes

    def _can_keep_shape(self) -> bool:
        """Codes in the weight's own shape need no Reshape, where the scales can broadcast."""
        plan = self._plan
        in_order = plan.layout.view == self._shape and plan.layout.perm == sorted(plan.layout.perm)
        return in_order and not (plan.product or plan.lookups or plan.scheme.block_size)

    def write(self, anchor: ir.Node) -> None:
        """`anchor` is a node that runs before every reader, in a graph that they all can see."""
        plan, g, name = self._plan, self._g, self._plan.value.name
        g.move_to(anchor)
        if (grid := self._grid) and plan.product and is_op(conv := plan.product.node, "Conv"):
            levels, scales = with_room_for_bias(conv, self._stored_codes, self._stored_scales, grid)
            codes = g.constant(levels.reshape(self._shape), f"{name}_codes")
            g.replace(conv, [integer_conv(conv, codes, scales, grid, g)])
            return
        self._codes = g.constant(self._stored_codes, f"{name}_codes")
        self._scales = g.constant(self._stored_scales, f"{name}_scales")
        if self._stored_scales.dtype != np.float32:
            self._scales = g.op("Cast", self._scales, to=FLOAT)
        table = self._codes
        if plan.lookups and plan.scheme.format == "int4" and not plan.in_pairs:
            table = g.op("Cast", table, to=ir.DataType.INT8)
        if plan.others:
            whole = self._whole()
            for node, index in plan.value.uses():
                if all(node is not lookup.node for lookup in plan.lookups):
                    g.set_input(node, index, whole)
        if plan.product is not None:
            self._feed_product(plan.product)
        for lookup in plan.lookups:
            g.build_before(lookup.node)
            g.replace(lookup.node, [self._rows(table, operand(lookup.node, 1))])

    def _feed_product(self, reader: Reader) -> None:
        g, scheme, node = self._g, self._plan.scheme, reader.node
        g.build_before(node)
        codes, scales = self._codes, self._scales
        if not self._plan.by_columns:
            # A runtime fuses only codes that it can have to itself. It transposes them at load.
            codes = g.op("Transpose", codes, perm=[1, 0])
            scales = g.op("Transpose", scales, perm=[1, 0]) if scheme.block_size else scales
        if scheme.activations:
            g.replace(node, [integer_product(node, codes, scales, self._grid, g)])
            return
        axis = {"tensor": None, "channel": 1, "block": 0}[scheme.granularity]
        weight = g.op("DequantizeLinear", codes, scales, axis=axis, block_size=scheme.block_size)
        g.replace(node, g.like(node, node.inputs[0], weight, *node.inputs[2:], transB=None).outputs)

    def _rows(self, table: ir.Value, indices: ir.Value) -> ir.Value:
        g, columns = self._g, self._plan.layout.columns
        rows = g.op("Cast", g.op("Gather", table, indices), to=FLOAT)
        rank = g.fact(indices).rank
        last = -1 if rank is None else rank
        if self._plan.in_pairs:
            high = g.op("Floor", g.op("Mul", rows, np.float32(1 / 16)))
            low = g.op("Sub", rows, g.op("Mul", high, np.float32(16)))
            rows = g.op("Sub", g.op("Concat", low, high, axis=last), np.float32(8))
            if columns % 2:
                rows = g.op("Slice", rows, starts=[0], ends=[columns], axes=[last])
        scales = self._row_scales()
        if self._stored_scales.ndim:
            scales = g.op("Gather", scales, indices)
        return self._in_own_type(g.op("Mul", rows, self._spread(scales, last)))

    def _whole(self) -> ir.Value:
        g, layout = self._g, self._plan.layout
        scales = self._spread(self._scales, 0 if self._plan.by_columns else 1)
        weight = g.op("Mul", g.op("Cast", self._codes, to=FLOAT), scales)
        if not self._keeps_shape and not self._plan.by_columns:
            moved = tuple(layout.view[axis] for axis in layout.perm)
            if moved != (layout.rows, layout.columns):
                weight = g.op("Reshape", weight, g.integers(moved))
            if layout.perm != sorted(layout.perm):
                weight = g.op("Transpose", weight, perm=np.argsort(layout.perm).tolist())
            if layout.view != self._shape:
                weight = g.op("Reshape", weight, g.integers(self._shape))
        return self._in_own_type(weight)

    def _row_scales(self) -> ir.Value:
        """The scales with an axis for the columns, which DequantizeLinear's vector lacks."""
        if self._stored_scales.ndim == 1:
            return self._g.op("Unsqueeze", self._scales, axes=[1])
        return self._scales

    def _spread(self, scales: ir.Value, axis: int) -> ir.Value:
        """Repeat each block's scale for each of its columns. The last block may be short."""
        g, size, columns = self._g, self._plan.scheme.block_size, self._plan.layout.columns
        if size is None or size >= columns:
            return scales
        if g.opset < 11 or 4 * columns <= MAX_GROWTH:
            blocks = g.constant(np.arange(columns, dtype=np.int32) // size)
        else:
            counted = g.op("Range", np.int32(0), np.int32(columns), np.int32(1))
            blocks = g.op("Div", counted, np.int32(size))
        return g.op("Gather", scales, blocks, axis=axis)

    def _in_own_type(self, value: ir.Value) -> ir.Value:
        # Decoding is in float32 in every model: in float16 a small weight's scale would underflow.
        dtype = self._plan.tensor.dtype
        return value if dtype == FLOAT else self._g.op("Cast", value, to=dtype)


def _pair_up(codes: Array) -> Array:
    """Put the left half of each row in the low nibbles and the right half in the high ones."""
    half = math.ceil(codes.shape[1] / 2)
    nibbles = (codes.astype(np.int8, order="C") + 8).view(np.uint8)
    pairs = nibbles[:, :half].copy()
    pairs[:, : codes.shape[1] - half] |= nibbles[:, half:] << 4
    return pairs
